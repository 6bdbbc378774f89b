"""Every Python sample in the manual runs, given the arrays and files that it speaks of."""

import doctest
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import arrayops as ao

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
K = 4096


def samples():
    """The page on adapters shows the example that `test_conformance_command.py` runs."""
    for page in (page for page in PAGES if page.name != "adapters.md"):
        blocks = re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        for number, (language, code) in enumerate(blocks, 1):
            yield pytest.param(language, code, id=f"{page.stem} {number}")


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder, w = (
        tmp_path_factory.mktemp("manual"),
        np.random.default_rng(0).standard_normal((32, K), np.float32),
    )
    q, names = ao.quantize(w, "q4_0"), ("blk.0.ffn_up.weight", "blk.0.attn_q.weight", "output.weight")
    metadata = {"tokenizer.ggml.tokens": ["a", "b"], "llama.attention.head_count": 2}
    ao.save(folder / "model.gguf", dict.fromkeys(names, q), metadata=metadata)
    (gptq := folder / "Llama-3.1-8B-GPTQ").mkdir()
    (gptq / "quantize_config.json").write_text('{"bits": 4, "group_size": -1, "quant_method": "gptq"}')
    parts = {
        "qweight": np.ones((K // 8, 8), "i4"),
        "qzeros": np.ones((1, 1), "i4"),
        "scales": np.ones((1, 8), "f2"),
    }
    parts = {f"model.layers.0.mlp.down_proj.{name}": part for name, part in parts.items()}
    safetensors.numpy.save_file(parts, gptq / "model.safetensors")
    square, x = ao.tile(q, (K // 32, 1)), w[:2]
    arrays = {
        "w": w,
        "x": x,
        "b": w.mT,
        "chunks": [x, w],
        "routes": np.eye(2, dtype=int),
        "blocks": bytes(square.nbytes),
    }
    arrays |= dict.fromkeys(("q", "wq", "wk", "wv", "tuned"), q) | dict.fromkeys(("up", "down"), square)
    arrays |= dict.fromkeys(("layers", "experts"), ao.stack([q] * 8)) | {"stack": square[None]}
    return folder, arrays | {"fused": ao.concat([square] * 2), "model": ao.load(folder / "model.gguf")}


@pytest.mark.parametrize(("language", "code"), list(samples()))
def test_a_sample_runs(request, monkeypatch, given, language, code):
    folder, names = given[0], {"np": np, "numpy": np, "ao": ao, **given[1]}
    monkeypatch.chdir(folder)
    if "cupy" in code:
        request.getfixturevalue("cupy")
    if "dask" in code:
        pytest.importorskip("dask.array", reason="Dask is not installed")
    if "jax" in code:
        jax = pytest.importorskip("jax", reason="JAX is not installed")
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("data", "model"))
        names |= {name: ao.to_device(names[name], xp=jax.numpy) for name in ("x", "stack")}
        names |= {"jax": jax, "mesh": mesh, "NamedSharding": jax.NamedSharding, "P": jax.P}
    if language == "python":
        exec(code, names)
        return
    for example in doctest.DocTestParser().get_examples(code):
        if example.want:
            assert repr(eval(example.source, names)) == example.want.strip()
        else:
            exec(example.source, names)


def test_the_api_reference_is_that_of_the_docstrings():
    tool = runpy.run_path(str(ROOT / "tools" / "api_reference.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run tools/api_reference.py"
    assert all(getattr(ao, name).__doc__ for name in ao.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
