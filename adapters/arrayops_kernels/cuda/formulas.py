"""A formula as a Triton function `(PASS, operands, known, count)`.

It returns the terms that pass number `PASS` reduces, and the results that first become known in that pass.
`known` has the reductions of the earlier passes in order, and `count` is the length of a row.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from arrayops.extend import Activation, Formula, width
from arrayops_kernels.cuda.compiler import function_from
from arrayops_kernels.elementary import Elementary
from arrayops_kernels.tracing import ELEMENT, REDUCTIONS, Node, evaluate, trace

_SERIES_BELOW = 0.125  # Where three terms of expm1 stop being exact enough for 16 bits, and `exp - 1` starts.


def _operator(template: str) -> Callable[..., "_Name"]:
    return lambda self, *others: self.writer.assign(template, self, *others)


class _Name:
    """A variable of the function that is being written."""

    def __init__(self, writer: "_Writer", text: str) -> None:
        self.writer, self.text = writer, text

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __sub__, __rsub__ = _operator("{} - {}"), _operator("{1} - {0}")
    __neg__, __abs__, __and__ = _operator("{} * -1.0"), _operator("tl.abs({})"), _operator("{} & {}")
    __lt__, __gt__ = _operator("{} < {}"), _operator("{} > {}")
    __le__, __ge__ = _operator("{} <= {}"), _operator("{} >= {}")

    def __truediv__(self, other: Any) -> "_Name":
        return self.writer.divide(self, other)

    def __rtruediv__(self, other: Any) -> "_Name":
        return self.writer.divide(other, self)


class _Writer(Elementary):
    """`Maths` that writes a line for each step. 16-bit results need only the GPU's own approximations."""

    def __init__(self, dtype: str, accumulator: str) -> None:
        super().__init__(dtype)
        self.lines: list[str] = []
        self._bits = width(accumulator)
        self._rough = width(dtype) == 16 and self._bits == 32

    def assign(self, template: str, *args: Any) -> _Name:
        texts = (
            a.text if isinstance(a, _Name) else f"tl.full((), float('{a}'), tl.float{self._bits})"
            for a in args
        )
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {template.format(*texts)}")
        return _Name(self, name)

    def divide(self, a: Any, b: Any) -> _Name:
        return self.assign("{} / {}" if self._rough or self._bits == 64 else "tl.div_rn({}, {})", a, b)

    def where(self, condition: _Name, yes: Any, no: Any) -> _Name:
        return self.assign("tl.where({}, {}, {})", condition, yes, no)

    def fma(self, a: Any, b: Any, c: Any) -> _Name:
        return self.assign("{} * {} + {}", a, b, c)

    def bits(self, x: _Name) -> int:
        return self._bits

    def _on_bits(self, template: str, *args: _Name) -> _Name:
        words = [self.assign(f"{{}}.to(tl.uint{self._bits}, bitcast=True)", arg) for arg in args]
        return self.assign(f"({template}).to(tl.float{self._bits}, bitcast=True)", *words)

    def shifted_left(self, x: _Name, places: int) -> _Name:
        return self._on_bits(f"{{}} << {places}", x)

    def copysign(self, size: _Name, sign: _Name) -> _Name:
        top = 1 << self._bits - 1
        return self._on_bits(f"{{}} & {top - 1} | {{}} & {top}", size, sign)

    def sqrt(self, x: _Name) -> _Name:
        return self.assign("tl.sqrt({})" if self._bits == 64 else "tl.sqrt_rn({})", x)

    def log(self, x: _Name) -> _Name:
        return self.assign("tl.log({})", x)

    def _exp2(self, x: _Name) -> _Name:
        return self.assign("tl.exp2({} * {})", x, math.log2(math.e))

    def exp(self, x: _Name) -> Any:
        return self._exp2(x) if self._rough else super().exp(x)

    def decay(self, x: _Name) -> Any:
        return self._exp2(x) if self._rough else super().decay(x)

    def decay_m1(self, x: _Name) -> Any:
        if not self._rough:
            return super().decay_m1(x)
        return self.where(x > -_SERIES_BELOW, ((x * (1 / 6) + 0.5) * x + 1.0) * x, self._exp2(x) - 1.0)


class Written(NamedTuple):
    """
    Attributes:
        passes: For each, the positions in `REDUCTIONS` of its kinds. The last has none.
        depths: The pass that gives each result.
    """

    function: Any
    passes: tuple[tuple[int, ...], ...]
    depths: tuple[int, ...]


@cache
def written(
    formula: Formula, dtype: str, accumulator: str, given: tuple[bool, ...], merging: bool
) -> Written:
    """The function's `operands` are only those that are `given`."""
    graph = trace(formula, dtype, tuple(ELEMENT if there else None for there in given), merging=merging)
    reductions, lines = [node for nodes in graph.passes for node in nodes], []

    def stage(terms: list[Node], results: list[Node]) -> list[str]:
        writer = _Writer(dtype, accumulator)

        def known(node: Node) -> _Name | None:
            if node.name == "operand":
                return _Name(writer, f"operands[{sum(given[: node.args[0]])}]")
            if node.name not in REDUCTIONS:
                return None
            value = _Name(writer, f"known[{reductions.index(node)}]")
            return value / _Name(writer, "count") if node.name == "mean" else value

        memo: dict[Node, Any] = {}
        names = ["".join(f"{evaluate(n, writer, known, memo).text}, " for n in ns) for ns in (terms, results)]
        return [*writer.lines, "terms, results = ({}), ({})".format(*names)]

    for i, nodes in enumerate((*graph.passes, ())):
        body = stage([node.args[0] for node in nodes], [node for node in graph.results if node.depth == i])
        lines += [f"if PASS == {i}:", *(f"    {line}" for line in body)]
    function = function_from("PASS: tl.constexpr, operands, known, count", (*lines, "return terms, results"))
    passes = tuple(tuple(REDUCTIONS.index(node.name) for node in nodes) for nodes in (*graph.passes, ()))
    return Written(function, passes, tuple(result.depth for result in graph.results))


@cache
def written_activation(activation: Activation, dtype: str) -> Any:
    """A Triton function of one float32 tensor."""
    writer = _Writer(dtype, "float32")
    result = activation(writer, _Name(writer, "x"))
    return function_from("x", (*writer.lines, f"return {result.text}"))
