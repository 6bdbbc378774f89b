"""The operators of a quantized array. All but `@` decode it, and give what its dense values would."""

import operator
from collections.abc import Callable
from numbers import Number
from typing import Any

import array_api_compat

import arrayops as ao  # Ops are defined on the quantized type, so operators reach them only when called.
from arrayops._arrays import Array
from arrayops._libraries import Encoded


def _unary(apply: Callable[[Array], Any]) -> Callable[[Any], Any]:
    def method(self: Any) -> Any:
        from arrayops._operands import beside

        with beside(self):
            return apply(ao.dequantize(self))

    return method


def _binary(apply: Callable[[Any, Any], Array], *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        from arrayops._operands import beside, borrowed, namespace_for

        if not (isinstance(other, Number) or array_api_compat.is_array_api_obj(other)):
            return NotImplemented
        pair = borrowed(self, other)
        namespace_for(*(x for x in pair if not isinstance(x, Number)))
        with beside(*pair):
            values = [ao.dequantize(x) if isinstance(x, Encoded) else x for x in pair]
            return apply(*(reversed(values) if reflected else values))

    return method


def _both(apply: Callable[[Any, Any], Array]) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _binary(apply), _binary(apply, reflected=True)


class Operators(Encoded):
    __slots__ = ()

    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv)
    __mod__, __rmod__ = _both(operator.mod)
    __pow__, __rpow__ = _both(operator.pow)

    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __hash__ = object.__hash__

    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(operator.abs)
    __bool__ = _unary(bool)

    def __matmul__(self, other: Array) -> Array:
        return ao.matmul(self, other)

    def __rmatmul__(self, other: Array) -> Array:
        return ao.matmul(other, self)
