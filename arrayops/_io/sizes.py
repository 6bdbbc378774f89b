"""Counts of bytes, for people to read."""


def size_text(nbytes: int) -> str:
    """In the largest decimal unit of which there is at least one."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if round(nbytes / size, 4) >= 1:  # Else it would be 1000.0 of the next unit.
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes} B"
