import pytest
from tokenizers.pre_tokenizers import ByteLevel

import tokenizer


def gguf_tokenizer(tokens, **keys):
    keys = {"tokens": ["<unk>", "<s>", "</s>", *tokens], "token_type": [2, 3, 3] + [1] * len(tokens), **keys}
    template = {"tokenizer.chat_template": keys.pop("template", None)}
    return tokenizer.from_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template)


def byte_level(**keys):
    keys = {"model": "gpt2", "merges": ["h i"], "bos_token_id": 1, "eos_token_id": 2, **keys}
    return gguf_tokenizer([*sorted(ByteLevel.alphabet()), "hi", "<|eot_id|>"], **keys)


def sentencepiece(**keys):
    pieces = {f"<0x{byte:02X}>": 0 for byte in range(256)} | {"ab": -2, "bc": -1, "▁a": -3}
    pieces |= dict.fromkeys("▁abc", -9)
    return gguf_tokenizer(list(pieces), model="llama", scores=[0, 0, 0, *pieces.values()], **keys)


def spell(text, prompt, chat=False):
    return [text.codec.id_to_token(id) for id in text.encode(prompt, chat=chat)]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", "I|'|M|Ġ12345|Ġ(|x"),
        ("default", "I|'|M|Ġ|123|45|Ġ|(|x"),
        ("smollm", "I|'|M|Ġ|1|2|3|4|5|Ġ(|x"),
        ("llama-bpe", "I|'M|Ġ|123|45|Ġ(|x"),
        ("qwen2", "I|'M|Ġ|1|2|3|4|5|Ġ(|x"),
    ],
)
def test_rules_cut_words(rule, words):
    cuts = byte_level(pre=rule).codec.pre_tokenizer.pre_tokenize_str("I'M 12345 (x")
    assert "|".join(word for word, _ in cuts) == words


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    assert spell(sentencepiece(), "abcé</s>a") == ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>", "</s>", "▁a"]
    assert spell(sentencepiece(add_space_prefix=False, add_bos_token=False), "ab") == ["ab"]


@pytest.mark.parametrize(
    "template", [None, "{{ messages[0].content }}", "{{ bos_token + messages[0].content }}"]
)
def test_bos_comes_once(template):
    assert spell(byte_level(pre="llama-bpe", template=template), "hi", chat=True) == ["<s>", "hi"]


def test_stops():
    text = byte_level()
    assert {text.codec.id_to_token(id) for id in text.stops} == {"</s>", "<|eot_id|>"}


@pytest.mark.parametrize("text", [byte_level(), sentencepiece(add_space_prefix=False)])
def test_streaming_keeps_characters_whole(text):
    ids = text.encode(" é🦙\n", chat=False)
    assert [piece for piece in text.stream(ids) if piece] == [" ", "é", "🦙", "\n"]
    assert "".join(text.stream(ids[:-2])).rstrip("\ufffd") == " é"
    assert "".join(text.stream(ids[:-2])).endswith("\ufffd")


@pytest.mark.parametrize(("keys", "name"), [({"model": "bert"}, "'bert'"), ({"pre": "tekken"}, "'tekken'")])
def test_other_tokenizers_are_refused(keys, name):
    with pytest.raises(ValueError, match=name):
        byte_level(**keys)


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ messages.__class__.__name__ }}", "unsafe"), ("{{ raise_exception('no') }}", "no"), ("{% if", "")],
)
def test_a_template_that_fails(template, message):
    with pytest.raises(ValueError, match=rf"chat template failed \(.*{message}"):
        byte_level(template=template).encode("hi", chat=True)


def test_a_template_file_wins(tiny):
    tiny.write_folder()
    assert spell(tokenizer.from_folder(tiny.folder), "hi", chat=True) == ["<start>", "hi", ":"]
    (tiny.folder / "chat_template.jinja").write_text("{{ messages[0].content + eos_token }}")
    assert spell(tokenizer.from_folder(tiny.folder), "hi", chat=True) == ["hi", "<stop>"]
