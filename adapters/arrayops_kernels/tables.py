"""Which tables the kernels of every target read."""

from arrayops.extend import Layout

_MOST_BITS = 4  # Of a code whose table fits the registers that one instruction can pick bytes from.


def refuse_table(layout: Layout | None) -> str | None:
    scheme = layout and layout.scheme
    if scheme and scheme.table and scheme.bits > _MOST_BITS and not scheme.float8:
        return f"it looks up codes of {_MOST_BITS} bits at most"
    return None
