from torch import Tensor

threaded: bool
gpu_platform: str | None
gpu_architectures: str

def rope(
    xs: tuple[Tensor | None, ...],
    options: tuple[object, ...],
    inplace: bool,
    below_autograd: bool,
    /,
) -> tuple[Tensor | None, ...] | str | None:
    """The results; or why the call was declined; or None if it is valid but xs need gradients."""

def device_problem(tensor: Tensor, /) -> str | None: ...
def instruction_sets() -> list[str]: ...
def select_instruction_set(name: str, /) -> None: ...
