"""From a launch to machine code. Triton is only a compiler here, so it needs no GPU and no PyTorch."""

import hashlib
import linecache
import re
import threading
from functools import cache, partial
from tempfile import TemporaryDirectory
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
    """Its `parameters` count those that Triton appends for scratch, which no kernel here uses."""

    name: str
    cubin: bytes
    threads: int
    shared: int
    parameters: int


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


def _without_promises(backend: Any, stages: dict[str, Any], *_: Any) -> None:
    """Triton 3.6's LLVM lets an unused lane, which overflows against its promise, spoil the next."""
    lower = stages["ptx"]
    stages["ptx"] = lambda source, metadata: lower(re.sub(r"( nuw| nsw)+(?= <\d+ x i)", "", source), metadata)


def _compile(source: ASTSource, launch: Launch, architecture: int) -> Any:
    """A loop asks for its own stages."""
    options = {
        "num_warps": launch.warps,
        "maxnreg": launch.registers,
        "num_stages": 1,
        "enable_fp_fusion": True,
    }
    with triton.knobs.runtime.scope(), triton.knobs.compilation.scope():
        triton.knobs.compilation.store_binary_only = False  # The parameters are counted in the PTX.
        if TRITON < (3, 7):
            triton.knobs.runtime.add_stages_inspection_hook = _without_promises
        run = partial(triton.compile, source, GPUTarget("cuda", architecture, _WARP), options)
        try:
            return run()
        except OSError:  # Its cache folder cannot be written.
            with TemporaryDirectory() as folder, triton.knobs.cache.scope():
                triton.knobs.cache.dir = folder
                return run()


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
            types = dict(zip(function.arg_names, signature, strict=True))
            kernel = _compile(ASTSource(function, types, constants, hints), launch, architecture)
            meta, head = kernel.metadata, kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
            assert meta.global_scratch_size == meta.profile_scratch_size == 0
            sizes = _WARP * meta.num_warps, meta.shared, head.count(".param")
            _compiled[key, architecture] = Binary(meta.name, kernel.asm["cubin"], *sizes)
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
