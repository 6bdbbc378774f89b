"""The JSON of safetensors headers, indexes and configs."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from arrayops._io.errors import check_limit, refusal
from arrayops._io.mapped import MAX_HEADER_BYTES, MappedFile

# A value of 3 bytes can take 80 once parsed, so values are limited too. Each follows one of these marks.
MAX_MARKS = 2**22
_MARKS = b",[{"

Pairs = list[tuple[str, Any]]


def parse_object(
    path: Path, what: str, data: bytes, build: Callable[[Pairs], dict[str, Any]] = dict
) -> dict[str, Any]:
    check_limit(
        path, f"the number of commas and opening brackets in {what}", sum(map(data.count, _MARKS)), MAX_MARKS
    )
    try:
        value = json.loads(data, object_pairs_hook=build)
    except RecursionError:
        raise refusal(path, f"{what} is nested too deeply") from None
    except ValueError as error:
        raise refusal(path, f"{what} is not valid JSON ({error}): it begins {data[:64]!r}") from None
    if not isinstance(value, dict):
        raise refusal(path, f"{what} is not a JSON object")
    return value


def read_object(path: Path) -> dict[str, Any]:
    data = MappedFile(path).data
    check_limit(path, "its size in bytes", len(data), MAX_HEADER_BYTES)
    return parse_object(path, "it", data[:])


def unique_keys(pairs: Pairs) -> dict[str, Any]:
    """A `build` for `parse_object` that refuses a repeated key, where `dict` keeps the last."""
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key!r} appears twice")
        result[key] = value
    return result
