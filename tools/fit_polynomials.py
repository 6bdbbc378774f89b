"""Writes `arrayops/_polynomials.py`. Needs mpmath: `python tools/fit_polynomials.py`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

mp.mp.dps = 80

HEADER = '''"""Coefficients, lowest first, by result width. Written by `tools/fit_polynomials.py`."""

TAIL_CENTRE = {centre}
'''
CENTRE = 4.0
Function = Callable[[Any], Any]


def fit(f: Function, weight: Function, low: float, high: float, degree: int, bits: int) -> list[float]:
    """Near-minimax, by reweighted least squares. Each coefficient is rounded before the next is found."""
    count = 6 * degree + 20
    xs = [(high + low) / 2 + (high - low) / 2 * mp.cos(mp.pi * (i + 0.5) / count) for i in range(count)]
    rows = [[weight(x) * x**j for j in range(degree + 1)] for x in xs]
    wanted, emphasis = [weight(x) * f(x) for x in xs], [mp.mpf(1)] * count
    found: list[float] = []
    while len(found) <= degree:
        for _ in range(1 if bits == 64 else 12):
            matrix = mp.matrix(
                [[e * term for term in row[len(found) :]] for e, row in zip(emphasis, rows, strict=True)]
            )
            target = mp.matrix([e * y for e, y in zip(emphasis, wanted, strict=True)])
            solution = mp.lu_solve(matrix.T * matrix, matrix.T * target)
            errors = [abs(r) / e for r, e in zip(matrix * solution - target, emphasis, strict=True)]
            emphasis = [
                e * mp.sqrt(error / max(errors) + 0.01) for e, error in zip(emphasis, errors, strict=True)
            ]
        rounded = float(solution[0]) if bits == 64 else float(str(np.float32(solution[0])))
        exact = rounded if bits == 64 else float(np.float32(rounded))
        wanted = [y - exact * row[len(found)] for y, row in zip(wanted, rows, strict=True)]
        found.append(rounded)
    print(f"degree {degree} for {bits} bits: {float(max(errors)):.1e}")
    return found


def tail(u: Any) -> Any:
    a = CENTRE * (1 + u) / (1 - u)
    return mp.ncdf(-a) * mp.exp(a * a / 2) * (a + CENTRE)


def main() -> None:
    half = float(mp.log(2)) / 2
    tables: dict[str, tuple[str, Function, Function, dict[int, tuple[float, float, int]]]] = {
        "EXPM1": (
            "expm1(r) = r + r * r * P(r), for |r| up to log(2) / 2",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r * r / mp.expm1(r),
            {16: (-half, half, 2), 32: (-half, half, 4), 64: (-half, half, 10)},
        ),
        "LOG_ERFC": (
            "log(erfc(a)) = a * P(a), weighted for the relative error of erf, up to where erf rounds to 1",
            lambda a: mp.log(mp.erfc(a)) / a,
            lambda a: a * mp.erfc(a) / mp.erf(a),
            {16: (0, 4, 3), 32: (0, 4, 8), 64: (0, 6, 22)},
        ),
        "NORMAL_TAIL": (
            "Phi(-a) = exp(-a * a / 2) * P((a - c) / (a + c)) / (a + c), where c is TAIL_CENTRE",
            tail,
            lambda u: 1 / tail(u),
            {16: (-1, 0.56, 4), 32: (-1, 0.56, 8), 64: (-1, 0.82, 21)},
        ),
    }
    text = HEADER.format(centre=CENTRE)
    for name, (meaning, f, weight, cases) in tables.items():
        fitted = {bits: tuple(fit(f, weight, *case, bits)) for bits, case in cases.items()}
        text += f"\n# {meaning}.\n{name}: dict[int, tuple[float, ...]] = {fitted}\n"
    (Path(__file__).parent.parent / "arrayops" / "_polynomials.py").write_text(text)


if __name__ == "__main__":
    main()
