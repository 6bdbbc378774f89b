import re

import array_api_strict
import numpy as np
import pytest

import arrayops as ao
import search


@pytest.mark.parametrize("k", [1, 5, 40, 200])
@pytest.mark.parametrize("xp", [np, array_api_strict])
def test_blocks_find_what_one_sort_finds(monkeypatch, rng, xp, k):
    monkeypatch.setattr(search, "_BLOCK", 32)
    queries, q = rng.standard_normal((3, 64), np.float32), ao.quantize(rng.standard_normal((100, 64)), "q8_0")
    want = np.argsort(-(queries @ np.asarray(q).T))[:, :k]
    got = search.top_k(xp.asarray(queries), ao.to_device(q, xp=xp), k)
    np.testing.assert_array_equal(np.from_dlpack(got), want)


def test_recall_counts_rows_in_any_order():
    assert search.recall(np.array([[1, 2], [3, 4]]), np.array([[2, 1], [4, 9]])) == 0.75


@pytest.mark.parametrize("source", ["made up", "file"])
def test_more_bits_recall_more(tmp_path, capsys, rng, source):
    ao.save(path := tmp_path / "table.safetensors", {"rows": rng.standard_normal((550, 64), np.float32)})
    options = ["--embeddings", str(path)] if source == "file" else ["--rows", "500", "--width", "64"]
    search.main([*options, "--queries", "50", "--formats", "q8_0", "q4_0"])
    printed = capsys.readouterr().out
    fine, coarse = map(float, re.findall(r"recall@10 (\S+)", printed))
    assert "500 embeddings of 64" in printed
    assert 1 >= fine > 0.97 > coarse > 0.7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--embeddings none.gguf", "No such file"),
        ("--embeddings a.gguf", "a.gguf holds no matrix"),
        ("--embeddings a.gguf --tensor w", "a.gguf holds no matrix named 'w'"),
        ("--formats iq2_s --rows 2 --width 2 --queries 1", "iq2_s can be read but not encoded"),
        ("--xp abacus", "No module named 'abacus'"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    ao.save("a.gguf", {"vector": np.ones(3)})
    with pytest.raises(SystemExit, match="2"):
        search.main(arguments.split())
    assert message in capsys.readouterr().err
