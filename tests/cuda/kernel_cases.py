"""Cases that reach each CUDA kernel and each branch of the plans, on whatever the `gpu` fixture gives.

`test_simulated.py` runs them in Triton's interpreter and through its compiler, and `test_device.py` on a GPU.
"""

from functools import partial

import array_api_compat.numpy
import array_api_strict
import numpy as np
import pytest

import arrayops as ao
from arrayops_conformance.arrays import array, dtype_of, host, in_unusual_memory, normal
from arrayops_conformance.bounds import MATMUL, assert_close, assert_dense, assert_product, assert_same
from arrayops_conformance.oracles import expected
from arrayops_conformance.schemes import CASES, from_parts
from arrayops_conformance.weights import FORMATS, gguf_values, random_blocks, weight
from arrayops_kernels.cuda import blocking, gemms, matmul

DTYPES = ("float16", "bfloat16", "float32")


@pytest.fixture
def eager_blas(monkeypatch):
    """Small products then go to cuBLAS, and in several slabs."""
    for name, value in (("_LEAST_WORK", 0), ("_DECODED_ROWS", 32), ("_SLAB", 1 << 15)):
        monkeypatch.setattr(gemms, name, value)


@pytest.mark.parametrize(
    ("format", "dtype"), [(f, DTYPES[(i + j) % 3]) for i, f in enumerate(FORMATS) for j in range(2)]
)
def test_each_format(gpu, rng, format, dtype):
    q, values = weight(gpu.xp, rng, (40, 768), format)
    for m in (1, 40):
        x = normal(gpu.xp, rng, (m, 768), dtype)
        assert_product(x @ q.mT, host(x), values.mT, dtype=dtype)
    assert_same(ao.dequantize(q), values.astype(np.float32))
    gpu.ran("by_groups", "_decode", *([] if dtype == "float32" else ["by_values"]))


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, DTYPES[i % 3]) for i, case in enumerate(CASES) if case != "long table"]
    + [(case, "float16") for case in ("real table", "int8 rows", "unsigned bytes", "short table")]
    + [("fp8", "bfloat16"), ("real table", "bfloat16"), ("nvfp4", "float16"), ("iq2_xs", "float16")],
)
def test_each_scheme(gpu, rng, case, dtype):
    if case == "nvfp4":
        q = ao.quantize(normal(gpu.xp, rng, (40, 600)), case)
        values = host(ao.to_device(q, xp=array_api_strict))
    else:
        q, values = (
            from_parts(gpu.xp, rng, case, (40, 600))
            if case in CASES
            else weight(gpu.xp, rng, (40, 512), case)
        )
    for m in (1, 40):
        x = normal(gpu.xp, rng, (m, q.shape[1]), dtype)
        assert_product(x @ q.mT, host(x), values.mT, dtype=dtype)
    assert_close(q, values, 2e-7)
    gpu.ran("_decode", *(["by_values"] if "groups" in case else ["by_groups"]))


def test_a_real_table_is_exact_for_a_wider_result(gpu, rng):
    (q, values), x = (
        from_parts(gpu.xp, rng, "real table", (17, 200)),
        normal(gpu.xp, rng, (3, 200), "float16"),
    )
    assert_product(ao.matmul(x, q.mT, dtype=gpu.xp.float32), host(x), values.mT)


@pytest.mark.parametrize("format", ["int8", "nf4"])
def test_float32_scales_outside_the_range_of_float16(gpu, rng, format):
    for size, x_size in ((1e-7, 1e4), (1e6, 1e-4)):
        w = rng.standard_normal((48, 256))
        w[35] *= size
        q, x = (
            ao.quantize(array(gpu.xp, w, "float32"), format),
            array(gpu.xp, x_size * rng.uniform(-1, 1, (70, 256)), "float16"),
        )
        assert_close((x @ q.mT)[:, 35], host(x) @ host(q)[35], MATMUL["full"]["float16"], "float16")


