"""How a file is refused."""

from pathlib import Path


class FormatError(ValueError):
    """A model file is damaged or unsupported, or cannot hold what is saved. The message names the file."""


def refusal(path: Path, cause: str) -> FormatError:
    return FormatError(f"cannot read {str(path)!r}: {cause}")


def unwritable(path: Path, cause: str) -> FormatError:
    return FormatError(f"cannot save {str(path)!r}: {cause}")


def check_limit(path: Path, what: str, found: int, limit: int) -> None:
    if found > limit:
        raise refusal(path, f"{what} is {found}, over the limit of {limit}")
