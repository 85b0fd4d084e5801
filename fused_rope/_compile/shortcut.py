"""Lets compiled and exported code reach the binding without going through the dispatcher.

Taking some thirty arguments through the dispatcher and two Python kernels costs several times as
much as rotating one token. This only saves time: without it, every result is the same.
"""

from collections.abc import Callable
from typing import Any

from .._core import kernels, ops
from .._core.torch_private import needs_operator
from .torch_private import try_before_dispatch


def install(overload: Any, operator: ops.Operator, unpack: Callable[..., list[Any]]) -> None:
    """`unpack` turns the overload's arguments into a Call's records, as plain tuples."""

    def direct(args: Any, kwargs: Any) -> Any:
        if needs_operator(or_profiling=True):
            return NotImplemented
        records = unpack(args, kwargs)
        if operator is ops.ROPE_FOR_CACHE:
            ys = kernels.on_scratch_caches(kernels.try_binding, operator.as_call(records), False)
        else:
            ys = kernels.try_binding(records, False)
        return operator.as_result(ys) if type(ys) is tuple else NotImplemented

    try_before_dispatch(overload, direct)


for _operator in (ops.ROPE, ops.NORM_ROPE, ops.ROPE_FOR_CACHE, *ops.WRITERS):
    install(_operator.overloads.default, _operator, _operator.unpack)
