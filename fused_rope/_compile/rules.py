"""What each write becomes when torch.compile or `run_decompositions` functionalizes a graph.

That step comes after autograd, and is the last at which a view still knows its base. torch must
not be left to functionalize an operator's write to a view: it records the view's offset from the
start of the storage, which is wrong for an input that starts anywhere else. So a write becomes:

1. The same kernel, given whole bases (in_bases.py), where safety.py can show that to be safe.
2. Otherwise a functional operator, and then torch's own `copy_` or `index_put_`.
"""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core import ops, reference
from .._core.options import Call, Tensors, present
from . import in_bases, safety, torch_private
from .views import Place


def _in_two_steps(call: Call) -> Tensors:
    """A functional operator, followed by torch's own writes."""
    if call.cache is None:
        return reference.write_back(call.out, ops.new_results(call))
    q, *rows = present(ops.ROPE_FOR_CACHE(call._replace(cache=call.cache.for_copy_to(call.out))))
    reference.store(rows, call.cache, call.o, _rows_in_base)
    return reference.write_back(call.out, (q,))


def _rows_in_base(cache: Tensor, block: Tensor, row: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Inductor makes `index_put_` in place on a whole input, but copies a view of one."""
    place = Place.of(cache)
    if place is None:
        return cache, [block, row]
    if place.is_whole():
        return place.base, [block, row]
    head, channel = (torch.arange(size, device=cache.device) for size in cache.shape[2:])
    indices = (block[:, None, None], row[:, None, None], head[:, None], channel)
    return place.base, list(torch.broadcast_tensors(*place.indices_in_base(indices), *indices))[:-4]


def _rule(operator: ops.Operator, *args: Any, **kwargs: Any) -> Any:
    call = operator.as_call(operator.unpack(args, kwargs))
    # In an exported program, nothing would check that the inputs have a place's strides.
    if torch_private.in_torch_compile() and (places := safety.safe_places(operator, call)):
        return in_bases.write(operator, call, places)
    return operator.as_result(_in_two_steps(call))


def _without_rule(call: Call) -> Tensors:
    """The dispatcher's own functionalization comes here, as for `torch.func.functionalize`.

    An operator that has such a kernel is never functionalized by torch itself. So this also keeps
    a compiled write right with a torch that no longer runs `_rule`.
    """
    if torch_private.in_torch_compile():
        warnings.warn(
            f"with torch {torch.__version__}, whose internals have changed, a compiled write of "
            "fused_rope's may copy the whole buffer that it writes to. Upgrade fused_rope",
            RuntimeWarning,
            stacklevel=2,
        )
    return _in_two_steps(call)


for _writer in ops.WRITERS:
    in_bases.define(_writer)
    torch_private.when_functionalized(_writer.overloads.default, partial(_rule, _writer))
    ops.library.impl(_writer.name, _writer.bound(_without_rule), "Functionalize")
