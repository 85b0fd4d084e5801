"""Chooses the cheapest way to the kernels that is still right.

1. Plain eager tensors with no gradient go straight to the binding.
2. Plain eager training goes through an autograd Function.
3. Everything else goes through a registered operator.

The binding is tried first, with the arguments as the user gave them. It returns the results, or
None if the call is valid but needs gradients, or else its reason for declining. Only then do the
checks in Python run.

A call that uses no operator would have no row in torch.profiler. So while that is on, each function
opens a row and calls itself again, with `in_row` set so that it opens no other.
"""

from typing import Any

import torch

from . import autograd, checks, dtensor, handover, kernels, native, ops
from .defaults import with_layout
from .options import Cache, Call, Norm, Options, Tensors, present
from .reference import write_back
from .torch_private import are_plain, in_func_transform, making_graph, needs_operator, profiled

Fields = tuple[Any, ...]  # those of a record, which takes longer to make than a plain tuple does
_EPS = Norm._fields.index("eps")


def rope(
    xs: Tensors, options: Fields, inplace: bool = False, out: Any = None, in_row: bool = False
) -> Any:
    if type(inplace) is not bool:
        checks.check_flag("inplace", inplace)
    if in_row or not needs_operator(or_profiling=True):
        ys = native.kernels.rope(xs, options, xs if inplace else out, False)
        if type(ys) is tuple:
            return ys
        if ys is None and out is None:
            o = tuple.__new__(Options, with_layout(options))  # quicker than Options._make
            if not inplace:
                return autograd.Rope.apply(rope, o, False, *xs)
            checks.check_autograd_allows_writing(xs, o)
            return _record_in_place(kernels.run(Call(xs, o, out=xs)), o)
    elif not needs_operator():
        name = "rope_" if inplace else "rope" if out is None else "rope_into"
        return profiled(name, rope)(xs, options, inplace, out, True)
    given = Options(*with_layout(options, xs))
    if out is not None:
        return _by_operator(Call(xs, given, out=out), ops.ROPE_INTO)
    o = checks.check(xs, given)
    if not needs_operator() and [*map(type, o)] != [*map(type, given)]:
        return rope(xs, o, inplace, None, True)  # the binding may take it: a NumPy offset is an int
    return _rope_in_place(xs, o) if inplace else _new_results(Call(xs, o))


def _rope_in_place(xs: Tensors, o: Options) -> Tensors:
    checks.check_writable(xs, o)
    learned = any(autograd.is_differentiated(t) for t in o.angles())
    if not learned and _can_use_writing_kernel(Call(xs, o)):
        with torch.no_grad():
            ops.ROPE_IN_PLACE(Call(xs, o, out=xs))
        return _record_in_place(xs, o)
    # Angles that need a gradient save the inputs, which are about to be overwritten. Under a
    # transform, the gradient may be wanted at a level that cannot be seen from here.
    clones = learned or in_func_transform()
    inputs = tuple(x.clone() if clones and x is not None else x for x in xs)
    return write_back(xs, _new_results(Call(inputs, o)))


def _record_in_place(xs: Tensors, o: Options) -> Tensors:
    for x in present(xs):
        if autograd.is_differentiated(x):
            autograd.RotatedInPlace.apply(rope, o, x)
    return xs


def _with_eps(xs: Tensors, norm: Fields) -> Fields:
    return *norm[:_EPS], checks.default_eps(xs[0]), *norm[_EPS + 1 :]


def norm_rope(
    xs: Tensors, norm: Fields, options: Fields, out: Any = None, in_row: bool = False
) -> Any:
    norm = _with_eps(xs, norm) if norm[_EPS] is None else norm
    if in_row or not needs_operator(or_profiling=True):
        ys = native.kernels.norm_rope(xs, norm, options, out, False)
        if type(ys) is tuple:
            return ys
        if ys is None and out is None:
            o = tuple.__new__(Options, with_layout(options))
            return autograd.NormRope.apply(True, Call(xs, o, Norm(*norm)), *xs, *norm[:2])
    elif not needs_operator():
        name = "norm_rope" if out is None else "norm_rope_into"
        return profiled(name, norm_rope)(xs, norm, options, out, True)
    o = Options(*with_layout(options, xs))
    return _by_operator(Call(xs, o, Norm(*norm), out=out), ops.NORM_ROPE_INTO)


def rope_to_cache(
    xs: Tensors, norm: Fields, cache: Fields, options: Fields, out: Tensors, in_row: bool = False
) -> Any:
    """`out` has one tensor or none."""
    norm = _with_eps(xs, norm) if norm[_EPS] is None else norm
    if in_row or not needs_operator(or_profiling=True):
        ys = native.kernels.rope_to_cache(xs, norm, cache, options, out, False)
        if type(ys) is tuple:
            return ys[0]
    elif not needs_operator():
        name = "rope_to_cache_into" if out else "rope_to_cache"
        return profiled(name, rope_to_cache)(xs, norm, cache, options, out, True)
    c = Cache(*cache)
    o = Options(*with_layout(options, (*xs, c.v)))
    return _by_operator(Call(xs, o, Norm(*norm), c, out or None), ops.ROPE_TO_CACHE_INTO)[0]


def _by_operator(call: Call, writer: ops.Operator) -> Tensors:
    """Checks the call and makes it. `writer` is the operator for such a call with an `out`."""
    checks.check_no_derivatives(call)
    call = checks.check_call(call)
    if call.out is not None and _can_use_writing_kernel(call):
        writer(call)
        return call.out
    return write_back(call.out, _new_results(call))


def _can_use_writing_kernel(call: Call) -> bool:
    """If not, the results are made first and then copied, which torch knows how to transform."""
    if in_func_transform():
        return False
    tensors = call.tensors()
    return handover.compiler_takes_write(tensors) if making_graph() else are_plain(*tensors)


def _new_results(call: Call) -> Tensors:
    if not dtensor.any_distributed(*call.tensors()):
        return ops.new_results(call)
    if call.cache is not None:
        raise TypeError("fused_rope_to_cache was given a DTensor; expected its to_local() part")
    if call.norm is None:
        return dtensor.on_shards(rope, call.xs, call.o)
    return dtensor.norm_on_shards(norm_rope, call.xs, call.norm, call.o)
