"""Files come from the formats' own packages. Only what those will not write is assembled here."""

import json
import struct

import gguf
import pytest

from arrayops._io import FormatError, load


@pytest.fixture
def write_gguf(tmp_path):
    """A tensor is an array, or (rows of bytes, type). `setup` adds keys to the writer."""

    def write(tensors, name="model.gguf", setup=None, **options):
        writer = gguf.GGUFWriter(tmp_path / name, "llama", **options)
        if setup:
            setup(writer)
        for key, value in tensors.items():
            array, raw_type = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(key, array, raw_dtype=raw_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / name

    return write


@pytest.fixture
def raw_gguf(tmp_path):
    """A key is (name, type, bytes), and a tensor is (name, dimensions, type, offset)."""

    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    def write(keys=(), tensors=(), data=b"", *, version=3, counts=None, alignment=32):
        header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
        for name, type_id, value in keys:
            header += string(name) + struct.pack("<I", type_id) + value
        for name, dims, type_id, offset in tensors:
            header += string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, type_id, offset)
        path = tmp_path / "raw.gguf"
        path.write_bytes(header + bytes(-len(header) % alignment) + data)
        return path

    return write


@pytest.fixture
def raw_safetensors(tmp_path):
    def write(header, data=b"", *, length=None):
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        path = tmp_path / "raw.safetensors"
        path.write_bytes(struct.pack("<Q", length or len(text)) + text + data)
        return path

    return write


@pytest.fixture
def refused():
    """Assert that opening `path` is refused for `cause`, in a message that names the file."""

    def check(path, cause, *, named=None):
        with pytest.raises(FormatError, match=cause) as caught:
            load(path)
        assert (named or path).name in str(caught.value)
        return str(caught.value)

    return check
