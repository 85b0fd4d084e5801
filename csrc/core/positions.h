// From a token's index to its position, and to its row of a table.
#pragma once

#include "core/params.h"

namespace rope {

// Saturates, so that a huge position and a huge offset cannot wrap round into a table.
ROPE_INLINE int64_t saturating_add(int64_t a, int64_t b) {
  const int64_t sum = int64_t(uint64_t(a) + uint64_t(b));
  if (((a ^ sum) & (b ^ sum)) >= 0) return sum;
  return a < 0 ? INT64_MIN : INT64_MAX;
}

// cu_seqlens leaves the tokens from its last boundary on out of every sequence.
ROPE_INLINE bool is_padding(const Positions& p, int64_t token) {
  return p.cu_seqlens.data && (p.sequences == 0 || token >= p.cu_seqlens.at(p.sequences));
}

// The last sequence that starts at or before `token`. In range whatever cu_seqlens holds.
ROPE_INLINE int64_t sequence_of(const Positions& p, int64_t token) {
  int64_t low = 0, high = p.sequences;
  while (high - low > 1) {
    const int64_t middle = low + ((high - low) >> 1);
    if (p.cu_seqlens.at(middle) <= token) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

ROPE_INLINE int64_t offset_of(const Positions& p, int64_t sequence) {
  return p.offsets.data ? p.offsets.at(sequence) : p.offset;
}

// The position of a token that is not padding.
ROPE_INLINE int64_t position_of(const Positions& p, int64_t batch, int64_t token) {
  int64_t position = token, sequence = batch;
  if (p.ids.data) {
    position = p.ids.at(token, batch);
  } else if (p.cu_seqlens.data) {
    sequence = sequence_of(p, token);
    position = int64_t(uint64_t(token) - uint64_t(p.cu_seqlens.at(sequence)));
  }
  return saturating_add(position, offset_of(p, sequence));
}

// With multi-axis positions, the one that a pair follows. In range whatever pair_axes holds.
ROPE_INLINE int64_t position_of(const Positions& p, int64_t batch, int64_t token, int pair) {
  const int64_t axis = smaller(larger(p.pair_axes.at(pair), int64_t{0}), p.axes - 1);
  return saturating_add(p.ids.at(token, batch, axis), offset_of(p, batch));
}

// What a token's index along a table's token stride is; negative when its position has no row.
ROPE_INLINE int64_t table_row(const Params& p, int64_t batch, int64_t token) {
  if (p.angles.source == Source::kTokenTable) return token;
  const int64_t position = position_of(p.positions, batch, token);
  return position < p.angles.rows ? position : -1;
}

}  // namespace rope
