"""The instruction sets: the few vector operations that LLVM does not choose well by itself.

Everything else in a kernel is written once, for vectors of `lanes` 32-bit words.
"""

from collections.abc import Sequence
from functools import cache
from typing import ClassVar

from llvmlite import binding
from numba.core.registry import cpu_target

from arrayops_kernels.cpu.staging import (
    BUILDER,
    F16,
    F32,
    I8,
    I16,
    I32,
    U8,
    U16,
    U32,
    Value,
    intrinsic,
    opaque,
    select,
)


class Plain:
    """128-bit vectors and nothing special, for any CPU that LLVM knows.

    Attributes:
        byte_dot: How four byte products are summed: into 32 bits from "unsigned" or "signed" weights,
            into two "narrow" halves of 16 bits from unsigned ones, or not at all.
        permutes: Whether `permute` exists.
        bit_select: Whether `a & b | c` is one instruction.
    """

    name: ClassVar[str] = "plain"
    lanes: ClassVar[int] = 4
    registers: ClassVar[int] = 16
    byte_dot: ClassVar[str | None] = None
    permutes: ClassVar[bool] = False
    bit_select: ClassVar[bool] = False

    def from_float16(self, bits: Value) -> Value:
        """float32 from the bits of float16."""
        wide = bits.astype(U32)
        size = (wide & 0x7FFF) << 13
        normal = size + select(size >= 0x1F << 23, size.type(224 << 23), 112 << 23)
        tiny = ((size + (113 << 23)).view(F32) - 2.0**-14).view(U32)
        return (select(size < 1 << 23, tiny, normal) | (wide & 0x8000) << 16).view(F32)

    def to_float16(self, x: Value) -> Value:
        """The bits of the nearest float16."""
        size = abs(x).view(U32)
        normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
        tiny = (abs(x) + 0.5).view(U32) - (126 << 23)  # The addition rounds to a multiple of 2 ** -24.
        finite = select(size < 113 << 23, tiny, select(size < 143 << 23, normal, 0x7C00))
        return (select(size > 0xFF << 23, 0x7E00, finite) | x.view(U32) >> 16 & 0x8000).astype(U16)

    def look_up_bytes(self, table: Sequence[int], codes: Value) -> Value:
        """`table[code]` for each byte, from 16 entries."""
        entries = [codes.type(entry & 0xFF) for entry in table]
        for bit in (1, 2, 4, 8):
            odd = (codes & bit) != 0
            entries = [select(odd, b, a) for a, b in zip(entries[::2], entries[1::2], strict=True)]
        return entries[0]

    def dot_halves(self, a: Value, b: Value) -> Value:
        """In each word, the sum of two products of signed 16-bit halves."""
        products = a.view(I16).astype(I32) * b.view(I16).astype(I32)
        return products.shuffle(range(0, 2 * self.lanes, 2)) + products.shuffle(range(1, 2 * self.lanes, 2))

    def dot_bytes(self, sums: Value, weights: Value, x: Value) -> Value:
        """`sums` plus, in each word, four products of bytes, as `byte_dot` says. `x` is signed."""
        raise NotImplementedError

    def permute(self, table: Sequence[float], codes: Value) -> Value:
        """`table[code % 16]` for each word."""
        raise NotImplementedError

    def hold(self, x: Value) -> Value:
        """Keep LLVM from moving work across this point, which makes a register tile spill."""
        return x

    def pause(self) -> None:
        """Tell the CPU that this thread is spinning."""

    def drain(self) -> None:
        """Order the stores that went past the cache before any that follow."""
        BUILDER.get().fence("seq_cst")


class _HardwareFloat16(Plain):
    def from_float16(self, bits: Value) -> Value:
        return bits.view(F16).astype(F32)

    def to_float16(self, x: Value) -> Value:
        return x.astype(F16).view(U16)


