"""From a launch to machine code. Triton is only a compiler here, so it needs no GPU and no PyTorch."""

import hashlib
import linecache
import threading
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from arrayops_kernels.cuda.program import VECTOR, Fixed, Integer, Launch, Pointer, leaves

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))

_WARP = 32
_compiled: dict[Any, "Binary"] = {}
_lock = threading.Lock()


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared: int


def type_name(dtype: str) -> str:
    """Triton's name for a dtype."""
    for ours, theirs in (("bfloat", "bf"), ("float", "fp"), ("uint", "u"), ("int", "i"), ("bool", "u8")):
        dtype = dtype.replace(ours, theirs)
    return dtype


def _signature(tree: Any) -> Any:
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", tuple)(map(_signature, tree))
    ((_, leaf),) = leaves(tree)
    return "constexpr" if isinstance(leaf, Fixed) else "*" * isinstance(leaf, Pointer) + type_name(leaf.dtype)


def compiled(launch: Launch, architecture: int) -> Binary:
    """Triton keeps the code on disk, under a digest of the sources, the constants and the target."""
    function, arguments = launch.function, launch.ordered
    constants, multiples = {}, {}
    for path, leaf in leaves(arguments):
        if isinstance(leaf, Fixed):
            constants[path] = leaf.value
        elif isinstance(leaf, Integer) and leaf.multiple > 1:
            multiples[path] = leaf.multiple
        elif isinstance(leaf, Pointer) and leaf.aligned:
            multiples[path] = VECTOR
    signature = _signature(arguments)
    key = function, signature, (*constants.items(),), (*multiples.items(),), launch.warps, launch.registers
    with _lock:
        if (key, architecture) not in _compiled:
            hints = {path: [["tt.divisibility", n]] for path, n in multiples.items()}
            kernel = triton.compile(
                ASTSource(function, dict(zip(function.arg_names, signature, strict=True)), constants, hints),
                target=GPUTarget("cuda", architecture, _WARP),
                options={"num_warps": launch.warps, "num_stages": 1, "maxnreg": launch.registers, "enable_fp_fusion": True},
            )
            meta = kernel.metadata
            assert not (meta.global_scratch_size or meta.profile_scratch_size)
            binary = Binary(meta.name, kernel.asm["cubin"], _WARP * meta.num_warps, meta.shared)
            _compiled[key, architecture] = binary
        return _compiled[key, architecture]


@cache
def function_from(parameters: str, lines: tuple[str, ...]) -> Any:
    """A Triton function with this text, which Triton reads back through `inspect`."""
    body = "\n".join(f"    {line}" for line in lines)
    name = f"generated_{hashlib.sha256((parameters + body).encode()).hexdigest()[:16]}"
    text, scope = f"def {name}({parameters}):\n{body}\n", {"__name__": __name__, "tl": tl}
    linecache.cache[f"<{name}>"] = len(text), None, text.splitlines(keepends=True), f"<{name}>"
    exec(compile(text, f"<{name}>", "exec"), scope)
    return triton.jit(scope[name])
