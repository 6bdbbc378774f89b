"""Plans: a call that is checked and explained before it runs."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from arrayops import _dispatch
from arrayops._adapters import Call, Namespace
from arrayops._arrays import dtype_named
from arrayops._ops.elementwise import activation_key
from arrayops._plans.choosing import forced_call
from arrayops._plans.forecasts import Forecast, forecast, home, sketch_with
from arrayops._plans.sketching import known_op, sketch
from arrayops._plans.specs import Form, Spec, form_of, name_of

_OPERANDS = ("scale", "bias", "index", "where", "negative_slope", "eps")  # Options that each call reads.
_FEW, _MANY = 2, 4096  # The numbers of rows for which an open plan is explained.

# A function with the op's own parameters, since `*args` would cost a fifth of a small call.
_CALL = """
def {name}({parameters}):
    try:
        return _dispatch.run(planner, (), {operands})
    except IndexError:  # A kernel does not say which index it was, and the op does.
        op({arguments}, **fixed)
        raise
"""


@dataclass(frozen=True, eq=False)
class _Planner:
    """An op's planner behind a check of the operands, which so happens once for operands that are alike."""

    op: Call
    forms: dict[str, Form]
    positional: int
    fixed: dict[str, Any]
    planner: Callable[..., Call]
    options: tuple[Hashable, ...]
    kernel: str | None

    def __call__(self, *operands: Any) -> Call:
        given = dict(zip(self.forms, operands, strict=False))
        for name, x in given.items():
            if not self.forms[name].admits(x):
                error = ValueError if form_of(x).dtype == self.forms[name].dtype else TypeError
                raise error(f"this plan's {name} must be {self.forms[name]}, not {form_of(x)}")
        if self.kernel is None:
            return self.planner(*self.options, *operands)
        xp, like = home(*operands)
        args, options = operands[: self.positional], dict(list(given.items())[self.positional :])
        if not any(0 in getattr(x, "shape", ()) for x in operands):  # A stream may have an empty chunk.
            forecast(sketch(self.op, xp, *args, **options, **self.fixed), like, self.kernel)
        return forced_call(self.kernel, self.planner, *self.options, *operands)


class Plan(partial[Any]):
    """What `plan` returns. Call it with arrays like those that it was made for, and print it for the reasons.

    Attributes:
        shape: The result's, with None for open sizes. For `exp_sum`, this and `dtype` are pairs.
        kernel: The name of the kernel that runs, or "portable". With open sizes, the one for few rows.
        flops: 2·M·N·K for each product of matrices, and for other ops one for each element computed.
        nbytes: The operands that are read and the results, each once. Both costs are None with open sizes.
        error_bound: The relative error that the result is within.
    """

    _key: Hashable
    _xp: Namespace
    _title: str
    _forced: bool
    _forecasts: list[Forecast]

    @property
    def _results(self) -> list[Form]:
        def merged(few: Form, many: Form) -> Form:
            sizes = zip(few.shape or (), many.shape or (), strict=True)
            return few._replace(shape=tuple(a if a == b else None for a, b in sizes))

        return list(map(merged, self._forecasts[0].results, self._forecasts[-1].results))

    @property
    def shape(self) -> Any:
        return _one_or_all([form.shape for form in self._results])

    @property
    def dtype(self) -> Any:
        return _one_or_all([dtype_named(str(form.dtype), self._xp) for form in self._results])

    @property
    def kernel(self) -> str:
        return self._forecasts[0].kernel

    @property
    def flops(self) -> int | None:
        return self._forecasts[0].flops if len(self._forecasts) == 1 else None

    @property
    def nbytes(self) -> int | None:
        return self._forecasts[0].nbytes if len(self._forecasts) == 1 else None

    @property
    def error_bound(self) -> float:
        return max(each.error_bound for each in self._forecasts)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> Any:
        raise TypeError("a plan is for this process's kernels, and cannot be pickled: make it again")

    def __copy__(self, *_: Any) -> "Plan":
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        lines = [f"{self._title} -> {', '.join(map(str, self._results))}"]
        for rows, each in zip((_FEW, _MANY), self._forecasts, strict=False):
            costs, *reasons = each.lines(self._forced)
            lines.append(f"  with {rows} rows: {costs}" if len(self._forecasts) > 1 else f"  {costs}")
            lines += [f"    {reason}" for reason in reasons]
        return "\n".join(lines)


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def plan(op: Call, /, *args: Any, kernel: str | None = None, **options: Any) -> Plan:
    """Check and explain `op(*args, **options)`, with nothing run or compiled.

    Any array may be a `Spec`. The plan keeps the options and none of `args`. Those options that are arrays
    or numbers to compute with, such as `bias` and `index`, may be passed again in a call.

    Args:
        kernel: One of the names from `kernels`, to run in place of the first that accepts.

    Raises:
        ValueError: If `kernel` is unknown or refuses the call. Bad arguments raise as they would in `op`.

    Example:
        >>> p = ao.plan(ao.matmul, ao.Spec((None, 4096), "float32"), q.mT, precision="int8")
        >>> results = [p(chunk, q.mT) for chunk in chunks]
    """
    op = known_op(op)
    positional, operands, fixed = _sorted_out(op, args, options)
    forms = {name: form_of(x) for name, x in operands.items()}
    kept = {name: x for name, x in list(operands.items())[len(args) :] if not isinstance(x, Spec)}
    xp, like = home(*operands.values())
    few = sketch_with(_FEW, op, xp, args, options)
    forecasts = [forecast(few, like, kernel)]
    if any(None in (form.shape or ()) for form in forms.values()):
        forecasts.append(forecast(sketch_with(_MANY, op, xp, args, options), like, kernel, may_refuse=True))
    assert few.entry
    planner = _Planner(op, forms, positional, fixed, few.entry.planner, few.entry.options, kernel)
    made = Plan(_function(planner, kept, set(options), len(args), len(few.operands)))
    made._xp, made._forced, made._forecasts = xp, kernel is not None, forecasts
    made._title = _title(op, args, options)
    values = (_comparable(name, x) for name, x in (kept | fixed).items())
    made._key = op, xp, kernel, *forms.values(), *values, *forecasts
    return made


