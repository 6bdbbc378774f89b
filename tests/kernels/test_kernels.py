"""The CPU kernels on whichever instruction set this process has. `test_instruction_sets.py` runs the others.

Each height of a register tile is a kernel of its own, so the formats share the heights out between them.
"""

import array_api_strict
import ml_dtypes
import numpy as np
import pytest

import arrayops as ao
from arrayops._dispatch import forget_plans
from arrayops_conformance.arrays import host, normal
from arrayops_conformance.bounds import assert_product, assert_same
from arrayops_conformance.schemes import from_parts
from arrayops_conformance.weights import FORMATS, block_columns, gguf_values, random_blocks, weight
from arrayops_kernels.cpu import matmul
from arrayops_numpy import adapter

precisions = pytest.mark.parametrize("precision", ["full", "int8"])
PANEL_ROWS = 72  # A multiple of every tile's height.


@pytest.fixture
def product(rng, launched, tilings):
    """Check `x @ q.mT` for `x` or for that many random rows, and return how the kernel cut it."""

    def check(x, q, values, precision):
        x = normal(np, rng, (x, q.shape[-1])) if isinstance(x, int) else x
        forget_plans()
        launched.clear()
        got = ao.matmul(x, q.mT, precision=precision)
        assert launched == ["Matmul"]
        assert tilings[-1].arithmetic.integer == (precision == "int8")
        assert_product(got, host(x), values.mT, precision=precision)
        return tilings[-1]

    return check


