"""The searching encoder, against an exhaustive search in float64 and against llama.cpp."""

import platform

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import binding

import arrayops as ao
from arrayops_conformance.weights import gguf_values

# llama.cpp's mean squared error on standard normal values, when it is told that all columns matter alike.
THEIR_ERRORS = {
    "q2_k": 7.14e-2,
    "q3_k": 2.07e-2,
    "q4_k": 4.97e-3,
    "q5_k": 1.24e-3,
    "q6_k": 2.98e-4,
    "iq4_nl": 5.57e-3,
    "iq4_xs": 5.68e-3,
}
SEARCHED = tuple(THEIR_ERRORS)
SCHEMES = [
    "q4_0",
    "q5_1",
    "nf4",
    ao.Scheme(1, 32),
    ao.Scheme(3, 128, symmetric=False, scale_dtype="bfloat16"),
    ao.Scheme(2, 16, [0.03, -0.001, 0.002], scale_dtype="float32"),
    ao.Scheme(3, 50, [0, 40, 90, 200, 500], symmetric=False),
]
SHAPE = 48, 1024
DISTRIBUTIONS = {
    "normal": lambda rng: rng.standard_normal(SHAPE),
    "heavy tails": lambda rng: rng.standard_t(3, SHAPE),
    "positive": lambda rng: np.abs(rng.standard_normal(SHAPE)),
    "constant rows": lambda rng: rng.standard_normal((SHAPE[0], 1)) + np.zeros(SHAPE),
    "constant groups": lambda rng: rng.standard_normal((SHAPE[0], SHAPE[1] // 32)).repeat(32, axis=1),
    "sparse": lambda rng: rng.standard_normal(SHAPE) * (rng.random(SHAPE) < 0.05),
    "tiny": lambda rng: rng.standard_normal(SHAPE) * 1e-5,
}


def values(q):
    return ao.dequantize(q, dtype=np.float32).astype(np.float64)


def error(got, x, importance=None):
    return np.mean((got - x) ** 2 * (1 if importance is None else importance))


def uneven(rng, k):
    return np.exp(1.5 * rng.standard_normal(k)).astype(np.float32)


@pytest.mark.parametrize("format", SEARCHED)
def test_the_error_of_the_bytes_is_below_llama_cpps_figure(rng, launched, format):
    x = rng.standard_normal((67, 1024), np.float32)
    q = ao.quantize(x, format, importance=np.ones(1024))
    assert "Encode" in launched
    decoded = gguf_values(np.frombuffer(q.to_bytes(), np.uint8).reshape(67, -1), format)
    np.testing.assert_allclose(values(q), decoded, rtol=0, atol=1e-6)
    assert error(decoded, x) < THEIR_ERRORS[format]


@pytest.mark.parametrize("format", [*SEARCHED, "q4_0", "q5_1"])
def test_the_error_is_below_llama_cpps(rng, format):
    pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    from benchmarks.peers.ggml_encoders import encode

    massive = np.where(np.arange(SHAPE[1]) == 77, 1e6, uneven(rng, SHAPE[1]))
    for name, draw in DISTRIBUTIONS.items():
        x = draw(rng).astype(np.float32)
        importances = [uneven(rng, SHAPE[1])] + [None] * (format in SEARCHED) + [massive] * (name == "normal")
        for importance in importances:
            ours = error(values(ao.quantize(x, format, importance=importance)), x, importance)
            theirs = error(gguf_values(encode(x, format, importance), format), x, importance)
            assert ours <= theirs, name


def exhaustive(x, importance, scheme):
    """The least error of each group of one row after another, on a fine grid of scales and offsets."""
    table, least = np.array(scheme.table or scheme.levels, np.float64), np.inf
    x = x.reshape(len(x), -1, 1, scheme.group)
    low, high = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
    if scheme.symmetric:
        lines = [(sign * abs(x).max(axis=-1, keepdims=True) / abs(table).max(), 0) for sign in (1, -1)]
    else:
        scale = (high - low) / np.ptp(table)
        shifts = np.linspace(-1, 1, 11) * np.ptp(table) / len(table)
        lines = [(scale, (high + low) / 2 + scale * shift) for shift in shifts]
        table -= (table.max() + table.min()) / 2
    for scale, middle in lines:
        levels = middle + scale * np.linspace(0.3, 1.4, 60)[:, None] * table
        squares = np.min((x[..., None] - levels[..., None, :]) ** 2, axis=-1)
        least = np.minimum(least, np.mean(squares * importance.reshape(-1, 1, scheme.group), -1).min(axis=-1))
    return least.mean()


@pytest.mark.parametrize("format", SCHEMES, ids=str)
def test_any_scheme_comes_near_an_exhaustive_search(rng, format):
    scheme = ao.quantize(np.ones((1, 32)), format).scheme
    x = rng.standard_normal((1000 // scheme.group, 2 * scheme.group), np.float32)
    importance = uneven(rng, x.shape[1])
    q, rounded = ao.quantize(x, format, importance=importance), ao.quantize(x, format)
    assert (q.format, q.scheme) == (rounded.format, rounded.scheme)
    assert error(values(q), x, importance) < 1.06 * exhaustive(x, importance, scheme)
    assert error(values(q), x, importance) < 0.9 * error(values(rounded), x, importance)


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "iq4_nl"])
def test_padding_does_not_count(rng, format):
    x = rng.uniform(3, 4, (19, 512)).astype(np.float32)
    x[:, 300:] = x[:, 299:300]
    importance = np.ones(512) * (np.arange(512) < 300)
    short = values(ao.quantize(x[:, :300], format, importance=importance[:300]))
    whole = values(ao.quantize(x, format, importance=importance))[:, :300]
    assert np.array_equal(short[:, :256], whole[:, :256])
    assert error(short[:, 256:], x[:, 256:300]) < 1.1 * error(whole[:, 256:], x[:, 256:300])


def test_each_row_is_encoded_alone_whatever_the_threads_dtype_and_strides(rng, threads):
    x = rng.standard_normal((2, 37, 512)).astype(ml_dtypes.bfloat16).astype(np.float16).astype(np.float32)
    importance = uneven(rng, (2, 512))
    threads(1)
    want = b"".join(
        ao.quantize(row[None], "q4_k", importance=importance[i]).to_bytes() for i in (0, 1) for row in x[i]
    )
    threads(3)
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64):
        assert ao.quantize(x.astype(dtype), "q4_k", importance=importance).to_bytes() == want
    assert ao.quantize(x.mT.copy(), "q4_k", axis=-2, importance=importance * 2.0**40).mT.to_bytes() == want


@pytest.mark.parametrize("format", ["q2_k", "q4_k", "q6_k", "iq4_xs", "q4_0", "q5_1"])
@pytest.mark.parametrize("share", [0, 0.03, 0.1, 0.5])
def test_columns_of_no_importance_stay_close(rng, format, share):
    x = rng.standard_normal(SHAPE, np.float32)
    got = values(ao.quantize(x, format, importance=(rng.random(SHAPE[1]) < share).astype(np.float32)))
    usual = error(values(ao.quantize(x, format)), x)
    assert error(got, x) < (5 * usual + 0.01 if share else 1.01 * usual)  # Some are clipped.
    assert np.abs(got - x).max() < np.abs(x).max()


@pytest.mark.parametrize("size", [1e-35, 1e37])
def test_float32_scales_serve_any_size(rng, size):
    x, importance = rng.standard_normal((5, 128), np.float32), uneven(rng, 128)
    want = error(values(ao.quantize(x, "nf4", importance=importance)), x, importance)
    got = values(ao.quantize(x * np.float32(size), "nf4", importance=importance)) / size
    assert error(got, x, importance) == pytest.approx(want, rel=0.01)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    format=st.sampled_from([*SEARCHED, *SCHEMES]),
    shape=st.tuples(st.integers(1, 20), st.integers(1, 600)),
    octave=st.integers(-140, 8),
    spread=st.sampled_from([0, 1, 30]),
    centre=st.sampled_from([0, -3, 100]),
    seed=st.integers(0, 1 << 30),
)
def test_nothing_is_worse_than_zeros(format, shape, octave, spread, centre, seed):
    rng = np.random.default_rng(seed)
    x = ((centre + rng.standard_normal(shape) * 2 ** -rng.uniform(0, spread, shape)) * 2.0**octave).astype(
        "f"
    )
    importance = 2 ** rng.uniform(-spread, spread, shape[1])
    got = values(ao.quantize(x, format, importance=importance))
    assert np.abs(got).max() <= 8 * np.abs(x).max()
    assert error(got, x, importance) <= 1.001 * error(0.0, x.astype(np.float64), importance)


