// A kernel's one argument. describe.h fills it in from a call and its plan.
//
// For a few tokens, a thread spends longer finding its data than rotating it. So this holds what
// the host can work out beforehand, in the form that takes the fewest instructions to use: strides
// follow the launch's axes, and a flag is an int, which loads as it is.
#pragma once

#include "gpu/extended.h"
#include "gpu/plan.h"

namespace rope::gpu {

// Division of a number below 2^31 by a multiplication and a shift.
struct Divisor {
  uint32_t multiplier, shift;

  static Divisor of(uint32_t value) {
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < value) ++shift;
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {uint32_t((excess << 32) / value + 1), shift};
  }

  ROPE_INLINE uint32_t divide(uint32_t n) const {
    return (uint32_t((uint64_t{n} * multiplier) >> 32) + n) >> shift;
  }
};

// A number in both types of arithmetic, so that a float32 kernel need not touch float64.
struct Scalar {
  double wide;
  float narrow;

  static Scalar of(double value) { return {value, float(value)}; }

  template <class R>
  ROPE_INLINE R as() const {
    return sizeof(R) == sizeof(float) ? R(narrow) : R(wide);
  }
};

// A tensor. Strides count the vectors that a thread moves, except in tables and weights, where they
// count elements. In a cache, `outer` goes from block to block and `inner` from row to row.
template <class Index>
struct Array {
  char* data;
  Index inner, outer, head, channel;
};

// An int32 or int64 for each token.
template <class Index>
struct PerToken {
  char* data;
  Index inner, outer;
  int bytes;  // 0 when there is none
};

// A head, counted in vectors. The rotated ones run from `start`, and the copied ones go on from
// their end, round to `start` again.
struct alignas(8) Channels {  // the fields that are used together load together
  int chunks, rotated_chunks, start, vectors, copied_chunks, rotated_vectors;
};

// One operand.
template <class Index>
struct Part {
  Index first_group, heads;
  int spread_bits, turn_bits;  // the logarithms of those in Share
  int group_heads, normalised, cached, storage;
  int lanes;           // neighbouring threads that add up a head for its norm: a power of two
  int passed_on_from;  // the first chunk of those that skip the arithmetic, if any do
  int adjusts;         // as in Work, or some chunk does not rotate
  int usual;           // whether it takes its kernel's shortest loop: see is_usual
  Channels channels;
  Array<Index> in, out, grad, weight, weight_sums;
  Scalar weight_offset;             // 1 when there is no weight, which is then read as 0
  int weight_dtype, narrow_weight;  // the second says that there is one, of the tensors' dtype
  Scalar inverse_width;             // of the norm
  const float* scales;              // absent for `scale`
  Index scale_stride;
  float scale;

  // For a norm across heads only.
  int first_warp, warps;      // those of a block that have its heads
  int held;                   // whether registers hold all of a token
  Array<Index> usual_weight;  // the weight if the operand is usual, or else any memory to read

  ROPE_INLINE bool converts() const { return storage != int(Storage::kSame); }
};

// Where a token's position comes from.
enum class Placing : int {
  kNone,    // it needs none, since the tables have a row for each token
  kIds,     // its entry in `ids`
  kIndex,   // its index plus an int offset
  kSum,     // its entry or its index, plus either kind of offset
  kPacked,  // its index within its sequence, plus either kind of offset
};

// Which frequencies quick_angles.h is to read. The last two are float64.
enum class Quick : int { kNever, kBase, kFloat32, kFloat64, kAxes };
constexpr int kQuickAxes = 3;  // the most that positions may have there

// A chunk (see thread.h) has two runs of consecutive pairs, each half its width long. These are the
// distances, in pairs, from one chunk's first run to the next chunk's, and from a chunk's first run
// to its second.
struct Runs {
  int pitch, gap;
};

ROPE_INLINE Runs runs_of(int width, bool adjacent, int rotated_chunks) {
  return width > 1 && adjacent ? Runs{width / 2, rotated_chunks * (width / 2)}
                               : Runs{width, width / 2};
}

// The frequencies of a `base` form a geometric series, so a thread makes its own from these few.
template <bool kGeneral>
struct Factors {
  // For quick_angles.h: the rate of each chunk's first pair, and the ratio of each other pair's to
  // it. The factors of two keep both below 2^63.
  uint64_t twice_the_rate[kGeneral ? 1 : kNarrowestWarp];
  uint64_t half_the_ratio[kGeneral ? 1 : kWidestAccess / 2];
  // For angles.h, in radians.
  Extended of_first_chunk[kWidestAccess / 2];  // for each of its pairs
  Extended of_bit[kGeneral ? 30 : 5];  // what each set bit of a chunk's index multiplies them by
};

template <class Index>
struct Work {
  // The plan. The groups of operand i + 1 start at boundaries[i].
  Index boundaries[kMaxOperands - 1], inner, outer, all_inner, all_outer;
  int block_tokens, block_groups, pairs, batch_is_inner;
  Part<Index> parts[kMaxOperands];

  // The angles.
  Placing placing;
  Quick quick;
  int source, dtype, adjusts, transpose, scattered_tables;
  PerToken<Index> ids, offsets;
  Index axis_steps[kQuickAxes - 1];  // from the first axis of `ids` to each further one
  uint64_t rows;  // the positions that have angles in a table are those below this
  Array<Index> tables[2], inv_freq;  // cos and sin
  Index table_steps[2];              // from one position's row to the next
  Scalar cos_scale, sin_scale;

  // The norm and the cache.
  Scalar eps;
  PerToken<Index> slots;
  Index capacity, block_size;
  Divisor by_block_size;

  // For the kernels that choose these as they run.
  int has_rows, adjacent_in, adjacent_out, adjacent_tables, per_channel, tokens_first;
  int chunk_blocks, block_chunks;
  Blocks origin;  // the first block of this launch, for calls that take more than one

  int per_head;  // whether each head has its own angles

  // For packed sequences. `offsets.inner` then goes from sequence to sequence.
  char* cu_seqlens;
  uint32_t boundary_pitch, wide_boundaries;  // in bytes; whether they are int64
  uint32_t first_step;  // of the search: a power of kSearchWays, or 0 for one sequence
  Index tokens, group_threads;
  Index checking_peers, checking_threads;  // those that check boundaries: of a token, and of all

  Positions positions;
  Factors<sizeof(Index) == 8> factors;
};

// The argument of weight_grads.cu. A block's threads add up kBlockColumns of one weight's columns,
// each in kBlockShares parts.
struct WeightGrads {
  static constexpr int kBlockColumns = 8, kBlockShares = kMaxBlockThreads / kBlockColumns;

  struct Weight {
    const void* sums;  // [rows, width]
    void* grad;
    int rows, width;
    Dtype dtype;
  } weights[2];
};

}  // namespace rope::gpu
