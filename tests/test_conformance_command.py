"""The conformance command passes the example adapter, and catches each fault that is planted in it."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "adapter"
SOURCE = (EXAMPLE / "arrayops_strict.py").read_text(encoding="utf-8")
SOME = "test_either_memory_order or (test_a_nan_is_never_lost and max) or test_each_kernel_of_a_dense"

FAULTS = {
    "dropped-tail": (
        "strict-matmul",
        "range(0, x.shape[-1], BLOCK)",
        "range(0, x.shape[-1] - BLOCK + 1, BLOCK)",
    ),
    "float16-accumulation": ("strict-matmul", "out.shape, np.float64", "out.shape, np.float16"),
    "swallowed-nan": ("strict-max", "np.maximum.reduce", "np.fmax.reduce"),
}

# Each faulty kernel comes after a right one that accepts the same problems, so only forcing can reach it.
BEHIND = """
from dataclasses import replace
from importlib import import_module
for i, (fault, name) in enumerate({names}):
    KERNELS += [replace(k, name=fault) for k in import_module(f"faulty{{i}}").KERNELS if k.name == name]
"""


def with_faults(*faults):
    source = SOURCE
    for _, right, wrong in map(FAULTS.get, faults):
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    return source


@pytest.fixture
def command(tmp_path):
    """Installs a module by the example's entry point, and runs the command in another project's folder."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    ((group, points),) = project["entry-points"].items()
    record = tmp_path / "arrayops_strict-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (record / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    (tmp_path / "conftest.py").write_text("raise SystemExit('the caller has a conftest.py')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    folders = tmp_path, ROOT, ROOT / "adapters", ROOT / "conformance"

    def run(source, *options):
        (tmp_path / "arrayops_strict.py").write_text(source)
        done = subprocess.run(
            [sys.executable, "-m", "arrayops_conformance", *options],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=900,
        )
        return done.returncode, done.stdout + done.stderr

    return run


def some(command, source, *options):
    return command(source, "--xp", "array_api_strict", "-k", SOME, "--tb=no", *options)


def test_the_example_passes(command):
    status, shown = some(command, SOURCE)
    assert status == 0, shown
    assert re.search(r"^op +float32 +float16 +bfloat16 +float64 +other$", shown, re.M)
    assert re.search(r"^matmul +strict-matmul +- +- ", shown, re.M)
    assert re.search(r"^max +strict-max +- +- +strict-max +-$", shown, re.M)
    assert len(re.findall(r"^strict-\w+: \d+ tests passed$", shown, re.M)) == 2


def test_faults_in_the_kernels_that_are_chosen(command):
    status, shown = some(command, with_faults("dropped-tail", "swallowed-nan"))
    assert status == 1
    assert re.findall(r"^(\S+): FAILED in", shown, re.M) == ["strict-matmul", "strict-max"]


def test_a_right_kernel_cannot_pass_for_a_wrong_one_behind_it(command, tmp_path):
    for i, fault in enumerate(FAULTS):
        (tmp_path / f"faulty{i}.py").write_text(with_faults(fault))
    names = [(fault, name) for fault, (name, *_) in FAULTS.items()]
    status, shown = some(command, SOURCE + BEHIND.format(names=names), "-k", f"({SOME}) and not each_kernel")
    assert status == 1
    assert re.findall(r"^(\S+): FAILED in", shown, re.M) == list(FAULTS)


def test_a_kernel_that_nothing_ran_fails(command):
    idle = 'KERNELS.append(Kernel("idle", Matmul, lambda _: "it takes nothing", build_matmul))'
    status, shown = some(command, SOURCE + idle)
    assert status == 1
    assert re.findall(r"^.*FAILED.*", shown, re.M) == ["idle: FAILED, since no test ran it"]


def test_a_library_that_is_not_there(command):
    status, shown = command(SOURCE, "--xp", "no_such_library")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "--xp no_such_library is not an array namespace" in shown


def test_the_docs_show_the_example_as_it_is():
    page = (ROOT / "docs" / "adapters.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"```(python|toml)\n(.*?)```", page, re.S))
    assert blocks == {"python": SOURCE, "toml": (EXAMPLE / "pyproject.toml").read_text(encoding="utf-8")}
