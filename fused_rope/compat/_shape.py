"""For the translations, which need a shape before the full checks have run."""

from torch import Tensor


def shape_of(name: str, value: object) -> list[int]:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    return list(value.shape)
