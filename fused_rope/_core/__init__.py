"""Everything between the public functions and the kernels. docs/architecture.md has the layers.

The rest of the package calls `route`, which chooses between the extension and the operators.
"""

from . import registrations  # noqa: F401  (gives the operators their kernels)
from .options import Cache, Call, Frozen, Layout, Norm, Options, Tensors, batch_and_tokens, present
from .reference import write_back
from .remedy import remedy

__all__ = [
    "Cache", "Call", "Frozen", "Layout", "Norm", "Options", "Tensors",
    "batch_and_tokens", "present", "remedy", "write_back",
]  # fmt: skip
