"""Instruction sets that this CPU may lack, with each intrinsic written from its vendor's description.

Everything that `isa.py` and the kernels decide for the real set still runs: only the instructions differ.
"""

import hashlib
from functools import reduce
from operator import add
from pathlib import Path

from llvmlite import ir

from arrayops_kernels.cpu import isa, staging
from arrayops_kernels.cpu.staging import BUILDER, I8, I32, U8, Value, select, vector


def _dot(sums, a, b):
    products = a.astype(I32) * b.astype(I32)
    return reduce(add, (products.shuffle(range(i, a.type.lanes, 4)) for i in range(4)), sums)


def _vpdpbusd(sums, unsigned, signed):
    return _dot(sums, unsigned.view(U8), signed.view(I8))


def _sdot(sums, a, b):
    return _dot(sums, a.view(I8), b.view(I8))


def _vpshufb(table, codes):
    """Each 128 bits have their own table, and a code with its top bit set gives zero."""
    picked = vector([table[(codes[i] & 15).astype(I32) + i // 16 * 16] for i in range(codes.type.lanes)])
    return select(codes.view(I8) < 0, 0, picked)


def _tbl(table, codes):
    """A code past the table gives zero."""
    return select(codes.view(U8) < 16, vector([table[(codes[i] & 15).astype(I32)] for i in range(16)]), 0)


def _vpermps(table, codes):
    return vector([table[codes[i] & 15] for i in range(16)])


_INSTRUCTIONS = {
    "llvm.x86.avx512.vpdpbusd.512": _vpdpbusd,
    "llvm.x86.avx512.pshuf.b.512": _vpshufb,
    "llvm.x86.avx512.permvar.sf.512": _vpermps,
    "llvm.aarch64.neon.sdot.v4i32.v16i8": _sdot,
    "llvm.aarch64.neon.tbl1.v16i8": _tbl,
}


def _intrinsic(name, result, *args):
    """A call to a function, because inlining one for each use would take LLVM minutes."""
    module, symbol = BUILDER.get().module, name.replace(".", "_")
    if symbol not in module.globals:
        function = ir.Function(module, ir.FunctionType(result.llvm, [a.ir.type for a in args]), symbol)
        function.linkage = "internal"
        function.attributes.add("noinline")
        token = BUILDER.set(ir.IRBuilder(function.append_basic_block()))
        inputs = (Value(parameter, a.type) for parameter, a in zip(function.args, args, strict=True))
        BUILDER.get().ret(_INSTRUCTIONS[name](*inputs).ir)
        BUILDER.reset(token)
    return staging.intrinsic(symbol, result, *args)


def emulate(real):
    """Make this process compile for the instruction set `real`. Call it before the first kernel."""

    class Emulated(real):
        # The cache on disk knows a set by its name, and does not see this file.
        name = f"{real.name}-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]}"
        hold, pause, drain = isa.Plain.hold, isa.Plain.pause, isa.Plain.drain

    isa.intrinsic, isa.best = _intrinsic, lambda *machine: Emulated()
