// How a call is divided among threads: a pure host function of shapes, strides and addresses.
//
// A thread owns one chunk of one token's channels, in a group of heads of one operand. A chunk is
// two vectors of `width` elements, which hold both members of each of its pairs. So in place is
// safe with no shared memory, and the coefficients are fetched once for the whole group.
#pragma once

#include <algorithm>

#include "core/fusion.h"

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
  bool vector_tables, vector_weights;
  int lanes;  // neighbouring threads that add up a head for its norm: a power of two
  int group_heads;
  int64_t group_ends[kMaxOperands];  // the groups of q, k and v form one range
  Box box;
  int order[kAxes];  // from the axis along which neighbouring threads differ
  int block_threads;

  ROPE_INLINE int64_t first_group(int operand) const {
    return operand ? group_ends[operand - 1] : 0;
  }
  ROPE_INLINE int64_t groups(int operand) const {
    return group_ends[operand] - first_group(operand);
  }
};

ROPE_INLINE int rotated_chunks(int pairs, int width) { return (pairs + width - 1) / width; }

ROPE_INLINE int copied_chunks(int head_dim, int pairs, int width) {
  return (head_dim - 2 * pairs + 2 * width - 1) / (2 * width);
}

// Whether every row can be accessed in vectors of `width` elements.
inline bool is_aligned(const void* data, const Strides& s, int element_bytes, int width) {
  const uint64_t strides = uint64_t(s.batch | s.token | s.head) * element_bytes;
  const uint64_t bytes = std::min(width * element_bytes, kWidestAccess);
  return s.channel == 1 && ((reinterpret_cast<uintptr_t>(data) | strides) & (bytes - 1)) == 0;
}

// Whether a vector can be moved whole, and never straddles two kinds of channel.
inline bool fits(const Params& p, const Fusion* f, int width) {
  const int half = p.adjacent_in && p.adjacent_out ? 2 * p.pairs : p.pairs;
  const int size = size_of(p.dtype);
  for (int i = 0; i < p.operand_count; ++i) {
    const Operand& x = p.operands[i];
    const Treatment t = treatment_of(p, f, i);
    if (((half | p.rotary_start | (p.inplace ? 0 : t.head_dim)) & (width - 1)) ||
        !is_aligned(x.in, x.in_strides, size, width) ||
        !is_aligned(x.out, x.out_strides, t.storage == Storage::kSame ? size : 1, width) ||
        (t.grad && !is_aligned(t.grad, t.grad_strides, size, width))) {
      return false;
    }
  }
  return true;
}

// Tables and weights that cannot be read in vectors do not narrow the accesses to the tensors.
inline void choose_widths(const Params& p, const Fusion* f, Plan& plan) {
  // The fused kernels are large, so they are compiled for the widest and the narrowest only.
  plan.width = kWidestAccess / size_of(p.dtype);
  while (plan.width > 1 && !fits(p, f, plan.width)) plan.width = f ? 1 : plan.width / 2;

  const Angles& a = p.angles;
  const bool in_runs = p.adjacent_in && p.adjacent_out && !a.per_channel;
  const int run = in_runs ? (plan.width + 1) / 2 : plan.width;
  plan.vector_tables = is_aligned(a.cos.data, a.cos.strides, size_of(a.dtype), run) &&
                       is_aligned(a.sin.data, a.sin.strides, size_of(a.dtype), run);
  plan.vector_weights = f && std::all_of(f->of, f->of + p.operand_count, [&](const Treatment& t) {
                          return !t.weight.data || is_aligned(t.weight.data, t.weight.strides,
                                                              size_of(t.weight_dtype), plan.width);
                        });
}

inline void choose_chunks(const Params& p, const Fusion* f, Plan& plan) {
  int most = 0;
  plan.lanes = 1;
  for (int i = 0; i < p.operand_count; ++i) {
    const Treatment t = treatment_of(p, f, i);
    const int pairs = t.rotated ? p.pairs : 0;
    const int chunks = rotated_chunks(pairs, plan.width) +
                       (p.inplace ? 0 : copied_chunks(t.head_dim, pairs, plan.width));
    most = std::max(most, chunks);
    while (t.normalised && plan.lanes < chunks) plan.lanes *= 2;
  }
  static_assert(kMaxNormHeadDim / 2 <= kMaxBlockThreads, "a head's lanes must share a block");
  plan.box.extents[kChunk] = ceil_div(most, plan.lanes) * plan.lanes;
}

