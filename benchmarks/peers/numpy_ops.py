"""The dense ops in NumPy, with SciPy for the error function."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.operations import Case, numpy_formulas
from benchmarks.timing import Contestant

# Other ops are faster and more exact if float16 is widened once, as NumPy widens it at every step.
_ONE_STEP = ("tanh", "relu", "multiply", "lookup", "mean", "max", "min")


def contestant(case: Case, *, scipy: bool) -> Contestant | None:
    special = case.op in ("erf", "gelu")
    if special and not scipy:
        return None
    erf: Any = import_module("scipy.special").erf if special else None
    formula = numpy_formulas(case.axis, erf)[case.op]

    def widened(*operands: np.ndarray) -> Any:
        result = formula(*[operand.astype(np.float32) for operand in operands])
        if case.op == "exp_sum":
            return result[0].astype(np.float16), result[1]
        return result.astype(np.float16)

    chosen = widened if case.expected.dtype == "float16" and case.op not in _ONE_STEP else formula
    return Contestant("SciPy" if special else "NumPy", partial(chosen, *case.operands), case.expected)
