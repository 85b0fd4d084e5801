"""Loads the compiled extension. Callers look `kernels` up each time, so tests can replace it."""

import importlib.util
import pkgutil
import sys
from types import ModuleType
from typing import TYPE_CHECKING


def _load() -> ModuleType:
    name = f"{__package__}._C"
    if importlib.util.find_spec(name) is None:
        # Python was started in an unbuilt checkout, which hides the installed package.
        package = sys.modules[__package__]
        package.__path__ = pkgutil.extend_path(package.__path__, __package__)
    if importlib.util.find_spec(name) is None:
        raise ImportError(
            "fused_rope's extension is not built: run `pip install .` in the checkout"
        )
    return importlib.import_module(name)


if TYPE_CHECKING:
    from . import _C as kernels
else:
    kernels = _load()

__all__ = ["kernels"]
