"""A checkpoint's config, and checked access to the settings in it."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from arrayops._arrays import FLOATS
from arrayops._io.errors import FormatError, refusal
from arrayops._io.json_object import read_object

T = TypeVar("T")

# Older GPTQ and AWQ quantizers keep their settings in a file of their own, and some under other names.
_SIDE_FILES = ("quantize_config.json", "quant_config.json")
_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size"}
_LAYOUT_KEYS = ("checkpoint_format", "format", "version")


@dataclass(frozen=True)
class Settings:
    """A JSON object that describes the model at `path`. A null counts as absent."""

    path: Path
    where: str
    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def choice(self, key: str, supported: Sequence[T], default: T | None = None) -> T:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        for option in supported:
            if type(option) is type(value) and option == value:
                return option
        raise self.unsupported(key, " or ".join(map(repr, supported)))

    def size(self, key: str, default: int | None = None) -> int:
        if not is_size(value := self.get(key, default)):
            raise self.unsupported(key, "a positive integer")
        return int(value)

    def sizes(self, key: str) -> tuple[int, int]:
        match self.get(key):
            case [rows, columns] if is_size(rows) and is_size(columns):
                return rows, columns
        raise self.unsupported(key, "two positive integers")

    def section(self, key: str) -> "Settings":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.unsupported(key, "a JSON object")
        return replace(self, values=values)

    def forbid(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise self.unsupported(key)

    def unsupported(self, key: str, wanted: str | None = None) -> FormatError:
        if (value := self.get(key)) is None:
            return refusal(self.path, f"{self.where} has no {key!r}")
        cause = f"{key!r} is {reprlib.repr(value)} in {self.where}, which is not supported"
        return refusal(self.path, f"{cause}: it must be {wanted}" if wanted else cause)


def is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 2**63


def float_named(label: object) -> str | None:
    """The dtype that a label such as "torch.float16" names, if it is a float."""
    name = label.removeprefix("torch.") if isinstance(label, str) else None
    return name if name in FLOATS else None


class Config(NamedTuple):
    method: str | None
    settings: Settings
    dtype: str | None


def read_config(path: Path) -> Config:
    """What the files beside the model at `path` say of it."""
    config = _beside(path, "config.json")
    # A multimodal model may quantize only its language model.
    sections = [section for section in (config, config.get("text_config")) if isinstance(section, dict)]
    dtypes = (float_named(section.get(key)) for section in sections for key in ("dtype", "torch_dtype"))
    dtype = next(filter(None, dtypes), None)

    method, values = next(filter(None, map(_declared, sections)), (None, {}))
    where = "its config.json"
    if method in (None, "unnamed", "gptq", "awq"):
        for name in _SIDE_FILES:
            if side := _beside(path, name):
                _check_agreement(path, values, side, name)
                where = f"its config.json or {name}" if values else f"its {name}"
                values = {_SYNONYMS.get(key, key): value for key, value in side.items()} | values
                method = _named(values) or _older_method(side)
                break
    return Config(method, Settings(path, where, values), dtype)


def _beside(path: Path, name: str) -> dict[str, Any]:
    file = path.with_name(name)
    return read_object(file) if file.is_file() else {}


def _declared(section: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    # MLX's key comes first, since a converted model may keep the `quantization_config` of its source.
    for key in ("quantization", "quantization_config", "compression_config"):
        if not isinstance(values := section.get(key), dict) or not values:
            continue
        if method := _named(values):
            return method, values
        if values.get("load_in_4bit") or values.get("load_in_8bit"):
            return "bitsandbytes", values
        return "mlx" if key == "quantization" and "bits" in values else "unnamed", values
    return None


def _named(values: Mapping[str, Any]) -> str | None:
    method = values.get("quant_method")
    return method.lower() if isinstance(method, str) else None


def _older_method(values: Mapping[str, Any]) -> str:
    if {"w_bit", "zero_point"} & values.keys():
        return "awq"
    return "gptq" if "bits" in values else "unnamed"


def _check_agreement(path: Path, values: Mapping[str, Any], side: Mapping[str, Any], name: str) -> None:
    """The tensors do not show their layout, so nothing else would tell which file is right."""
    for key in _LAYOUT_KEYS:
        first, second = values.get(key), side.get(key)
        if isinstance(first, str) and isinstance(second, str) and first.lower() != second.lower():
            raise refusal(path, f"{key!r} is {first!r} in its config.json, and {second!r} in its {name}")
