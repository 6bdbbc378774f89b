"""A plugin, because pytest reads the command line before it finds a package's `conftest.py`."""


def pytest_addoption(parser):
    parser.addoption(
        "--xp",
        action="append",
        metavar="MODULE",
        help="a namespace for the conformance tests; may be repeated (default: all that we know)",
    )
