"""Rotary position embedding for PyTorch, as fused CUDA, HIP and SIMD CPU kernels."""

from ._module import RotaryEmbedding
from ._paddle import fused_rotary_position_embedding
from ._rope import fused_rope

__all__ = ["RotaryEmbedding", "fused_rope", "fused_rotary_position_embedding"]
