"""Races arrayops against its peers. `python -m benchmarks --help` lists the suites and filters."""
