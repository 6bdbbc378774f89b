"""The `arrayops` command. Each subcommand's module has `arguments(parser)` and `run(options)`."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import NoReturn

from arrayops._cli import info, inspect, quantize
from arrayops._cli.text import printable

_COMMANDS = {"info": info, "inspect": inspect, "quantize": quantize}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="arrayops", description="Look at and quantize GGUF and safetensors models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(argv)
    try:
        _COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As under `head`. Python flushes again at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (OSError, ValueError, MemoryError) as error:
        print(f"arrayops: error: {printable(str(error) or 'out of memory')}", file=sys.stderr)
        return 1
    return 0