@pytest.mark.parametrize("m", [2, 7, 16, 20, 64, 100, 300])
@pytest.mark.parametrize(("n", "k"), [(17, 33), (400, 1024)])
def test_each_tile(gpu, rng, n, k, m):
    (q, values), x = (
        weight(gpu.xp, rng, (n, k), "q8_0" if m % 4 else "q4_0"),
        normal(gpu.xp, rng, (m, k), "float16"),
    )
    assert_product(x @ q.mT, host(x), values.mT, dtype="float16")


@pytest.mark.parametrize(
    ("format", "m", "k", "dtype"),
    [("q4_k", 20, 1280, "float16"), ("q2_k", 9, 512, "bfloat16"), ("iq4_nl", 70, 1120, "float16")],
)
def test_dealt_activations(gpu, rng, monkeypatch, format, m, k, dtype):
    monkeypatch.setattr(blocking, "_DEALT", 0)
    (q, values), x = weight(gpu.xp, rng, (2, 100, k), format), normal(gpu.xp, rng, (m, k), dtype)
    assert_product(x @ q.mT, host(x), values.mT, dtype=dtype)
    gpu.ran("_deal", "by_values")


@pytest.mark.parametrize("m", [2, 3, 9])
@pytest.mark.parametrize("format", ["q2_k", "q4_1"])
def test_spare_rows_keep_groups_apart(gpu, rng, format, m):
    (q, values), x = weight(gpu.xp, rng, (40, 1280), format), rng.standard_normal((m, 1280))
    x[0, 77] = np.inf
    x = array(gpu.xp, x, "float16")
    got = x @ q.mT
    assert not np.isfinite(host(got[0, :])).any()
    assert_product(got[1:, :], host(x)[1:], values.mT, dtype="float16")


@pytest.mark.parametrize("format", ["nf4", ao.Scheme(3, 64, symmetric=False)], ids=["table", "planes"])
def test_spare_rows_and_a_scale_for_several_chunks(gpu, rng, format):
    n = 300 if gpu.xp is array_api_compat.numpy else 9000  # Enough programs to fill the card.
    q, x = ao.quantize(normal(gpu.xp, rng, (n, 600)), format), normal(gpu.xp, rng, (2, 600), "float16")
    assert_product(x @ q.mT, host(x), host(ao.to_device(q, xp=array_api_strict)).mT, dtype="float16")


@pytest.mark.parametrize("m", [3, 16])
def test_fetching_ahead_on_many_channels(gpu, rng, m):
    (q, values), x = weight(gpu.xp, rng, (270, 1280), "q4_k"), normal(gpu.xp, rng, (m, 1280), "float16")
    assert_product(x @ q.mT, host(x), values.mT, dtype="float16")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_epilogue_follows_the_sum_of_the_parts(gpu, rng, dtype):
    x, w, bias = (normal(gpu.xp, rng, shape, dtype) for shape in ((2, 20, 2100), (2100, 9), (20, 1)))
    got = ao.matmul(x, w, scale=0.05, bias=bias, activation=ao.gelu)
    assert_close(got, expected("gelu", 0.05 * host(x) @ host(w) + host(bias)), MATMUL["full"][dtype], dtype)
    gpu.ran("by_values", "by_parts")


def test_a_batch_of_unaligned_matrices_times_a_vector(gpu, rng):
    a, b = normal(gpu.xp, rng, (2, 17, 33)), normal(gpu.xp, rng, 33)
    assert_product(ao.matmul(a, b), host(a), host(b))


def test_narrow_operands_give_an_exact_float32(gpu, rng):
    x, w = (array(gpu.xp, np.full(shape, 1.1), "float16") for shape in ((3, 9000), (9000, 40)))
    assert_product(ao.matmul(x, w, dtype=gpu.xp.float32), host(x), host(w))