def ragged(rng, format, n=95, k=777):
    """No encoder is needed: the last block's other columns become padding, which may hold anything finite."""
    q, values = weight(np, rng, (n, k + -k % 256), format)
    spans = -(-k // q.scheme.span)
    return q._with([buffer[:, :spans] for buffer in q.buffers], (n, k)), values[:, :k]


def whole_levels(rng, rows, k):
    """Activations that int8 holds exactly, so that its loose bound can hide nothing."""
    x = rng.integers(-127, 128, (rows, k)).astype(np.float32)
    x[:, ::32] = 127
    x[0] = -127
    return x * 2.0 ** rng.integers(-2, 2, (rows, -(-k // 32))).repeat(32, axis=1)[:, :k].astype(np.float32)


@precisions
@pytest.mark.parametrize("panel", [False, True], ids=["streamed", "panel"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(rng, product, format, panel, precision):
    q, values = ragged(rng, format)
    rows = PANEL_ROWS if panel else (1, 2, 1, 3, 1, 4, 5)[FORMATS.index(format) % 7]
    assert (product(rows, q, values, precision).decode is not None) == panel
    x = whole_levels(rng, rows, q.shape[-1])
    assert_product(ao.matmul(x, q.mT, precision=precision), host(x), values.mT)


@pytest.mark.parametrize(
    ("case", "rows", "precision", "rounds"),
    [
        ("zeros", 1, "full", False),
        ("zeros", PANEL_ROWS, "int8", True),
        ("3 bits", 2, "int8", True),
        ("real table", 1, "full", False),
        ("real table", PANEL_ROWS, "int8", True),
        ("fp8", 1, "int8", False),
        ("unsigned bytes", PANEL_ROWS, "full", False),
        ("unsigned bytes", 1, "int8", True),
        ("7 bits", 1, "int8", True),
        ("signs", 1, "full", False),
        ("short table", 1, "int8", True),
        ("small groups", 1, "int8", False),
        ("nvfp4", 1, "int8", True),
    ],
)
def test_other_schemes(rng, launched, tilings, case, rows, precision, rounds):
    if case == "nvfp4":
        q = ao.quantize(normal(np, rng, (95, 777)), case)
        values = host(ao.to_device(q, xp=array_api_strict))
    else:
        q, values = from_parts(np, rng, case, (95, 777))
    x = whole_levels(rng, rows, 777)
    got = ao.matmul(x, q.mT, precision=precision)
    assert (launched[-1], tilings[-1].arithmetic.integer) == ("Matmul", rounds)
    # Only a real table is rounded, to 16 bits.
    assert_product(
        got, host(x), values.mT, precision="full" if q.scheme.integral or not rounds else "float16"
    )


@pytest.mark.parametrize("format", ["q4_0", "q5_1", "q4_k", "q6_k"])
def test_products_over_the_stored_rows(rng, launched, format):
    for n, k in ((1, 1), (83, 777), (300, 96)):
        (q, values), x = ragged(rng, format, n, k), normal(np, rng, (PANEL_ROWS, n))
        assert_product(x @ q, host(x), values)
        assert launched[-1] == "Matmul"


@pytest.mark.parametrize("format", FORMATS)
def test_extreme_codes_overflow_no_integer_sum(rng, launched, format):
    blocks = random_blocks(rng, format, (256, 256), fill=np.arange(256))
    q, x = ao.from_bytes(blocks, format, (256, 256)), np.full((PANEL_ROWS, 256), 127, np.float32)
    x[::2] = -127
    assert_product(ao.matmul(x, q.mT, precision="int8"), host(x), gguf_values(blocks, format).mT)
    assert launched[-1] == "Matmul"


@pytest.mark.parametrize("rows", [1, PANEL_ROWS])
@pytest.mark.parametrize("format", ["q4_0", "q6_k"])
def test_long_rows_of_equal_terms(rng, product, format, rows):
    """Each sum's rounding errors all lean one way, so they grow with the length of its chain of additions."""
    span = block_columns(format)
    blocks = np.tile(random_blocks(rng, format, (16, span), fill=np.full(16, 0x55)), 32768 // span)
    q, values = ao.from_bytes(blocks, format, (16, 32768)), gguf_values(blocks, format)
    for value in rng.uniform(1, 2, 8):
        tiling = product(np.full((rows, 32768), value, np.float32), q, values, "full")
        assert (tiling.decode is None) == (rows == 1)


@precisions
def test_every_row_count(rng, product, precision):
    q, values = ragged(rng, "q4_0", 17, 65)
    assert {product(rows, q, values, precision).decode is None for rows in range(1, 24)} == {True, False}


@precisions
def test_every_ragged_edge(rng, product, precision):
    for n, k in zip(range(65, 131), range(66, 0, -1), strict=True):
        assert product(1, *ragged(rng, "q4_0", n, k + 32), precision).decode is None


@precisions
@pytest.mark.parametrize("format", ["q4_0", "q4_k"])
def test_several_slabs_passes_and_threads(rng, product, threads, monkeypatch, format, precision):
    monkeypatch.setattr(matmul, "_PREPARED", 100_000)  # Less than the rows take in any arithmetic.
    q, values = ragged(rng, format, 150, 3333)
    for count in (1, 3):
        threads(count)
        tiling = product(2 * PANEL_ROWS, q, values, precision)
        assert tiling.slab_chunks * 32 < 3333


@precisions
@pytest.mark.parametrize("rows", [1, PANEL_ROWS])
def test_the_number_of_threads_changes_no_bit(rng, product, threads, rows, precision):
    (q, values), x, results = ragged(rng, "q4_0", 1100, 1030), normal(np, rng, (rows, 1030)), set()
    for count in (1, 2, 7):
        threads(count)
        product(x, q, values, precision)
        results.add(ao.matmul(x, q.mT, precision=precision).tobytes())
    assert len(results) == 1


@precisions
@pytest.mark.parametrize("tokens", [3, 200])
def test_routes_over_several_passes(rng, launched, threads, monkeypatch, tokens, precision):
    monkeypatch.setattr(matmul, "_PREPARED", 20_000)
    threads(3)
    (q, values), x = weight(np, rng, (4, 2, 70, 256)), normal(np, rng, (tokens, 1, 1, 1, 256))
    routes, bias = rng.choice([0, 0, 0, -1, 2], (tokens, 2)), normal(np, rng, (tokens, 2, 2, 1, 70))
    got = ao.matmul(x, q.mT, index=routes, scale=0.5, bias=bias, precision=precision)
    assert launched[-1] == "Matmul"
    assert_product(got, host(x), values[routes].mT, scale=0.5, bias=host(bias), precision=precision)


@pytest.mark.parametrize(("rows", "n"), [(1, 4096), (32, 1024), (700, 1024)])
def test_each_pass_has_tasks_for_64_threads(threads, monkeypatch, rows, n):
    plans = []
    q = ao.from_bytes(bytes(n * 448 * 18), "q4_0", (n, 448 * 32))
    monkeypatch.setattr(
        matmul, "_plan", lambda *args, plan=matmul._plan: plans.append(plan(*args)) or plans[-1]
    )
    threads(64)
    assert not (np.ones((rows, q.shape[1]), np.float32) @ q.mT).any()
    p = plans[-1][0]
    at_once = min(rows, p.pass_rows)
    assert -(-at_once // p.block_rows) * -(-n // (p.width * p.block_strips)) >= 64
    assert -(-at_once // p.prepare_rows) >= min(rows, 64)


@precisions
def test_small_experts_are_shared_out_whole(rng, launched, threads, precision):
    threads(20)
    (q, values), x = weight(np, rng, (40, 70, 2048)), normal(np, rng, (6, 1, 1, 2048))
    routes = rng.integers(-40, 40, (6, 5))
    got = ao.matmul(x, q.mT, index=routes, precision=precision)
    assert launched[-1] == "Matmul"
    assert_product(got, host(x), values[routes].mT, precision=precision)
    with pytest.raises(IndexError):
        ao.matmul(x, q.mT, index=routes + 40, precision=precision)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "int8"), ("float16", "full")])
def test_transposed_activations(rng, launched, threads, monkeypatch, dtype, precision):
    monkeypatch.setattr(matmul, "_PREPARED", 20_000)
    threads(3)
    q, values = ragged(rng, "q4_0", 70, 777)
    for rows in (9, 83):
        x = normal(np, rng, (777, rows), dtype).mT
        got = ao.matmul(x, q.mT, precision=precision)
        assert launched[-1] == "Matmul"
        assert_product(got, host(x), values.mT, dtype=dtype, precision=precision)


@precisions
def test_a_nan_spoils_only_its_row(rng, launched, precision):
    (q, _), x = ragged(rng, "q4_0"), normal(np, rng, (5, 777))
    x[1, 0], x[2, 776], x[3, 400] = np.nan, np.inf, -np.inf
    finite = np.isfinite(ao.matmul(x, q.mT, precision=precision))
    assert launched[-1] == "Matmul"
    assert finite.sum(axis=1).tolist() == [95, 0, 0, 0, 95]


@pytest.mark.parametrize("format", ["q4_k", "mxfp4"])
def test_rows_move_at_any_step(rng, threads, monkeypatch, format):
    monkeypatch.setattr(adapter, "_WORTH_A_KERNEL", 0)
    threads(3)
    q, values = weight(np, rng, (2, 700, 1024), format)
    for rows in (np.s_[5:], np.s_[::2], np.s_[::-1], np.s_[690:3:-7], np.s_[1::37]):
        assert_same(ao.dequantize(q[:, rows]), values[:, rows])


@pytest.mark.parametrize("format", FORMATS)
def test_repack_and_decode(rng, launched, threads, format):
    threads(3)
    blocks, rows = random_blocks(rng, format, (2, 83, 1280)), rng.integers(-83, 83, (3, 5))
    q, values = ao.from_bytes(blocks, format, (2, 83, 1280)), gguf_values(blocks, format)
    got = ao.dequantize(q), ao.dequantize(q.mT), ao.take(q, rows, axis=1)
    assert launched == ["Repack", "Decode", "Decode", "Decode"]
    for result, want in zip(got, (values, values.mT, values[:, rows]), strict=True):
        assert_same(result, want)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_conversions_of_every_16_bit_float(launched, dtype):
    """The product is zero, so the bias passes through unchanged but for its dtype."""
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    q, x = ao.from_bytes(bytes(18 * every.size), "q4_0", (every.size, 32)), np.zeros(32, np.float32)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        ties = exact + (np.roll(exact, -1) - exact) / 2
        beyond = np.resize(np.array([65519.996, 65520, 1e5, -3.4e38, 1e-45], np.float32), every.size)
        biases = [exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond]
        np.testing.assert_array_equal(ao.matmul(x, q.mT, bias=every), exact)
        for bias in biases:
            assert_same(ao.matmul(x, q.mT, bias=bias, dtype=dtype), bias.astype(dtype))
    assert launched == ["Repack"] + 6 * ["Matmul"]
