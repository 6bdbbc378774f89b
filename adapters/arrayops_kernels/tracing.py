"""A formula as a graph, from which the frame learns what passes over a row it needs."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from arrayops.extend import Formula

REDUCTIONS = ("sum", "mean", "max", "min", "peak", "exponentials")
UNIFORM, ROW, ELEMENT = range(3)  # What a node's value changes with.


def _traced(name: str, *, reflected: bool = False) -> Callable[..., "Node"]:
    return lambda *args: _apply(name, *(args[::-1] if reflected else args))


@dataclass(frozen=True, eq=False)
class Node:
    """An operand, an operator, or a call of `Maths`.

    Attributes:
        args: Nodes and numbers; for an operand, its position.
        depth: The reductions that must finish, one after another, before it is known.
    """

    name: str
    args: tuple[Any, ...]
    varies: int
    depth: int = 0

    __add__ = __radd__ = _traced("add")
    __mul__ = __rmul__ = _traced("mul")
    __sub__, __rsub__ = _traced("sub"), _traced("sub", reflected=True)
    __truediv__, __rtruediv__ = _traced("truediv"), _traced("truediv", reflected=True)
    __neg__, __abs__, __and__ = _traced("neg"), _traced("abs"), _traced("and_")
    __lt__, __gt__ = _traced("lt"), _traced("gt")
    __le__, __ge__ = _traced("le"), _traced("ge")

    @property
    def children(self) -> list["Node"]:
        return [arg for arg in self.args if isinstance(arg, Node)]


def _apply(name: str, *args: Any) -> Node:
    nodes = [arg for arg in args if isinstance(arg, Node)]
    depth = max(node.depth for node in nodes)
    if name in REDUCTIONS:
        return Node(name, args, ROW, depth + 1)
    return Node(name, args, max(node.varies for node in nodes), depth)


class _Tracer:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def __getattr__(self, name: str) -> Callable[..., Node]:
        return _traced(name)


class _Merging(_Tracer):
    """Sums exponentials in the pass that finds their peak, as `exponentials(x) = sum(exp(x - peak(x)))`."""

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        self.peak = cache(_traced("peak"))

    def sum(self, term: Node) -> Node:
        if term.name == "decay" and term.args[0].name == "sub":
            x, shift = term.args[0].args
            if shift.varies == ROW:
                return _apply("exponentials", x) * _apply("decay", self.peak(x) - shift)
        return _apply("sum", term)


@dataclass(frozen=True)
class Graph:
    """
    Attributes:
        passes: The reductions of each pass over the elements, before the one that writes the results.
        statistics: The nodes that have one value for a row.
        kept: A costly term that its pass leaves in the first result's memory, so as not to compute it twice.
        cost: About how many vector operations an element takes.
    """

    results: tuple[Node, ...]
    passes: tuple[tuple[Node, ...], ...]
    statistics: tuple[Node, ...]
    kept: Node | None
    cost: int


def walk(roots: Iterable[Node], into: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Each node once, going below only those that `into` accepts."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += node.children if into(node) else ()


def _by_element(node: Node) -> bool:
    return node.varies == ELEMENT


@cache
def trace(formula: Formula, dtype: str, operands: tuple[int | None, ...], *, merging: bool = False) -> Graph:
    """`operands` says what each varies with, or that it is None. `merging` saves a softmax one pass."""
    leaves = [None if varies is None else Node("operand", (i,), varies) for i, varies in enumerate(operands)]
    results = formula.apply((_Merging if merging else _Tracer)(dtype), *leaves)
    results = results if isinstance(results, tuple) else (results,)
    nodes = list(walk(results))
    reductions = [node for node in nodes if node.name in REDUCTIONS]
    depth = max((node.depth for node in reductions), default=0)
    passes = tuple(tuple(node for node in reductions if node.depth == i + 1) for i in range(depth))
    written = set(walk(results[:1], _by_element))
    terms = [node.args[0] for node in reductions if node.depth == depth and results[0].varies == ELEMENT]
    costly = (term for term in terms if _cost(walk([term], _by_element)) > _COSTS["decay"])
    kept = next((term for term in costly if term in written), None)
    needed = [*results, *(child for node in nodes if node.varies == ELEMENT for child in node.children)]
    statistics = tuple(node for node in dict.fromkeys([*reductions, *needed]) if node.varies == ROW)
    return Graph(
        results,
        passes,
        statistics,
        kept,
        _cost(filter(_by_element, nodes)),
    )


_COSTS = {"decay": 12, "decay_m1": 14, "exp": 18, "tanh": 22, "truediv": 4}


def _cost(nodes: Iterable[Node]) -> int:
    return sum(_COSTS.get(node.name, 1) for node in nodes)


def evaluate(node: Any, maths: Any, known: Callable[[Node], Any], memo: dict[Node, Any]) -> Any:
    """The value of a node or number. `known` gives that of operands and reductions, and maybe of others."""
    if not isinstance(node, Node):
        return node
    if node not in memo:
        value = known(node)
        if value is None:
            function = getattr(maths, node.name, None) or getattr(operator, node.name)
            value = function(*(evaluate(arg, maths, known, memo) for arg in node.args))
        memo[node] = value
    return memo[node]