def test_bytes(gpu, rng):
    a, b = rng.integers(-128, 128, (20, 1100)), rng.integers(-128, 128, (1100, 17))
    assert_same(ao.matmul(array(gpu.xp, a, "int8"), array(gpu.xp, b, "int8"), dtype=gpu.xp.int32), a @ b)
    gpu.ran("by_values")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_ungrouped_axis_and_packed_floats(gpu, rng, dtype):
    (q, values), x = weight(gpu.xp, rng, (70, 512), "q4_k"), normal(gpu.xp, rng, (5, 70), dtype)
    assert_product(x @ q, host(x), values, dtype=dtype)
    b = normal(gpu.xp, rng, (70, 37), dtype)
    assert_product(x @ ao.pack(b), host(x), host(b), dtype=dtype)
    assert_product(x @ ao.pack(b.mT).mT, host(x), host(b), dtype=dtype)
    gpu.ran("by_columns", "by_values")


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, "float16"), (9, "float32"), (60, "float16"), (60, "bfloat16")]
)
def test_routes_with_bad_indices_among_them(gpu, rng, tokens, dtype):
    (q, values), x = (
        weight(gpu.xp, rng, (4, 40, 1024)),
        normal(gpu.xp, rng, (tokens, 1024), dtype)[:, None, None, :],
    )
    routes = rng.choice([0, 0, 0, -1, 3], (tokens, 2))
    bad = routes.copy()
    bad[0, 1], bad[-1, 0] = 4, -5
    got, fine = (
        host(ao.matmul(x, q.mT, index=array(gpu.xp, routes if gpu.sees else bad, "int32"))),
        bad == routes,
    )
    assert gpu.sees or np.isnan(got[~fine]).all()
    want = host(x) @ values[routes].mT
    assert np.linalg.norm(got[fine] - want[fine]) <= MATMUL["full"][dtype] * np.linalg.norm(want[fine])
    gpu.ran(*(["route"] if tokens > 1 else []))


@pytest.mark.parametrize("route", ["few", "many", "routed", "slabs"])
@pytest.mark.parametrize(
    ("format", "at", "scale", "size"),
    [("q4_0", 1, 0x7B, 2.0**-14), ("q4_k", 1, 0x7B, 2.0**-20), ("mxfp4", 0, 98, 2.0**13)],
)
def test_weights_outside_the_range_of_float16(gpu, rng, request, route, format, at, scale, size):
    if route == "slabs":
        request.getfixturevalue("eager_blas")
    blocks = random_blocks(rng, format, (2, 48, 256))
    blocks.reshape(2, 48, 1 if format == "q4_k" else 8, -1)[1, 35, :, at] = scale
    q, values = ao.from_bytes(array(gpu.xp, blocks), format, (2, 48, 256)), gguf_values(blocks, format)[1]
    x = array(gpu.xp, size * rng.uniform(-1, 1, (3 if route == "few" else 70, 1, 256)), "float16")
    got = ao.matmul(x, q.mT, index=array(gpu.xp, [1] * 70, "int32") if route == "routed" else 1)
    assert_close(got[..., 35], (host(x) @ values.mT)[..., 35], MATMUL["full"]["float16"], "float16")
    gpu.ran(*{"few": [], "many": ["mend"], "routed": ["route", "mend"], "slabs": ["cublas", "mend"]}[route])


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float16", "full"), ("bfloat16", "full"), ("float32", "float16")]
)
def test_slabs(gpu, rng, eager_blas, dtype, precision):
    (q, values), x = weight(gpu.xp, rng, (600, 72)), normal(gpu.xp, rng, (40, 72), dtype)
    assert_product(
        ao.matmul(x, q.mT, precision=precision), host(x), values.mT, dtype=dtype, precision=precision
    )
    assert_product(
        ao.matmul(q, x.mT, precision=precision), values, host(x).mT, dtype=dtype, precision=precision
    )
    gpu.ran("_decode", "cublas")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("left", "right"),
    [((24, 40), (40, 16)), ((3, 24, 40), (3, 40, 16)), ((40,), (3, 40, 16)), ((24, 40), (40,))],
)
def test_cublas_in_either_order(gpu, rng, eager_blas, left, right, dtype):
    def orders(shape):
        x = normal(gpu.xp, rng, shape, dtype)
        return [x] if x.ndim == 1 else [x, x.mT.copy().mT]

    for a in orders(left):
        for b in orders(right):
            assert_product(ao.matmul(a, b), host(a), host(b), dtype=dtype)
    gpu.ran("cublas")


