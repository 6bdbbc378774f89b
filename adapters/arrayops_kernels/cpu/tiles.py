"""The register tile: a few rows of activations times one strip of weights, added to float32 totals.

Totals are `[row][channel]` in memory. The rows' records for a chunk lie side by side, and those for the
next chunk `pitch` bytes on.
"""

from functools import reduce
from itertools import product
from operator import add

from arrayops.extend import CHUNK, Scheme
from arrayops_kernels.cpu.arithmetic import SHORT_SUM, VALUES, Arithmetic
from arrayops_kernels.cpu.floats import PackedFloats
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.staging import (
    F32,
    I32,
    Type,
    Value,
    Variable,
    ceil_div,
    fma,
    load,
    read,
    stack,
    store,
    when,
)
from arrayops_kernels.cpu.weights import Chunk, Packed, Panel, PanelShape, Source, Strip

_CHAINS = 6  # With fewer sums than this, a multiply-add waits for the one before: each is then split.


def from_codes(
    scheme: Scheme,
    arithmetic: Arithmetic,
    vectors: int,
    rows: int,
    strip: Value,
    x: Value,
    pitch: Value,
    totals: Value,
) -> None:
    """Decodes in registers, for rows too few to pay for a panel."""
    _Tile(arithmetic, vectors, rows, x, pitch, totals).multiply(
        Packed(scheme, arithmetic, vectors, read(Strip, strip))
    )


def from_floats(
    dtype: str,
    vectors: int,
    turns: int,
    rows: int,
    strip: Value,
    x: Value,
    pitch: Value,
    totals: Value,
    turn: Value,
) -> None:
    """Packed floats need no decoding, however many the rows."""
    weights = PackedFloats(dtype, vectors, turns, read(Strip, strip), turn)
    _Tile(VALUES, vectors, rows, x, pitch, totals).multiply(weights)


def from_panel(
    shape: PanelShape, rows: int, strip: Value, x: Value, pitch: Value, totals: Value, turn: Value
) -> None:
    """For the `turn`-th tile of rows to use a panel."""
    _Tile(shape.arithmetic, shape.vectors, rows, x, pitch, totals).multiply(
        Panel(shape, read(Strip, strip), turn)
    )


class _Tile:
    def __init__(
        self, arithmetic: Arithmetic, vectors: int, rows: int, x: Value, pitch: Value, totals: Value
    ) -> None:
        self.arithmetic, self.vectors, self.rows = arithmetic, vectors, rows
        self.x, self.pitch, self.totals = Variable(x), pitch, totals
        self.cells = list(product(range(rows), range(vectors)))

    def multiply(self, weights: Source) -> None:
        """Exact sums are kept short: they gather apart, and join the totals every few chunks."""
        arithmetic, totals = self.arithmetic, self.totals
        vector = (I32 if arithmetic.whole else F32) * target().lanes
        in_registers = not arithmetic.scaled  # With no scales to apply, a sum need never leave them.
        carried = {cell: Variable(vector(0)) for cell in self.cells} if in_registers else {}
        if arithmetic.kind == "levels":
            self.totals = stack(len(self.cells) * vector.size)
            for cell in self.cells:
                store(vector(0), self.totals, self._place(*cell))

        def join() -> None:
            for cell in self.cells:
                part = carried[cell].value if in_registers else load(vector, self.totals, self._place(*cell))
                store(load(part.type, totals, self._place(*cell)) + part, totals, self._place(*cell))
                if in_registers:
                    carried[cell].value = vector(0)
                else:
                    store(vector(0), self.totals, self._place(*cell))

        pending, most = Variable(0), SHORT_SUM // (CHUNK if in_registers else arithmetic.groups)
        for chunks in weights.chunks():
            if in_registers:
                sums = self._sum(
                    chunks, range(arithmetic.words), {cell: carried[cell].value for cell in self.cells}
                )
                for cell in self.cells:
                    carried[cell].value = sums[cell]
            for group in () if in_registers else range(arithmetic.groups):
                self._add_group(chunks, group)
            self.x.value = self.x.value + self.pitch
            if not arithmetic.integer:
                pending.value = (pending.value + 1) % most
                with when(pending.value == 0):
                    join()
        if in_registers or not arithmetic.integer:
            join()

    def _add_group(self, chunks: list[Chunk], group: int) -> None:
        arithmetic, steps = self.arithmetic, self.arithmetic.words // self.arithmetic.groups
        starts = {}
        if ("start", group) in arithmetic.extras:
            rows = [self._extra(row, "start", group, I32) for row in range(self.rows)]
            starts = {(row, v): rows[row] for row, v in self.cells}
        sums = self._sum(chunks, range(group * steps, (group + 1) * steps), starts)
        scales = [chunk.scale(group) for chunk in chunks]
        offsets = [chunk.offset(group) for chunk in chunks] if arithmetic.offset else []
        for row in range(self.rows):
            ratio = self._extra(row, "ratio", 0) if arithmetic.integer and group == 0 else None
            x_sum = self._extra(row, "sum", group) if offsets else None
            for v, scale in enumerate(scales):
                total = load(scale.type, self.totals, self._place(row, v))
                total = total if ratio is None else total * ratio
                total = total if x_sum is None else fma(-offsets[v], x_sum, total)
                store(fma(arithmetic.total(sums[row, v]), scale, total), self.totals, self._place(row, v))

    def _sum(
        self, chunks: list[Chunk], steps: range, starts: dict[tuple[int, int], Value]
    ) -> dict[tuple[int, int], Value]:
        arithmetic, isa = self.arithmetic, target()
        count = 1 if arithmetic.integer else min(ceil_div(_CHAINS, len(self.cells)), isa.registers // 8)
        chains = [dict(starts), *({} for _ in range(count - 1))]
        for turn, step in enumerate(steps):
            if arithmetic.kind == "levels":  # Alternate bytes decode with the same constants.
                step = step & ~3 | (0, 2, 1, 3)[step % 4]
            words, sums = [chunk.word(step) for chunk in chunks], chains[turn % count]
            for row in range(self.rows):
                x = self._broadcast(row, 4 * step, I32)
                for v, word in enumerate(words):
                    sums[row, v] = isa.hold(arithmetic.accumulate(sums.get((row, v)), word, x))
        return {cell: reduce(add, (sums[cell] for sums in chains)) for cell in self.cells}

    def _broadcast(self, row: int, place: int, type: Type) -> Value:
        return (type * target().lanes)(load(type, self.x.value, row * self.arithmetic.record + place))

    def _extra(self, row: int, name: str, group: int, type: Type = F32) -> Value:
        return self._broadcast(row, self.arithmetic.extras[name, group], type)

    def _place(self, row: int, v: int) -> int:
        return (row * self.vectors + v) * 4 * target().lanes
