import numpy as np
import pytest

import checkpoint
import generate


def test_unquantized_logits_match_transformers():
    torch = pytest.importorskip("torch", reason="the comparison needs PyTorch")
    transformers = pytest.importorskip("transformers", reason="the comparison needs transformers")
    try:
        folder = str(checkpoint.locate(generate.DEFAULT_MODEL))
    except OSError as error:
        pytest.skip(f"the default model is not available: {error}")

    model, tokenizer = checkpoint.load(folder, np, None, "full")
    question = "Is 12345 × 2 naïve? 🦙"
    tokens = tokenizer.encode(question, chat=True)
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=True
    )
    assert tokens == theirs["input_ids"]

    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    cache = model.empty_cache(len(tokens))
    for stop in range(len(tokens) - 3, len(tokens) + 1):
        logits, cache = model(tokens[cache.length : stop], cache)
        np.testing.assert_allclose(logits, expected[stop - 1], rtol=0, atol=1e-3)
