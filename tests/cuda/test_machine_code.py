"""The largest tiles on each kind of card: that they fit it, and what their machine code does."""

import re
import subprocess

import ml_dtypes
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.weights import block_columns, random_blocks

triton = pytest.importorskip("triton", reason="Triton is only for Linux")
import simulator  # noqa: E402

BFLOAT16 = ml_dtypes.bfloat16


def blank(format, n, k=4096):
    """Only its shape and its layout matter."""
    if not isinstance(format, str):
        return np.empty((n, k), format)
    assert k % block_columns(format) == 0
    some = ao.from_bytes(random_blocks(np.random.default_rng(0), format, (16, k)), format, (16, k))
    return some._with([np.broadcast_to(b, (n // 16, *b.shape[1:])) for b in some.buffers], (n, k))


def binaries(architecture, op, *operands, **options):
    """`simulator` checks their shared memory."""
    with simulator.compiled([simulator.CARDS[architecture]], run=False) as programs:
        op(*operands, **options)
    (program,) = programs
    return program


def inner_loop(binary, folder):
    (path := folder / "kernel.cubin").write_bytes(binary.cubin)
    listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    lines = re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?(.*?) ;", listing, re.MULTILINE)
    labels = {label: i for i, (label, _) in enumerate(lines) if label}
    jumps = ((i, re.search(r"^BRA.*(\.L\w+)", text)) for i, (_, text) in enumerate(lines))
    loops = ([text for _, text in lines[labels[jump[1]] : i] if text] for i, jump in jumps if jump)
    return min((loop for loop in loops if any("MMA." in text for text in loop)), key=len)


@pytest.mark.parametrize("architecture", simulator.CARDS)
@pytest.mark.parametrize(
    ("format", "dtype", "m", "n"),
    [
        ("q4_k", np.float16, 1, 4096),
        ("q8_0", np.float32, 64, 14336),
        ("q8_0", np.float16, 64, 14336),
        ("q8_0", BFLOAT16, 512, 14336),
        ("q6_k", np.float16, 512, 14336),
        (np.float16, np.float16, 512, 14336),
        (np.float32, np.float32, 512, 14336),
    ],
)
def test_products_fit_each_card(architecture, format, dtype, m, n):
    assert binaries(architecture, ao.matmul, np.empty((m, 4096), dtype), blank(format, n).mT, scale=2.0)


@pytest.mark.parametrize("architecture", simulator.CARDS)
def test_the_other_kernels_fit_each_card(architecture):
    x, q = np.empty((4096, 32768), np.float16), blank("q5_k", 4096)
    assert binaries(architecture, ao.matmul, x[:512, :4096], q)
    assert binaries(architecture, ao.matmul, x[:512, :4096].view(BFLOAT16), blank("q8_0", 4096, 16384))
    assert binaries(architecture, ao.matmul, *[np.empty((4096, 4096), np.int8)] * 2, dtype=np.int32)
    assert binaries(architecture, ao.dequantize, q)
    for axis in (0, 1):
        assert binaries(architecture, ao.softmax, x, axis=axis)


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q8_0"])
def test_few_rows_stay_in_registers(format, tmp_path):
    (binary,) = binaries(90, ao.matmul, np.empty((4, 4096), np.float16), blank(format, 14336).mT)
    assert not [text for text in inner_loop(binary, tmp_path) if re.match("SHFL|STS|LDS|BAR", text)]


def registers(first, count):
    return set(range(int(first), int(first) + count))


@pytest.mark.parametrize(
    ("format", "m"), [("q4_0", 32), ("iq4_nl", 64), ("q8_0", 64), ("q4_k", 512), (np.float32, 512)]
)
def test_no_operand_is_overwritten_while_the_tensor_cores_read_it(format, m, tmp_path):
    """They run behind the warp, in groups that end at `gsb0`, until it waits for all but the last few."""
    x = np.empty((m, 4096), np.float16 if isinstance(format, str) else format)
    product = next(b for b in binaries(90, ao.matmul, x, blank(format, 14336).mT) if b.name == "product")
    loop, groups = inner_loop(product, tmp_path), [set()]
    assert any(re.match(r"HGMMA\S+ R\d+, R\d+", text) for text in loop)
    for text in loop * 3:
        if operand := re.match(r"HGMMA\S+ R\d+, (?:R(\d+))?", text):
            groups[-1] |= registers(operand[1], 4) if operand[1] else set()
            groups += [set()] * ("gsb0" in text)
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", text):
            groups = groups[-1 - int(wait[1], 16) :]
        elif written := re.match(r"(\S+) R(\d+)", text):
            count = 4 if ".128" in written[1] else 2 if re.search(r"\.64|WIDE", written[1]) else 1
            assert registers(written[2], count).isdisjoint(set().union(*groups)), text
