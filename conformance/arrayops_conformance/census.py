"""A plugin that repeats each test on every kernel that could have served it, and reports what ran.

What a test saw travels in its report, so that it also arrives from pytest-xdist's workers.
"""

import copy
import inspect
from collections import Counter, defaultdict
from contextlib import ExitStack
from importlib import import_module
from itertools import zip_longest

import pytest

import arrayops as ao
from arrayops_conformance.arrays import FLOATS
from arrayops_conformance.modes import MODES
from arrayops_conformance.watching import OPS, PORTABLE, Watcher

_OTHER = "other"


def pytest_configure(config):
    for name in config.getoption("xp") or [""]:
        module, *modes = name.split(":")
        if not module:
            raise pytest.UsageError("name a library to test, as in `--xp numpy`")
        if unknown := set(modes) - set(MODES):
            raise pytest.UsageError(f"--xp {name}: the modes are {', '.join(MODES)}, not {unknown.pop()}")
        try:
            import_module(module).asarray  # noqa: B018
        except (ImportError, AttributeError) as error:
            raise pytest.UsageError(f"--xp {module} is not an array namespace here: {error}") from None
    config.pluginmanager.register(Census())


class Tally:
    """For one `--xp`: its kernels, how many tests passed and failed on each, and the table's cells."""

    def __init__(self):
        self.kernels, self.passed, self.failed, self.cells = [], Counter(), Counter(), defaultdict(set)

    @property
    def idle(self):
        return [name for name in self.kernels if not self.passed[name] and not self.failed[name]]

    def table(self):
        ops = sorted({op for op, _ in self.cells}, key=lambda op: (OPS.index(op.partition(",")[0]), op))
        rows = [("op", *FLOATS, _OTHER)]
        for op in ops:
            cells = [sorted(self.cells.get((op, dtype), "-")) for dtype in rows[0][1:]]
            rows += zip_longest([op], *cells, fillvalue="")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    def verdict(self, name):
        if name in self.idle:
            return "FAILED, since no test ran it"
        counts = f"{self.passed[name]} tests passed"
        return f"FAILED in {self.failed[name]} tests, {counts}" if self.failed[name] else counts


class Census:
    def __init__(self):
        self._watcher, self._tallies = Watcher(), defaultdict(Tally)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session):
        """Before any test's module holds on to an op."""
        stack = ExitStack()
        stack.enter_context(self._watcher.noting_calls())
        session.config.add_cleanup(stack.close)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        if "xp" not in pyfuncitem.funcargs:
            return None
        errors = [self._run(pyfuncitem, None)]
        errors += [self._run(pyfuncitem, name) for name in sorted(self._watcher.passed_over)]
        if error := next(filter(None, errors), None):
            raise error
        return True

    def _run(self, item, forced):
        """The test's error, if it fails. A forced run counts only for the forced kernel."""
        xp, watcher, failure = item.funcargs["xp"], self._watcher, None
        arguments = {name: item.funcargs[name] for name in inspect.signature(item.obj).parameters}
        arguments |= {"rng": copy.deepcopy(arguments["rng"])} if "rng" in arguments else {}
        with watcher.watching(xp, forced):
            try:
                item.obj(**arguments)
                assert not forced or forced in watcher.launched, "the kernel accepted a problem and never ran"
            except (Exception, pytest.fail.Exception) as error:
                ran = ", ".join(dict.fromkeys(watcher.launched)) or "none"
                error.add_note(f"Forced kernel: {forced}" if forced else f"Kernels that ran: {ran}")
                failure = error
        seen = {
            "xp": item.callspec.params["xp"],
            "kernels": [name for name in ao.kernels(xp=xp) if name != PORTABLE],
            "ran": [forced] if forced else sorted(set(watcher.launched)),
            "calls": sorted(map(list, watcher.calls)),
            "failed": failure is not None,
        }
        item.user_properties.append(("arrayops", seen))
        return failure

    def pytest_runtest_logreport(self, report):
        for key, seen in report.user_properties if report.when == "call" else ():
            if key == "arrayops":
                tally = self._tallies[seen["xp"]]
                tally.kernels = seen["kernels"]
                (tally.failed if seen["failed"] else tally.passed).update(seen["ran"])
                for op, dtype, kernel in seen["calls"]:
                    tally.cells[op, dtype if dtype in FLOATS else _OTHER].add(kernel)

    def pytest_sessionfinish(self, session):
        worker = hasattr(session.config, "workerinput")  # It has seen only some of the tests.
        if session.exitstatus == 0 and not worker and any(tally.idle for tally in self._tallies.values()):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for xp, tally in self._tallies.items():
            terminalreporter.section(f"kernels on {xp}")
            verdicts = [f"{name}: {tally.verdict(name)}" for name in tally.kernels]
            for line in [*tally.table(), "", *(verdicts or ["No adapter has kernels for this library."])]:
                terminalreporter.line(line, red="FAILED" in line)
