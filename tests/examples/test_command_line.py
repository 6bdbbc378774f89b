import json
import subprocess
import sys

import pytest

import generate


@pytest.fixture
def output(capsys):
    def run(*arguments):
        generate.main(["--prompt", "hi hi", "--tokens", "6", *arguments])
        return capsys.readouterr().out

    return run


def test_the_script_prints_only_json(tiny):
    command = [sys.executable, generate.__file__, "--model", tiny.write_gguf(), "--tokens", "4", "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert list(result) == ["text", "prompt_tokens_per_s", "decode_tokens_per_s"]
    assert [type(value) for value in result.values()] == [str, float, float]


@pytest.mark.parametrize("flags", [[], ["--raw"], ["--format", "none"]])
def test_containers_and_backends_give_one_text(tiny, output, flags):
    text = json.loads(output("--model", tiny.write_folder(), "--json", *flags))["text"]
    streamed = output("--model", tiny.write_gguf(), "--backend", "array_api_strict", *flags)
    assert text
    assert streamed == generate.printable(text) + "\n"


def test_one_token_has_no_decode_rate(tiny, output):
    result = json.loads(output("--model", tiny.write_folder(), "--json", "--tokens", "1"))
    assert result["decode_tokens_per_s"] is None


def test_control_characters_are_escaped():
    assert generate.printable("\x1b[2J\r\x9b\ta\n") == "\\x1b[2J\\x0d\\x9b\ta\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "models/absent.gguf"], "models/absent.gguf is not a file"),
        (["--model", "./absent"], "./absent is not a file"),
        (["--model", __file__], "test_command_line.py"),
        (["--format", "q9"], "unknown format 'q9'"),
        (["--format", "iq2_s"], "iq2_s can be read but not encoded"),
        (["--precision", "low"], "--precision"),
        (["--backend", "abacus"], "--backend"),
        (["--prompt", ""], "--prompt is empty"),
        (["--prompt", "\udcff"], "not valid Unicode"),
        (["--tokens", "0"], "--tokens must be at least 1"),
        (["--tokens", "many"], "--tokens"),
        (["--tokens", "1000"], "context of 64"),
    ],
)
def test_a_mistake_is_one_line(tiny, output, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        output("--model", tiny.write_folder(), *arguments)
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_file_is_one_line(tiny, output, capsys, name):
    folder = tiny.write_folder()
    (tiny.folder / name).write_text("{")
    with pytest.raises(SystemExit, match="2"):
        output("--model", folder)
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("backend", ["cupy", "jax"])
def test_a_gpu_gives_the_same_text(cupy, tiny, output, backend):
    flags = "--model", tiny.write_gguf(), "--tokens", "20", "--raw", "--prompt", "abc"
    assert output(*flags, "--backend", backend) == output(*flags)
