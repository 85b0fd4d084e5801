"""Rotary position embedding for PyTorch, as fused CUDA, HIP and SIMD CPU kernels."""

from ._fused import fused_norm_rope, fused_rope_to_cache
from ._module import RotaryEmbedding
from ._paddle import fused_rotary_position_embedding
from ._rope import fused_rope

__all__ = [
    "RotaryEmbedding",
    "fused_norm_rope",
    "fused_rope",
    "fused_rope_to_cache",
    "fused_rotary_position_embedding",
]