def test_large_float32_operands_are_rounded_once(gpu, rng, eager_blas, monkeypatch):
    monkeypatch.setattr(matmul, "_ROUNDED_WORK", 0)
    a, b = normal(gpu.xp, rng, (260, 41)), normal(gpu.xp, rng, (264, 41)).mT
    assert_product(ao.matmul(a, b, precision="float16"), host(a), host(b), precision="float16")
    gpu.ran("at_once", "cublas")


def test_chosen_rows(gpu, rng):
    q, values = weight(gpu.xp, rng, (2, 50, 520), "q4_1")
    rows = np.array([[49, -50, 3], [17, 16, 0]])
    got = ao.take(q.mT, array(gpu.xp, rows), axis=2, dtype=dtype_of(gpu.xp, "float16"))
    assert_same(got, np.take(values.mT, rows, 2).astype(np.float16))
    assert gpu.sees or np.isnan(host(ao.take(q, array(gpu.xp, [50, -51]), axis=1))).all()


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
@pytest.mark.parametrize("op", ["sigmoid", "tanh", "erf", "gelu", "silu", "leaky_relu"])
def test_each_map(gpu, rng, op, dtype):
    x = array(gpu.xp, rng.normal(0, 3, 9001), dtype)
    assert_dense(getattr(ao, op)(x), expected(op, host(x)), dtype)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((9, 33), -1, "float16"),
        ((2, 70_001), -1, "bfloat16"),
        ((1500, 2, 40), 0, "float32"),
        ((30, 3, 700), (0, 2), "float64"),
    ],
)
@pytest.mark.parametrize("op", ["sum", "mean", "max", "min", "logsumexp", "softmax", "log_softmax"])
def test_each_reduction(gpu, rng, op, shape, axis, dtype):
    values = rng.normal(1, 3, shape)
    values[(1,) * len(shape)] = np.nan
    for x in (
        array(gpu.xp, values, dtype),
        array(gpu.xp, np.where(np.isnan(values), -np.inf, values), dtype),
    ):
        assert_dense(getattr(ao, op)(x, axis=axis), expected(op, host(x), axis=axis), dtype)
    gpu.ran("at_once" if shape == (9, 33) else "one_pass")


@pytest.mark.parametrize("length", [100, 50_000])
def test_rows_with_other_operands(gpu, rng, length):
    x, w, shift = (normal(gpu.xp, rng, shape) for shape in ((3, length), length, (3, 1)))
    keep = rng.random((3, length)) < [[0], [0.5], [1]]
    for op in ("rms_norm", "layer_norm"):
        assert_dense(getattr(ao, op)(x, w), expected(op, host(x)) * host(w))
    want = np.where(keep, np.exp(host(x)), 0)
    assert_dense(
        ao.softmax(x, where=array(gpu.xp, keep)), want / np.maximum(want.sum(1, keepdims=True), 1e-300)
    )
    terms, total = ao.exp_sum(x, shift)
    assert_dense(terms, np.exp(host(x) - host(shift)))
    assert_dense(total, np.exp(host(x) - host(shift)).sum(1))


@pytest.mark.parametrize("kind", ["transposed", "strided", "reversed", "offset"])
def test_unusual_memory(gpu, rng, kind):
    values, (q, decoded) = rng.standard_normal((40, 96)).astype(np.float16), weight(gpu.xp, rng, (17, 96))
    move = partial(in_unusual_memory, gpu.xp, kind=kind)
    x, codes = move(values), rng.integers(0, 256, (40, 96), np.uint8)
    for rows in (3, 40):
        assert_product(x[:rows] @ q.mT, host(values[:rows]), decoded.mT, dtype="float16")
    assert_same(ao.multiply(x, array(gpu.xp, values)), values * values)
    assert_same(ao.lookup(move(values.ravel()[:256]), move(codes)), values.ravel()[codes])
    gpu.ran("look_up")
