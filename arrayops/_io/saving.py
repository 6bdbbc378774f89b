"""`save`, which replaces a file whole or not at all."""

import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from arrayops._io import gguf, gguf_writer, safetensors, safetensors_writer
from arrayops._io.entries import Entry, entries_of
from arrayops._io.errors import FormatError, refusal, unwritable
from arrayops._io.mapped import MappedFile
from arrayops._io.model import Model

_CONTAINERS = {
    ".gguf": (gguf_writer.pieces, gguf.read),
    ".safetensors": (safetensors_writer.pieces, safetensors.read),
}


def save(
    path: str | os.PathLike[str], arrays: Mapping[str, Any], /, *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write dense and quantized arrays, from any device, to a `.gguf` or `.safetensors` file.

    `metadata` defaults to that of a model from `load`, and otherwise to none. Whatever happens, `path` holds
    the old file or the whole new one, so it may be the file that `arrays` came from.

    Raises:
        FormatError: For an array or a value that this kind of file cannot hold.

    Example:
        >>> model = ao.load("model.gguf")
        >>> ao.save("named.gguf", model, metadata=model.metadata | {"general.name": "mine"})
    """
    path = Path(path)
    if metadata is None:
        metadata = arrays.metadata if isinstance(arrays, Model) else {}
    for argument, mapping in (("arrays", arrays), ("metadata", metadata)):
        if not isinstance(mapping, Mapping):
            raise TypeError(f"{argument} must be a mapping from names, not {type(mapping).__name__}")
    for key in metadata:
        if not isinstance(key, str):
            raise TypeError(f"the keys of metadata must be strings, not {key!r}")
    write(path, entries_of(path, arrays), metadata)


def write(path: Path, entries: Sequence[Entry], metadata: Mapping[str, Any]) -> None:
    if path.suffix.lower() not in _CONTAINERS:
        raise unwritable(path, f"its name must end in {' or '.join(_CONTAINERS)}")
    pieces, read = _CONTAINERS[path.suffix.lower()]
    try:
        contents = pieces(path, entries, metadata)
    except UnicodeEncodeError as error:
        text = error.object[max(0, error.start - 30) : error.end + 30]
        raise unwritable(path, f"a name or a value is not valid Unicode, near {text!r}") from None
    _replace(path, contents, read)


def _replace(
    path: Path, contents: Iterable[bytes | memoryview], read: Callable[[MappedFile], object]
) -> None:
    # A file that was private stays so, also while its successor is being written.
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    draft = path.with_name(f".arrayops-{os.urandom(8).hex()}.partial")
    opener = partial(os.open, mode=0o666 if mode is None else mode | stat.S_IRUSR)
    try:
        with open(draft, "xb", opener=opener) as stream:
            stream.writelines(contents)
            stream.flush()
            os.fsync(stream.fileno())
        try:
            read(MappedFile(draft))  # The readers own the limits on a header.
        except FormatError as error:
            cause = str(error).removeprefix(str(refusal(draft, "")))
            raise unwritable(path, f"it could not be read back, since {cause}") from None
        if mode is not None:
            draft.chmod(mode)
        draft.replace(path)
    except OSError as error:
        if error.filename in (draft, str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        draft.unlink(missing_ok=True)
