"""The private names of torch that only compilation needs.

Each is looked up when it is used, under `needs_internals`. No function here takes a missing name
for an answer that allows more. tests/composition/test_torch_internals.py takes them away in turn.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._core import route
from .._core.ops import library

_F = TypeVar("_F", bound=Callable[..., Any])


@contextmanager
def needs_internals() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        raise RuntimeError(
            f"fused_rope cannot compile this call with torch {torch.__version__}, whose internals "
            f"have changed: {error!r}. Upgrade fused_rope, or leave the call out of the graph "
            "with torch.compiler.disable"
        ) from error


def constant_under_dynamo(function: _F) -> _F:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@needs_internals()
def dynamo_comptime() -> Any:
    """Traced code calls it with a function, which Dynamo then runs on a context of its own."""
    from torch._dynamo.comptime import comptime

    return comptime


@needs_internals()
def traced_tensors(context: Any, name: str) -> list[Tensor]:
    """The fake tensors in a list that is a local variable of the traced function."""
    return [proxy.node.meta["example_value"] for proxy in context.get_local(name).as_proxy()]


@needs_internals()
def break_graph_if_inputs_interleave(context: Any, written: Tensor, reason: str) -> None:
    """Looks once the graph is complete, since Dynamo meets an input only at its first use."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._C._dynamo.guards import compute_overlapping_tensors
    from torch._dynamo.types import FrameAction, FrameExecStrategy  # type: ignore[attr-defined]

    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    storage = written.untyped_storage()

    @needs_internals()
    def look(module: torch.fx.GraphModule) -> None:
        values = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        dense = [x for x in values if isinstance(x, Tensor) and x.layout == torch.strided]
        sharing = [x for x in dense if x.untyped_storage() is storage]
        with output.shape_env.suppress_guards():
            interleaved = compute_overlapping_tensors(sharing, symbolic=True)  # torch's own test
        if interleaved:
            # Dynamo would go on to compile each function that the call passes through, in pieces.
            eager = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
            for entry in (route.rope, route.norm_rope, route.rope_to_cache):
                set_code_exec_strategy(entry.__code__, eager)
            context.graph_break(reason)

    output.add_graph_finalizer(look)


@needs_internals()
def in_torch_compile() -> bool:
    """Whether a back end of torch.compile is at work, whose guards hold the inputs' strides."""
    from torch._guards import CompileContext

    return CompileContext.current_compile_id() is not None and not torch.compiler.is_exporting()


def when_functionalized(overload: Any, rule: Callable[..., Any]) -> None:
    """Has functionalization run `rule` for the operator.

    With a torch that has no such mode, or that uses a subclass of it, the rule is never run.
    """
    try:
        from torch._subclasses import FakeTensor
        from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
    except ImportError:
        return

    def dispatch(mode: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Tensor subclasses have their turn first, and then come back here unwrapped.
        if all(issubclass(kind, (FunctionalTensor, FakeTensor)) for kind in types):
            with mode:
                return rule(*args, **kwargs)
        return NotImplemented

    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, dispatch, lib=library)


@needs_internals()
def functional_base(tensor: Any) -> Tensor | None:
    """Under functionalization, the tensor of which this is a plain view, or else itself."""
    from torch._subclasses.functional_tensor import FunctionalTensor

    if not isinstance(tensor, FunctionalTensor):
        return None
    bases: Any = (tensor._base, tensor._inference_mode_base, tensor)
    base = next(base for base in bases if base is not None)
    same_values = base.dtype == tensor.dtype and base.is_neg() == tensor.is_neg()
    return base if same_values else None


@needs_internals()
def functional_value(tensor: Tensor) -> Tensor:
    """The fake tensor that a functional one now stands for. A write may change its strides."""
    from torch._subclasses.functional_tensor import FunctionalTensor

    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


@needs_internals()
def traced_node(value: Tensor) -> Node | None:
    """The node that makes `value`, if a graph is being recorded."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    slot = None if mode is None else get_proxy_slot(value, mode.tracer, None)
    return None if slot is None else slot.proxy.node


@needs_internals()
def from_input_sizes(numbers: Sequence[Any]) -> list[Any] | None:
    """The same numbers, recorded as arithmetic on the graph's integer inputs and inputs' sizes.

    Otherwise a graph would read a symbolic stride or offset from its tensor as it runs, while
    keeping the others as constants. It is None if a number depends on anything else.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    mode = get_proxy_mode()
    if mode is None or all(isinstance(n, int) for n in numbers):
        return list(numbers)
    inputs = [node.meta.get("val") for node in mode.tracer.graph.find_nodes(op="placeholder")]
    sizes = [size for x in inputs for size in (x.shape if isinstance(x, Tensor) else [x])]
    symbols = {size.node.expr: size for size in sizes if isinstance(size, torch.SymInt)}
    formulas: list[Any] = [n if isinstance(n, int) else n.node.expr for n in numbers]
    if any(s not in symbols for f in formulas if not isinstance(f, int) for s in f.free_symbols):
        return None
    return [
        f if isinstance(f, int) else sympy_interp(PythonReferenceAnalysis, symbols, f)
        for f in formulas
    ]


def has_no_backward(graph: Graph) -> bool:
    """The inputs of a graph that includes a backward pass are named primals and tangents."""
    return all(node.name.startswith("arg") for node in graph.find_nodes(op="placeholder"))


def try_before_dispatch(overload: Any, direct: Callable[[Any, Any], Any]) -> None:
    """Has Python's calls of a new overload try `direct`, which may return NotImplemented.

    torch has no public way to do that. If its overloads no longer work as expected here, they are
    left as they are.
    """
    try:
        from torch._C import DispatchKey, _dispatch_tls_is_dispatch_key_included

        dispatch, before_dispatch = overload._op, DispatchKey.PreDispatch
        if "_op" not in type(overload).__call__.__code__.co_names:
            return
    except (AttributeError, ImportError):
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        # A tracer that works before dispatch has left the stack of function modes by now.
        tracing = _dispatch_tls_is_dispatch_key_included(before_dispatch)
        result = NotImplemented if tracing else direct(args, kwargs)
        return dispatch(*args, **kwargs) if result is NotImplemented else result

    overload._op = call
