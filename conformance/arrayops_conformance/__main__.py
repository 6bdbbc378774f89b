"""`python -m arrayops_conformance --xp MODULE`, followed by any of pytest's options."""

import os
import sys
from pathlib import Path

import pytest


def main(arguments):
    """No configuration file or `conftest.py` of the caller's project has a say."""
    here = Path(__file__).parent
    alone = ["-c", os.devnull, f"--rootdir={here}", f"--confcutdir={here}", "-p", "no:cacheprovider"]
    plugins = ["-p", "arrayops_conformance.options", "-p", "arrayops_conformance.census"]
    style = ["--import-mode=importlib", "-W", "error", "-q", "--tb=short"]
    return pytest.main([str(here), *alone, *plugins, *style, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
