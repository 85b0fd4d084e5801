"""What the operators become under torch.compile and export. docs/architecture.md has the stages.

An eager call needs none of this, and works whatever becomes of the names in torch_private.py here.
"""

from . import rules, shortcut  # noqa: F401  (they register themselves)
from .torch_private import constant_under_dynamo

__all__ = ["constant_under_dynamo"]
