// How a call is divided among threads: a pure host function of shapes, strides and addresses.
//
// A thread owns one chunk of one token's channels, in a group of heads of one operand. A chunk is
// two vectors of `width` elements, which hold both members of each of its pairs. So in place is
// safe with no shared memory, and the coefficients are fetched once for the whole group.
#pragma once

#include <algorithm>

#include "core/params.h"

namespace rope::gpu {

constexpr int kWidestAccess = 16;  // bytes
constexpr int kMaxBlockThreads = 256;
// For __launch_bounds__: 128 registers a thread. Left to itself, ptxas spills to save a few.
constexpr int kMinBlocks = 2;
constexpr int kHeadsInFlight = 4;  // loaded before the first is stored

// Division of a number below 2^31 by a multiplication and a shift.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < value) ++shift;
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {value, uint32_t((excess << 32) / value + 1), shift};
  }

  ROPE_INLINE uint32_t divide(uint32_t n) const {
    return (uint32_t((uint64_t{n} * multiplier) >> 32) + n) >> shift;
  }
};

enum AxisName { kChunk, kGroup, kToken, kBatch, kAxes };

// One coordinate of a thread, as a digit of its index in the launch.
struct Axis {
  int64_t origin;
  Divisor pitch, extent;

  ROPE_INLINE int64_t of(uint32_t thread) const {
    const uint32_t steps = pitch.divide(thread);
    return origin + (steps - extent.divide(steps) * extent.value);
  }
};

// The threads of one launch.
struct Grid {
  Axis axes[kAxes];
  uint32_t threads;
};

// A part of the four axes.
struct Box {
  int64_t origins[kAxes], extents[kAxes];
};

struct Plan {
  int width;  // elements in a vector
  bool vector_tables;
  int rotated_chunks, copied_chunks;
  int group_heads;
  int64_t group_ends[kMaxOperands];  // the groups of q, k and v form one range
  Box box;
  int order[kAxes];  // from the axis along which neighbouring threads differ
  int block_threads;
};

// Whether every row starts on a multiple of `bytes` and runs on from there.
inline bool is_aligned(const void* data, const Strides& s, int element_bytes, int bytes) {
  const uint64_t strides = uint64_t(s.batch | s.token | s.head) * element_bytes;
  return s.channel == 1 && ((reinterpret_cast<uintptr_t>(data) | strides) & (bytes - 1)) == 0;
}

// Whether a vector of `width` elements can be moved whole, and never straddles two kinds of
// channel.
inline bool fits(const Params& p, int width) {
  const int half = p.adjacent_in && p.adjacent_out ? 2 * p.pairs : p.pairs;
  if ((half | p.rotary_start | (p.inplace ? 0 : p.head_dim)) & (width - 1)) return false;
  const int size = size_of(p.dtype);
  return std::all_of(p.operands, p.operands + p.operand_count, [&](const Operand& x) {
    return is_aligned(x.in, x.in_strides, size, width * size) &&
           is_aligned(x.out, x.out_strides, size, width * size);
  });
}

// Tables that cannot be read in vectors do not narrow the accesses to the tensors.
inline bool tables_fit(const Params& p, int width) {
  const Angles& a = p.angles;
  const int size = size_of(a.dtype);
  const int run = p.adjacent_in && p.adjacent_out && !a.per_channel ? (width + 1) / 2 : width;
  const int bytes = std::min(run * size, kWidestAccess);
  return is_aligned(a.cos.data, a.cos.strides, size, bytes) &&
         is_aligned(a.sin.data, a.sin.strides, size, bytes);
}

// Neighbouring threads follow the smallest stride, except that the groups of a token stay together
// and so share its row of the tables in cache.
inline void order_axes(const Params& p, Plan& plan) {
  const Strides& s = p.operands[0].out_strides;
  const bool batch_is_inner = p.tokens == 1 || (p.batch > 1 && s.batch < s.token);
  const int inner = batch_is_inner ? kBatch : kToken, outer = batch_is_inner ? kToken : kBatch;
  const int64_t inner_stride = batch_is_inner ? s.batch : s.token;
  const bool channels_first = inner_stride == 0 || s.channel <= inner_stride;
  plan.order[0] = channels_first ? kChunk : inner;
  plan.order[1] = channels_first ? kGroup : kChunk;
  plan.order[2] = channels_first ? inner : kGroup;
  plan.order[3] = outer;
}

inline Plan make_plan(const Params& p, int multiprocessors) {
  Plan plan{};
  plan.width = kWidestAccess / size_of(p.dtype);
  while (plan.width > 1 && !fits(p, plan.width)) plan.width /= 2;
  plan.vector_tables = !p.angles.computed() && tables_fit(p, plan.width);
  plan.rotated_chunks = int(ceil_div(p.pairs, plan.width));
  plan.copied_chunks = p.inplace ? 0 : int(ceil_div(p.head_dim - 2 * p.pairs, 2 * plan.width));
  const int64_t chunks = plan.rotated_chunks + plan.copied_chunks;

  // Heads are grouped only once there are threads to fill the chip, so one token still spreads out.
  // Computed angles cost more than a table's, and are shared among more heads.
  const int64_t ungrouped = p.batch * p.tokens * p.heads() * chunks;
  const int64_t enough = int64_t{multiprocessors} * 1024;
  const int most = p.angles.per_head() ? 1 : (p.angles.computed() ? 2 : 1) * kHeadsInFlight;
  plan.group_heads = 1;
  while (plan.group_heads < most && ungrouped >= enough * plan.group_heads) plan.group_heads *= 2;

  int64_t groups = 0;
  for (int i = 0; i < kMaxOperands; ++i) {
    if (i < p.operand_count) groups += ceil_div(p.operands[i].heads, plan.group_heads);
    plan.group_ends[i] = groups;
  }
  plan.box.extents[kChunk] = chunks;
  plan.box.extents[kGroup] = groups;
  plan.box.extents[kToken] = p.tokens;
  plan.box.extents[kBatch] = p.batch;
  order_axes(p, plan);
  plan.block_threads = ungrouped >= enough ? 128 : 64;
  return plan;
}

// Calls `launch` with grids that cover the box. There is more than one only beyond `max_threads`,
// which keeps a thread's index arithmetic in 32 bits.
template <class Launch>
void for_each_grid(const Plan& plan, Box box, int64_t max_threads, Launch launch) {
  int64_t threads = 1;
  for (int64_t extent : box.extents) threads *= extent;
  if (threads > max_threads) {
    const auto longest = std::max_element(box.extents, box.extents + kAxes) - box.extents;
    Box rest = box;
    box.extents[longest] /= 2;
    rest.origins[longest] += box.extents[longest];
    rest.extents[longest] -= box.extents[longest];
    for_each_grid(plan, box, max_threads, launch);
    for_each_grid(plan, rest, max_threads, launch);
  } else if (threads > 0) {
    Grid grid{{}, 1};
    for (int axis : plan.order) {
      const uint32_t extent = uint32_t(box.extents[axis]);
      grid.axes[axis] = {box.origins[axis], Divisor::of(grid.threads), Divisor::of(extent)};
      grid.threads *= extent;
    }
    launch(grid);
  }
}

}  // namespace rope::gpu
