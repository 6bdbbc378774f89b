"""The ways to multiply weights by activations, and how each wants its activations stored.

A word of weights holds 1, 2 or 4 columns of one output channel. It meets a word of activations with the
same columns, repeated in every lane, so that no kernel sums across lanes.

int8 activations have a scale for each chunk. Totals are kept in units of the current chunk's scale, and
multiplied by a ratio on entering the next, which costs the same however many groups a chunk has.
"""

from dataclasses import dataclass
from functools import cache, cached_property

from arrayops.extend import CHUNK, Scheme
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.staging import F32, I8, I16, I32, Type, Value, fma

GAIN = (1 << 14) - 1  # It spreads real levels, which are under 2, over 16 bits.
SHORT_SUM = 256  # Terms that float32 adds one by one well within the error bound, even if all are equal.
# What rounding may change any entry by. With that of the activations, it stays under 1%.
_TABLE_ERROR = 0.006


@dataclass(frozen=True)
class Arithmetic:
    """
    Attributes:
        kind: "values" multiplies decoded float32 weights, and "levels" float32 levels, which are scaled a
            group at a time. The others take int8 activations: "halves" as 16-bit integers, and the rest
            as bytes, in the way that the instruction set's `byte_dot` names.
        group: Columns that are summed before they are scaled.
        centre: The sum is of `(level - lowest level - centre) * x`. Unsigned weights cannot subtract it
            themselves, so their sum starts from `-centre * sum(x)`.
        offset: Whether each group also needs `sum(x)`.
        places: If given, each column's level arrives multiplied by `2 ** place`, and `x` makes up for it.
        whole: Both operands are bytes, with no scales, and totals are int32.
    """

    kind: str
    group: int = CHUNK
    centre: int = 0
    offset: bool = False
    places: tuple[int, ...] | None = None
    whole: bool = False

    @property
    def integer(self) -> bool:
        return self.kind not in ("values", "levels")

    @property
    def scaled(self) -> bool:
        """Whether each group's sum must be multiplied by a scale."""
        return self.kind != "values" and not self.whole

    @property
    def columns(self) -> int:
        """In a word."""
        return 2 if self.kind == "halves" else 4 if self.integer else 1

    @property
    def words(self) -> int:
        """In a chunk."""
        return CHUNK // self.columns

    @property
    def groups(self) -> int:
        """In a chunk."""
        return CHUNK // self.group

    @cached_property
    def extras(self) -> dict[tuple[str, int], int]:
        """What follows the words in a row's record for a chunk: each one's byte, by name and group."""
        if self.whole:
            return {}
        names = ["start"] * (self.kind in ("unsigned", "narrow", "halves") and self.centre != 0)
        keys = [(name, group) for name in names + ["sum"] * self.offset for group in range(self.groups)]
        return {key: 4 * (self.words + i) for i, key in enumerate(keys + [("ratio", 0)] * self.integer)}

    @property
    def record(self) -> int:
        """Its size."""
        return 4 * (self.words + len(self.extras))

    @property
    def element(self) -> Type:
        """Of a word."""
        return {1: F32, 2: I16, 4: I8}[self.columns]

    def accumulate(self, sums: Value | None, weights: Value, x: Value) -> Value:
        """Add one word's products. All three are vectors of words."""
        isa = target()
        if not self.integer:
            return weights * x.view(F32) if sums is None else fma(weights, x.view(F32), sums)
        sums = x.type(0) if sums is None else sums
        return sums + isa.dot_halves(weights, x) if self.kind == "halves" else isa.dot_bytes(sums, weights, x)

    def total(self, sums: Value) -> Value:
        """A group's sum as float32."""
        if self.kind == "narrow":
            sums = target().dot_halves(sums, (I16 * (2 * sums.type.lanes))(1).view(I32))
        return sums.astype(F32)


VALUES = Arithmetic("values")


def whole(x_dtype: str, weight_dtype: str) -> Arithmetic:
    """For bytes. Weights move by `centre` into the range that a dot product of bytes takes."""
    kind = target().byte_dot
    if x_dtype != "int8" or kind not in ("signed", "unsigned"):
        return Arithmetic("halves", whole=True)
    centre = {("unsigned", "int8"): 128, ("signed", "uint8"): -128}.get((kind, weight_dtype), 0)
    return Arithmetic(kind, centre=centre, whole=True)


@cache
def takes_int8(scheme: Scheme) -> bool:
    """Whether its groups are long enough, and its levels are integers or near enough to 16-bit ones."""
    if scheme.floats or scheme.group < CHUNK // 2:
        return False
    sizes = [abs(level) * GAIN for level in scheme.levels]
    return scheme.integral or all(abs(round(size) - size) <= _TABLE_ERROR * size for size in sizes)


@cache
def rounded(scheme: Scheme) -> Arithmetic:
    """For int8 activations."""
    levels, group = scheme.levels, min(scheme.group, CHUNK)
    if not scheme.integral:
        return Arithmetic("halves", group, offset=scheme.offset or scheme.zero)
    kind, centre = target().byte_dot or "halves", -min(levels)
    top, offset = max(levels) + centre, scheme.offset or scheme.zero
    if kind == "narrow":
        # Each half of a word sums half of a group. It may wrap on the way, so only the whole sum must fit.
        room = (1 << 15) // (127 * group // 2)
        if offset and top - centre > room:
            centre = (top + 1) // 2
        kind = kind if max(centre, top - centre) <= room else "halves"
    elif kind == "signed" and max(levels) > 127:
        centre, offset = 128, True
    return Arithmetic(kind, group, centre, offset)
