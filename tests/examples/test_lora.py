import re

import pytest


def test_the_loss_falls(tiny, capsys):
    pytest.importorskip("jax")
    import lora

    lora.main(
        [
            "--model",
            str(tiny.write_folder()),
            "--prompt",
            "ab",
            "--answer",
            " cd e",
            "--rate",
            "0.05",
            "--steps",
            "40",
        ]
    )
    printed = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 2
