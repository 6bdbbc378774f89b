"""What a format's name stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from arrayops._arrays import Array, Shape
from arrayops._formats.layout import Layout
from arrayops._formats.rounding import Encoder
from arrayops._formats.scheme import Scheme


@dataclass(frozen=True)
class Blocks:
    """A format's bytes in a GGUF file: `size` for each span.

    Attributes:
        widen: From blocks `(count, size)` to the layout's records, where bit fields alone cannot say how.
        narrow: Its inverse, if there is one.
    """

    layout: Layout
    size: int
    widen: Callable[[Array], Array] | None = None
    narrow: Callable[[Array], Array] | None = None

    @property
    def writable(self) -> bool:
        return bool(self.narrow or not self.widen)

    def shape(self, shape: Shape) -> Shape:
        """Of the blocks of an array `(*batch, N, K)`: `(*batch, N, spans, size)`."""
        return (*shape[:-1], -(-shape[-1] // self.layout.scheme.span), self.size)


@dataclass(frozen=True)
class Format:
    """`scheme` is the one that `encoder` writes."""

    name: str
    scheme: Scheme
    encoder: Encoder | None = None
    blocks: Blocks | None = None


@dataclass(frozen=True, eq=False)
class Label:
    """What an array says that it is. Its layout's scheme may repeat scales, or have more fields."""

    name: str
    scheme: Scheme


@cache
def label(name: str, scheme: Scheme) -> Label:
    """Each is made once, so labels compare by identity."""
    return Label(name, scheme)
