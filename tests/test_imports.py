"""Imports run one way: from adapters to kernels to `arrayops.extend`."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMPILERS = {"numba", "llvmlite", "triton"}
FRAMEWORKS = {"cupy", "jax", "jaxlib", "torch"}
PACKAGES = sorted(path.parent.name for path in ROOT.glob("adapters/*/__init__.py"))


def imports(folder):
    """The full name of everything that a folder's files import, inside functions too."""
    names = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert names
    return names


def packages(folder):
    return {name.partition(".")[0] for name in imports(folder)}


def test_the_core_imports_no_adapter_compiler_or_framework():
    assert not packages("arrayops") & {*PACKAGES, *COMPILERS, *FRAMEWORKS, "arrayops_conformance"}


@pytest.mark.parametrize("package", PACKAGES)
def test_adapters_and_kernels_see_only_extend_and_kernels(package):
    core = {
        ".".join(name.split(".")[:2])
        for name in imports(f"adapters/{package}")
        if name.split(".")[0] == "arrayops"
    }
    assert core == {"arrayops.extend"}
    assert packages(f"adapters/{package}") & {*PACKAGES, "torch"} <= {package, "arrayops_kernels"}


def test_kernels_know_no_framework_and_no_file_format():
    assert not packages("adapters/arrayops_kernels") & {*FRAMEWORKS, "gguf", "safetensors"}


def test_the_conformance_suite_uses_only_the_public_api():
    assert not [name for name in imports("conformance") if name.startswith("arrayops.")]
    assert not packages("conformance") & {*PACKAGES, "torch"}


def test_importing_arrayops_loads_no_compiler_or_framework(python):
    loaded = python("-c", "import sys, arrayops; print(*sys.modules)").split()
    assert not set(loaded) & {*PACKAGES, *COMPILERS, *FRAMEWORKS}


def test_a_product_without_its_types_does_not_wait_for_ml_dtypes(python):
    program = """
import sys, numpy as np, arrayops as ao
q = ao.from_bytes(bytes(18 * 16), "q4_0", (16, 32))
assert not (np.ones((1, 32), np.float32) @ q.mT).any()
print(*sys.modules)
"""
    assert "ml_dtypes" not in python("-c", program).split()
