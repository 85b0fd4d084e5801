"""What a write needs while Dynamo traces it. Nothing else imports this, since it loads Dynamo.

Several inputs of a graph may be views that interleave in one buffer. If one of them is written,
torch replaces them all with that buffer, and makes the views again inside the graph. It does not
check that later calls pass the same views, and so it writes to the wrong place, even for its own
operators. Such a write is therefore kept out of the graph.
"""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.autograd import is_differentiated
from . import torch_private

comptime = torch_private.dynamo_comptime()

_INTERLEAVED = (
    "fused_rope writes to memory in which several inputs of the compiled function interleave, and "
    "torch.compile would write to the wrong place in a later call. Pass their buffer whole, and "
    "slice it inside the function"
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _exporting() -> bool:
    """If Dynamo traced it, torch 2.11 would answer True under torch.compile too."""
    return torch.compiler.is_exporting()


def _have_no_subclass(tensors: list[Tensor]) -> bool:
    return all(type(x) is Tensor or type(x) is torch.nn.Parameter for x in tensors)


def takes_write(arguments: list[Tensor]) -> bool:
    """The operators that write have no derivative, and an exported program may yet be trained."""
    needs_derivative = any(is_differentiated(x) for x in arguments)
    return _have_no_subclass(arguments) and not needs_derivative and not _exporting()


def check_write(written: list[Tensor], by_operator: bool) -> None:
    if _have_no_subclass(written) and not _exporting():
        comptime(_keep_out_if_inputs_interleave)
        if not by_operator:  # whose fake kernel does this
            comptime(_refuse_overlap)


def _keep_out_if_inputs_interleave(context: Any) -> None:
    for x in torch_private.traced_tensors(context, "written"):
        torch_private.break_graph_if_inputs_interleave(context, x, _INTERLEAVED)


def _refuse_overlap(context: Any) -> None:
    """The checks could not, since the code that Dynamo traces sees no addresses."""
    checks.check_apart(tuple(torch_private.traced_tensors(context, "written")), checks.NAMES, {})
