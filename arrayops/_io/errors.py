"""How a file is refused."""

from pathlib import Path


class FormatError(ValueError):
    """A model file is damaged, or holds something unsupported. The message names the file and the cause."""


def refusal(path: Path, cause: str) -> FormatError:
    return FormatError(f"cannot read {str(path)!r}: {cause}")


def check_limit(path: Path, what: str, found: int, limit: int) -> None:
    if found > limit:
        raise refusal(path, f"{what} is {found}, over the limit of {limit}")
