"""The arithmetic behind the table of size against quality."""

import gguf
import numpy as np
import pytest

import arrayops as ao

pytest.importorskip("tokenizers", reason="the examples' packages are not installed")

from benchmarks.quality import model, sizes


@pytest.mark.parametrize("format", ["q4_k", "iq4_xs", "q5_1", "mxfp4", "nvfp4"])
def test_bits_are_those_of_gguf(format):
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
    assert sizes.bits(ao.quantize(np.ones((64, 256), np.float32), format)) == pytest.approx(
        8 * size / columns, abs=0.01
    )


def test_a_rows_scale_counts_once():
    assert sizes.bits(ao.quantize(np.ones((2, 576), np.float32), "int8")) == 8 + 32 / 576


def test_folding_keeps_each_weight_with_its_importance():
    importance = np.arange(576.0)
    folded = model.Matrix(np.tile(importance, (8, 1)), importance).folded(256)
    assert folded.values.shape == (2, 2304)
    assert (folded.values == folded.importance).all()


def test_divergence_is_from_the_first():
    p, q = np.log([[[0.5, 0.5]]]), np.log([[[0.25, 0.75]]])
    assert model.divergence(p, iter(q)) == pytest.approx(0.5 * np.log(4 / 3))