def _sorted_out(
    op: Call, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[int, dict[str, Any], dict[str, Any]]:
    """With defaults filled in: how many operands are positional, all the operands, and the other options."""
    try:
        bound = inspect.signature(op).bind(*args, **options)
    except TypeError as error:
        raise TypeError(f"cannot plan {op.__name__}: {error}") from None
    bound.apply_defaults()
    fixed = {name: x for name, x in bound.kwargs.items() if name not in _OPERANDS}
    return len(bound.args), {name: x for name, x in bound.arguments.items() if name not in fixed}, fixed


def _title(op: Call, args: tuple[Any, ...], options: dict[str, Any]) -> str:
    def shown(name: str, x: Any) -> object:
        return form_of(x) if _is_array(name, x) else getattr(x, "__name__", repr(x))

    parts = [*(str(form_of(x)) for x in args), *(f"{name}={shown(name, x)}" for name, x in options.items())]
    return f"{op.__name__}({', '.join(parts)})"


def _is_array(name: str, option: Any) -> bool:
    return name in _OPERANDS and form_of(option).dtype is not None


def _comparable(name: str, option: Any) -> Any:
    if _is_array(name, option):
        return id(option)  # The plan keeps it alive.
    if name == "dtype" and option is not None:
        return name_of(option)
    return activation_key(option) if name == "activation" else option


def _function(planner: _Planner, kept: dict[str, Any], named: set[str], given: int, count: int) -> Call:
    """It takes the `given` arguments and the `named` operands. `run` takes `count`, in the op's order."""
    names = list(planner.forms)
    first, keywords = names[:given], [name for name in names if name in named]
    keyed = names[planner.positional :]
    source = _CALL.format(
        name=planner.op.__name__,
        parameters=", ".join(
            [*first, "/", *["*"][: len(keywords)], *(f"{k}={k}" if k in kept else k for k in keywords)]
        ),
        operands=", ".join(names + ["None"] * (count - len(names))),
        arguments=", ".join(names[: planner.positional] + [f"{name}={name}" for name in keyed]),
    )
    scope = {"_dispatch": _dispatch, "planner": planner, "op": planner.op, "fixed": planner.fixed, **kept}
    exec(source, scope)
    function: Call = scope.pop(planner.op.__name__)  # With no cycle, its options go when the plan does.
    return function
