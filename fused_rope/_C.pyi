from collections.abc import Callable
from typing import Any

from torch import Tensor

fields: list[str]  # the names in Options, Norm and Cache, in the order that it reads them
threaded: bool
gpu_platform: str | None
gpu_architectures: str

_Fields = tuple[object, ...]
# The results; or why the call was declined; or None if it is valid but needs gradients.
_Outcome = tuple[Tensor | None, ...] | str | None

def rope(
    xs: _Fields, options: _Fields, out: _Fields | None, below_autograd: bool, /
) -> _Outcome: ...

# Below autograd. The last of `xs` is only copied.
def rope_and_copy(xs: _Fields, options: _Fields, out: _Fields, /) -> _Outcome: ...
def norm_rope(
    xs: _Fields, norm: _Fields, options: _Fields, out: _Fields | None, below_autograd: bool, /
) -> _Outcome: ...
def norm_rope_backward(
    grads: _Fields, xs: _Fields, norm: _Fields, frozen: _Fields, options: _Fields, /
) -> _Outcome: ...
def rope_to_cache(
    xs: _Fields,
    norm: _Fields,
    cache: _Fields,
    options: _Fields,
    out: _Fields,
    below_autograd: bool,
    /,
) -> _Outcome: ...
def device_problem(tensor: Tensor, /) -> str | None: ...

# Makes the function from an operator's `args` and `kwargs` to the records. See unpack.h.
def unpacker(
    names: tuple[str, ...], defaults: tuple[Any, ...], records: list[Any]
) -> Callable[[tuple[Any, ...], dict[str, Any]], list[Any]]: ...

# Overrides the launch planning for the whole process. A 0 leaves that choice to the plan.
def tune_gpu(group_heads: int = 0, block_threads: int = 0, overlap: bool = False) -> None: ...
def instruction_sets() -> list[str]: ...
def select_instruction_set(name: str, /) -> None: ...
