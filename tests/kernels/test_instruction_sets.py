"""Instruction sets other than this process's. A process has one, and LLVM aborts it on a wrong intrinsic."""

import platform
from pathlib import Path

import pytest
from llvmlite import binding

from arrayops_kernels.cpu import isa

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

RUN_KERNEL_TESTS = """
import sys, pytest
from arrayops_kernels.cpu import isa
{setup}
assert {check}, isa.target().name
sys.exit(pytest.main([*sys.argv[1:], "-q", "-p", "no:cacheprovider"]))
"""
KERNEL_TESTS = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_dense_kernels.py")]


@pytest.mark.parametrize(
    ("name", "cpu", "needs"), [("avx2", "haswell", ("avx2", "fma", "f16c", "bmi2")), ("plain", "generic", ())]
)
def test_kernels_when_forced(python, name, cpu, needs):
    if platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip(f"only on x86-64 does NUMBA_CPU_NAME={cpu} give {name}")
    if not all(binding.get_host_cpu_features().get(feature) for feature in needs):
        pytest.skip(f"this CPU cannot run {name}")
    if isa.target().name == name:
        pytest.skip(f"{name} is this process's own instruction set")
    script = RUN_KERNEL_TESTS.format(setup="", check=f"isa.target().name == {name!r}")
    assert " passed" in python("-c", script, *KERNEL_TESTS, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")


@pytest.mark.parametrize("real", [isa.Avx512Vnni, isa.NeonDot])
def test_kernels_when_emulated(python, real):
    if type(isa.target()) is real:
        pytest.skip(f"{real.name} is this process's own instruction set")
    if type(isa.target()) is isa.Plain:
        pytest.skip("the emulation converts float16 in hardware")
    script = RUN_KERNEL_TESTS.format(
        setup=f"from tests.kernels.emulation import emulate; emulate(isa.{real.__name__})",
        check=f"type(isa.target()).__base__ is isa.{real.__name__}",
    )
    assert " passed" in python("-c", script, *KERNEL_TESTS)


@pytest.mark.parametrize(
    ("triple", "cpu", "name", "present", "absent"),
    [
        (X86, "icelake-server", "avx512-vnni", "%zmm vpdpbusd vpermps vpshufb vcvtph2ps pause", "vpmaddubsw"),
        (X86, "skylake-avx512", "avx512", "%zmm vpmaddubsw vpmaddwd vpermps vpshufb", "vpdpbusd"),
        (X86, "alderlake", "avx-vnni", "%ymm {vex} vpdpbusd vpshufb vcvtps2ph", "%zmm"),
        (ARM, "neoverse-n1", "neon-dotprod", "sdot tbl fmla fcvtl yield", "smlal"),
        (ARM, "cortex-a72", "neon", "tbl fmla fcvtl smull", "sdot"),
    ],
)
def test_kernels_compile_for_other_cpus(python, triple, cpu, name, present, absent):
    binding.initialize_all_targets()
    try:
        binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this llvmlite has no back end for {triple}")
    chosen, _, assembly = python("-m", "tests.kernels.cross_compile", triple, cpu).partition("\n")
    assert chosen == name
    assert [word for word in present.split() if word not in assembly] == []
    assert absent not in assembly