ELSEWHERE = """
import numpy as np, arrayops as ao
{setup}
x = np.random.default_rng(0).standard_normal((19, 300)).astype(np.float16)
for format in ("q4_k", "iq4_xs"):
    print(np.mean((ao.dequantize(ao.quantize(x, format), dtype=np.float32) - x) ** 2))
"""
FOR_ARM = """
from tests.kernels import cross_compile
from arrayops._formats import find_format
from arrayops_kernels.cpu.search import search_span
cross_compile.kernels = lambda: [(search_span, (find_format(name).scheme,)) for name in ("q4_k", "iq4_xs")]
cross_compile.main("aarch64-unknown-linux-gnu", "neoverse-n1")
"""


@pytest.mark.parametrize("cpu", ["haswell", "generic", "emulated"])
def test_other_instruction_sets_do_as_well(python, capsys, cpu):
    features = binding.get_host_cpu_features()
    if platform.machine().lower() not in ("x86_64", "amd64") or not features.get("avx2"):
        pytest.skip("only x86-64 with AVX2 runs these")
    if cpu != "emulated":
        got = python("-c", ELSEWHERE.format(setup=""), NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")
    elif features.get("avx512bw"):
        pytest.skip("AVX-512 is this process's own instruction set")
    else:
        setup = "from tests.kernels.emulation import emulate, isa; emulate(isa.Avx512Vnni)"
        got = python("-c", ELSEWHERE.format(setup=setup))
    exec(ELSEWHERE.format(setup=""))
    want = capsys.readouterr().out
    np.testing.assert_allclose(*(np.array(text.split(), float) for text in (got, want)), rtol=0.005)


def test_it_compiles_for_arm(python):
    binding.initialize_all_targets()
    try:
        binding.Target.from_triple("aarch64-unknown-linux-gnu")
    except RuntimeError:
        pytest.skip("this llvmlite has no back end for Arm")
    assembly = python("-c", FOR_ARM)
    assert "fmla" in assembly
    assert "\tbl\t" not in assembly  # No operation became a call to a library.