// Heads are grouped only once there are threads to fill the chip, so one token still spreads out.
inline void choose_groups(const Params& p, const Fusion* f, int multiprocessors, Plan& plan) {
  const int64_t ungrouped = p.batch * p.tokens * p.heads() * plan.box.extents[kChunk];
  const int64_t enough = int64_t{multiprocessors} * 1024;
  // Computed angles cost more than a table's, and are shared among more heads.
  const int most = p.angles.per_head() ? 1 : (p.angles.computed() && !f ? 2 : 1) * kHeadsInFlight;
  plan.group_heads = 1;
  while (plan.group_heads < most && ungrouped >= enough * plan.group_heads) plan.group_heads *= 2;
  plan.block_threads = std::max(ungrouped >= enough ? 128 : 64, plan.lanes);

  int64_t groups = 0;
  for (int i = 0; i < kMaxOperands; ++i) {
    if (i < p.operand_count) groups += ceil_div(p.operands[i].heads, plan.group_heads);
    plan.group_ends[i] = groups;
  }
  plan.box.extents[kGroup] = groups;
}

// In the norm's backward pass a thread strides through many tokens and keeps the weight's gradient
// in registers. These threads for each multiprocessor bound the partial sums that are left over.
inline void choose_tokens(const Params& p, const Fusion* f, int multiprocessors, Plan& plan) {
  int64_t* extents = plan.box.extents;
  extents[kToken] = p.tokens;
  extents[kBatch] = p.batch;
  if (f && f->backward) {
    const int64_t at_once =
        std::max<int64_t>(multiprocessors * 768 / (extents[kChunk] * extents[kGroup]), 2);
    extents[kToken] = std::min(p.tokens, at_once);
    extents[kBatch] = std::min(p.batch, at_once / extents[kToken]);
  }
}

// Neighbouring threads follow the smallest stride, except that the groups of a token stay together
// and so share its row of the tables in cache.
inline void order_axes(const Params& p, Plan& plan) {
  const Strides& s = p.operands[0].out_strides;
  const int inner = p.batch_is_inner() ? kBatch : kToken;
  const int64_t inner_stride = inner == kBatch ? s.batch : s.token;
  const bool channels_first = plan.lanes > 1 || inner_stride == 0 || s.channel <= inner_stride;
  plan.order[0] = channels_first ? kChunk : inner;
  plan.order[1] = channels_first ? kGroup : kChunk;
  plan.order[2] = channels_first ? inner : kGroup;
  plan.order[3] = inner == kBatch ? kToken : kBatch;
}

// `f` is null for the plain rotation.
inline Plan make_plan(const Params& p, const Fusion* f, int multiprocessors) {
  Plan plan{};
  choose_widths(p, f, plan);
  choose_chunks(p, f, plan);
  choose_groups(p, f, multiprocessors, plan);
  choose_tokens(p, f, multiprocessors, plan);
  order_axes(p, plan);
  return plan;
}

// Calls `launch` with grids that cover the box. There is more than one only beyond `max_threads`,
// which keeps a thread's index arithmetic in 32 bits. The chunks of a head stay in one launch.
template <class Launch>
void for_each_grid(const Plan& plan, Box box, int64_t max_threads, Launch launch) {
  int64_t threads = 1;
  for (int64_t extent : box.extents) threads *= extent;
  const auto longest =
      std::max_element(box.extents + kChunk + 1, box.extents + kAxes) - box.extents;
  if (threads > max_threads && box.extents[longest] > 1) {
    Box rest = box;
    box.extents[longest] /= 2;
    rest.origins[longest] += box.extents[longest];
    rest.extents[longest] -= box.extents[longest];
    for_each_grid(plan, box, max_threads, launch);
    for_each_grid(plan, rest, max_threads, launch);
  } else {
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
