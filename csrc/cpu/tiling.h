// How a call is cut into tiles of tokens, and the scratch memory that one thread needs for a tile.
#pragma once

#include "core/params.h"

namespace rope::cpu {

constexpr int kScratchAlignment = 64;
constexpr int kStackScratch = 64 * 1024;  // bytes; only heads of thousands of channels need more

// Room for `count` numbers of any type, such that whatever follows is still aligned.
ROPE_INLINE int64_t padded(int64_t count) { return ceil_div(count, 32) * 32; }

ROPE_INLINE int coefficient_arrays(const Params& p) { return p.angles.per_channel ? 4 : 2; }

// Rows whose channels are not consecutive are gathered into scratch memory, or scattered from it.
ROPE_INLINE bool is_staged(const Operand& x) {
  return x.in_strides.channel != 1 || x.out_strides.channel != 1;
}

// Tokens are numbered along an inner axis, the one with the smaller stride, then an outer one.
struct Tiling {
  bool batch_is_inner;
  int64_t inner, outer;
  int tile_tokens;
  // Byte offsets in the scratch memory, which starts with a frequency for each pair.
  int64_t coefficients_at, staging_at, scratch_bytes;
};

// Rotates tokens [begin, end) of the tiling's order. There is one for each instruction set.
using Worker = void(const Params&, const Tiling&, int64_t begin, int64_t end, char* scratch);
Worker rope_portable, rope_avx2, rope_neon;

}  // namespace rope::cpu
