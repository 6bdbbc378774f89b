"""Runs the chosen suites under one heading."""

from importlib import import_module

import arrayops as ao
from benchmarks import machine
from benchmarks.options import Options
from benchmarks.report import CROWDED, Report, say


def main(options: Options) -> int:
    ao.set_num_threads(options.threads)
    say("# arrayops benchmark")
    say(machine.describe(options.threads))
    say(
        "Times are medians of one call. A ratio above 1 means that arrayops is the faster. "
        f"{CROWDED} marks a time that is not to be trusted, because its threads had to wait for a CPU."
    )
    report = Report()
    for suite in options.suites:
        import_module(f"benchmarks.suites.{suite}").run(options, report)
    return report.tally()
