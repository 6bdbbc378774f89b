"""Show the adapters, their devices and the number of threads."""

from argparse import ArgumentParser, Namespace
from importlib.metadata import version
from importlib.util import find_spec

from arrayops._cli.text import printable
from arrayops._libraries import installed_adapters
from arrayops._threads import get_num_threads


def arguments(parser: ArgumentParser) -> None:
    """There are none."""


def run(options: Namespace) -> None:
    print(f"arrayops {version('arrayops-xp')}")
    print(f"threads: {get_num_threads()}")
    for name, point in sorted(installed_adapters().items()):
        try:
            found = ", ".join(point.load().devices()) if find_spec(name) else "not installed"
        except (ImportError, RuntimeError) as error:  # Such as a missing driver.
            found = f"not usable: {error}"
        print(printable(f"{name}: {found}"))
