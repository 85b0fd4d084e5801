"""When a kernel may be trusted to write into the bases of its tensors, inside a compiled graph.

Every test here lists what is known to be safe. So whatever a later torch does differently makes a
write take two steps, which is slower but right.
"""

from collections.abc import Sequence
from operator import getitem

import torch
from torch import Tensor
from torch.fx import Node

from .._core.ops import Operator, flattened
from .._core.options import Call, present
from .._core.torch_private import known
from .torch_private import functional_value, has_no_backward, traced_node
from .views import Place

aten = torch.ops.aten
_NEW_BUFFERS = (aten.empty, aten.new_empty, aten.empty_like, aten.mm, aten.addmm, aten.bmm)
_RESHAPES = ("aten.view.default", "aten._unsafe_view.default")
_SIZES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)


def safe_places(writer: Operator, call: Call) -> list[Place | None] | None:
    """Where the tensors that the call writes lie, if it is safe to write to all of them."""
    arguments = writer.arguments(call)
    written, read = flattened(arguments, writer.written), flattened(arguments, writer.read)
    places = [None if x is None else Place.of(x) for x in written]
    safe = [place for place in places if place and _is_safe_to_write(place.base)]
    bases = [*{id(place.base): place.base for place in safe}.values()]
    storages = _storages(bases)
    # Of two bases in one storage, Inductor would copy the second. And an input in that storage
    # could be changed, or copied, behind the kernel's back.
    apart = len(storages) == len(bases) and not storages & _storages(read)
    return places if apart and len(safe) == len(present(written)) else None


def _storages(values: Sequence[object]) -> set[torch.UntypedStorage]:
    return {functional_value(x).untyped_storage() for x in values if isinstance(x, Tensor)}


def _is_safe_to_write(base: Tensor) -> bool:
    """Inductor gives the kernel a copy of a base that it cannot overwrite.

    It makes that copy from the wrong address if the base does not start where its storage does.
    So the base must start there, or else need no copy: nothing has read it yet, and autograd has
    no use for its old contents. That has to stay true when Inductor drops operators such as
    `clone`, so the base must not be the result of one.
    """
    value = functional_value(base)
    node = traced_node(value)
    if node is None or not _has_memory_of_its_own(node):
        return False
    needs_no_copy = str(node.target) not in _RESHAPES and not _is_read(node)
    return known(value.storage_offset() == 0) or (needs_no_copy and has_no_backward(node.graph))


def _has_memory_of_its_own(node: Node) -> bool:
    """An input, a new buffer, a matrix product, or one of those as an earlier write left it."""
    if str(node.target) in _RESHAPES:
        return _has_memory_of_its_own(node.all_input_nodes[0])
    return node.op == "placeholder" or _calls(node, _NEW_BUFFERS) or _is_result_of_a_write(node)


def _is_result_of_a_write(node: Node) -> bool:
    """torch records a write as a call of a wrapper, whose first argument is the operator."""
    names = (str(source.args[0]) for source in node.all_input_nodes if source.args)
    return any(name.startswith("fused_rope.") and name.endswith(".in_bases") for name in names)


def _is_read(node: Node) -> bool:
    """Whether anything has used its contents, as opposed to its sizes."""
    views = [u for u in node.users if u.target is getitem or getattr(u.target, "is_view", False)]
    return any(_is_read(u) if u in views else not _calls(u, _SIZES) for u in node.users)


def _calls(node: Node, functions: Sequence[object]) -> bool:
    return getattr(node.target, "overloadpacket", None) in functions
