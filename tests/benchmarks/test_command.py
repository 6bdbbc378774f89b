"""The benchmark runs without peers and refuses wrong outputs. Nothing here depends on a time."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import arrayops as ao
from benchmarks import checks, draws, weights
from benchmarks.command import main
from benchmarks.formats import NAMES
from benchmarks.options import parse
from benchmarks.report import Report, Table
from benchmarks.timing import Contestant, Result, fastest, race

# With this many rows there is no bandwidth to measure.
PRODUCT = ["quantized", "--formats", "q4_0", "--shapes", "32x64", "--rows", "33", "--precisions", "full"]
SOFTMAX = ["dense", "--ops", "softmax", "--shapes", "100", "--dtypes", "float32"]
QUICK = ["--passes", "1", "--peers"]


def test_command_runs_without_peers():
    command = [sys.executable, "-m", "benchmarks", *PRODUCT, *QUICK, "--threads", "1"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], encoding="utf-8")
    assert "Threads: 1" in output
    assert "Skipped llama_cpp" in output
    assert "| q4_0 | 32×64 | 33 | full |" in output
    assert "0 wrong outputs" in output


@pytest.mark.parametrize(("op", "arguments"), [("matmul", PRODUCT), ("softmax", SOFTMAX)])
@pytest.mark.parametrize("factor", [1.0, 1.0001, np.nan])
def test_wrong_output_fails_the_command(op, arguments, factor, monkeypatch, capsys):
    right = getattr(ao, op)
    monkeypatch.setattr(ao, op, lambda *args, **options: right(*args, **options) * factor)
    assert main(parse([*arguments, *QUICK])) == (factor != 1)
    assert ("**WRONG**" in capsys.readouterr().out) == (factor != 1)


def test_random_cases_repeat_with_their_seed(monkeypatch, capsys):
    monkeypatch.setattr(draws, "_MOST_ELEMENTS", 1000)
    monkeypatch.setattr(draws, "_LONGEST", 100)

    def cases(*arguments):
        assert main(parse(["corners", "--seed", "1", *arguments, *QUICK])) == 0
        return [line.split("|")[1:8] for line in capsys.readouterr().out.splitlines() if "NumPy |" in line]

    drawn = cases("--cases", "4")
    assert len({tuple(case[1:]) for case in drawn}) == 4
    assert cases("--only", "2") == drawn[2:3]


def test_wrong_peer_does_not_count():
    x = weights.normal((4, 4))
    expected = checks.product(x, x, "float32")
    peers = [Contestant("wrong", lambda: x, expected), Contestant("right", lambda: x @ x, expected)]
    assert fastest(race(peers, 1)).name == "right"


@pytest.mark.parametrize(("floor", "verdict"), [(0.0, "**MISS**"), (0.7, "ok")])
def test_bandwidth_limits_a_target(floor, verdict, capsys):
    Table(Report(), []).add([], Result("ours", 0.6), Result("peer", 1.0), 2, floor=floor)
    assert f"| {verdict} |" in capsys.readouterr().out


@pytest.mark.parametrize("format", NAMES)
def test_random_weights_are_ordinary(format):
    dense = ao.dequantize(weights.random_weight(format, (8, 256)))
    assert 1e-3 < np.abs(dense).max() < 100
