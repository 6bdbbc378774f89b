"""The CUDA kernels with no GPU. Each run has its own process, since Triton picks its mode on import."""

import pytest

pytest.importorskip("triton", reason="Triton is only for Linux")

CASES = "tests/cuda/kernel_cases.py"
CONFORMANCE = "conformance/arrayops_conformance"
DENSE = "test_each_map or test_each_reduction or test_rows_with"
# Compiling is slow, and these differ from other cases only in their constants.
ALIKE = (
    "test_each_format and (q5_ or q4_1 or q3_k or iq4_xs) or test_spare_rows and q4_1"
    " or test_each_tile and 17-33 or test_each_scheme and (rows or short or small) or outside and nf4"
)


@pytest.mark.parametrize("some", [DENSE, f"not ({DENSE})"], ids=["formulas", "products"])
def test_in_the_interpreter(python, some):
    python("-m", "pytest", CASES, "-k", some, ARRAYOPS_TEST_GPU="interpreted", TRITON_INTERPRET=1)


@pytest.mark.parametrize("some", [DENSE, f"not ({DENSE} or {ALIKE})"], ids=["formulas", "products"])
def test_through_the_compiler(python, some):
    python("-m", "pytest", CASES, "-k", some, ARRAYOPS_TEST_GPU=90)


@pytest.mark.parametrize(
    ("file", "some"), [("test_matmul_arithmetic.py", ""), ("", "out_of_range or every_element")]
)
def test_conformance_in_the_interpreter(python, file, some):
    options = "-p", "simulator", "--xp", "numpy:interpreted", "-k", some
    python("-m", "pytest", f"{CONFORMANCE}/{file}", *options, TRITON_INTERPRET=1)


def test_no_cache_folder_is_needed(python, tmp_path):
    (tmp_path / "file").touch()
    variables = {"ARRAYOPS_TEST_GPU": 90, "TRITON_CACHE_DIR": tmp_path / "file" / "cache"}
    python("-m", "pytest", CASES, "-k", "test_bytes", **variables)


@pytest.mark.parametrize(
    ("architecture", "missing", "advice"), [(75, "none", "8.0"), (90, "triton", "cuda12")]
)
def test_the_portable_code_says_why_once(python, architecture, missing, advice):
    script = f"""
import sys, warnings
from arrayops_kernels.cuda import Card, kernels_for
sys.modules["{missing}"] = None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert kernels_for(Card({architecture}, 1, 1)) == kernels_for(Card({architecture}, 1, 1)) == ()
(warning,) = caught
print(warning.message)
"""
    assert advice in python("-c", script)