class Avx2(_HardwareFloat16):
    name, lanes, byte_dot = "avx2", 8, "narrow"

    def _call(self, name: str) -> str:
        return f"llvm.x86.avx2.{name}" if self.lanes == 8 else f"llvm.x86.avx512.{name}.512"

    def look_up_bytes(self, table: Sequence[int], codes: Value) -> Value:
        entries = codes.type([entry & 0xFF for entry in table] * (self.lanes // 4))
        return intrinsic(self._call("pshuf.b"), codes.type, entries, codes)

    def dot_halves(self, a: Value, b: Value) -> Value:
        name = self._call("pmadd.wd" if self.lanes == 8 else "pmaddw.d")
        return intrinsic(name, I32 * self.lanes, a.view(I16), b.view(I16))

    def dot_bytes(self, sums: Value, weights: Value, x: Value) -> Value:
        if self.byte_dot == "unsigned":
            name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
            return intrinsic(name, sums.type, sums, weights.view(I32), x.view(I32))
        name = self._call("pmadd.ub.sw" if self.lanes == 8 else "pmaddubs.w")
        return (sums.view(I16) + intrinsic(name, I16 * (2 * self.lanes), weights.view(U8), x.view(I8))).view(
            I32
        )

    def hold(self, x: Value) -> Value:
        return opaque(x, "v")

    def pause(self) -> None:
        intrinsic("llvm.x86.sse2.pause", None)

    def drain(self) -> None:
        intrinsic("llvm.x86.sse.sfence", None)


class AvxVnni(Avx2):
    name, byte_dot = "avx-vnni", "unsigned"


class Avx512(Avx2):
    name, lanes, registers, permutes, bit_select = "avx512", 16, 32, True, True

    def permute(self, table: Sequence[float], codes: Value) -> Value:
        return intrinsic(self._call("permvar.sf"), F32 * 16, (F32 * 16)(table), codes)


class Avx512Vnni(Avx512):
    name, byte_dot = "avx512-vnni", "unsigned"


class Neon(_HardwareFloat16):
    name, registers = "neon", 32

    def look_up_bytes(self, table: Sequence[int], codes: Value) -> Value:
        return intrinsic(
            "llvm.aarch64.neon.tbl1.v16i8", codes.type, codes.type([e & 0xFF for e in table]), codes
        )

    def hold(self, x: Value) -> Value:
        return opaque(x, "w")

    def pause(self) -> None:
        intrinsic("llvm.aarch64.hint", None, I32(1))


class NeonDot(Neon):
    name, byte_dot = "neon-dotprod", "signed"

    def dot_bytes(self, sums: Value, weights: Value, x: Value) -> Value:
        return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights.view(I8), x.view(I8))


# What LLVM makes of this shows what a CPU's name and features imply, which it has no other way to tell.
_PROBE = """
define i32 @probe(ptr %p, <16 x i8> %a, <16 x i8> %b, <8 x half> %h, <8 x float> %x) {
  %bytes = load <64 x i8>, ptr %p
  %doubled = add <64 x i8> %bytes, %bytes
  store volatile <64 x i8> %doubled, ptr %p
  %wide = fpext <8 x half> %h to <8 x float>
  %fused = call <8 x float> @llvm.fmuladd.v8f32(<8 x float> %wide, <8 x float> %x, <8 x float> %x)
  store volatile <8 x float> %fused, ptr %p
  %left = EXTEND <16 x i8> %a to <16 x i32>
  %right = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %dot = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %dot
}
"""
_SIGNS: dict[type[Plain], tuple[str, ...]] = {
    Avx512Vnni: ("vpaddb %zmm", "vpdpbusd"),
    Avx512: ("vpaddb %zmm",),
    AvxVnni: ("vpaddb %ymm", "{vex} vpdpbusd"),
    Avx2: ("vpaddb %ymm", "vfmadd", "vcvtph2ps"),
    NeonDot: ("fmla", "sdot"),
    Neon: ("fmla",),
    Plain: (),
}


def best(triple: str, cpu: str, features: str) -> Plain:
    """The best instruction set that an LLVM target has."""
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
    probe = binding.parse_assembly(_PROBE.replace("EXTEND", "zext" if triple.startswith("x86") else "sext"))
    code = " ".join(machine.emit_assembly(probe).split())
    return next(isa for isa, signs in _SIGNS.items() if all(sign in code for sign in signs))()


def machine() -> tuple[str, str, str]:
    """Numba's target triple, CPU and features, which `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` force."""
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, cpu, features


@cache
def target() -> Plain:
    """The instruction set that kernels are compiled for."""
    binding.initialize_native_asmparser()  # For `hold`.
    return best(*machine())
