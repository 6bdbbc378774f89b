"""Text for a terminal, some of which comes from files."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with escapes for whatever a terminal might act on, or not show."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int) -> None:
    """The first `left` columns are text, and the rest are numbers."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [min(80, max(map(len, column))) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = [cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(line)]
        print("  ".join(cells).rstrip())
