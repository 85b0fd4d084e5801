// What one thread owns: which heads, which channels, and how those channels pair up.
#pragma once

#include "core/rotation.h"
#include "gpu/packet.h"

namespace rope::gpu {

// A run of heads of one token of one operand.
struct Rows {
  int operand, count;
  int64_t batch, token, group, head;

  template <class T>
  ROPE_DEVICE T* first_in(T* data, const Strides& strides) const {
    return data + strides.row(batch, token, head);
  }
};

ROPE_DEVICE uint32_t thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A thread past the end of the grid wraps round to rows that exist, and has no heads in them.
ROPE_DEVICE Rows rows_of(const Params& p, const Plan& plan, const Grid& grid) {
  const uint32_t thread = thread_index();
  const int64_t in_range = grid.axes[kGroup].of(thread);
  const int operand = (in_range >= plan.group_ends[0]) + (in_range >= plan.group_ends[1]);
  const int64_t group = in_range - plan.first_group(operand), head = group * plan.group_heads;
  const int64_t count = smaller<int64_t>(plan.group_heads, p.operands[operand].heads - head);
  return {operand,
          thread < grid.threads ? int(count) : 0,
          grid.axes[kBatch].of(thread),
          grid.axes[kToken].of(thread),
          group,
          head};
}

// Two vectors of W channels. A rotated chunk holds W pairs, as two runs of W/2.
template <int W>
struct Chunk {
  bool exists;  // false for the lanes that round a head up to a power of two
  bool rotated;
  bool whole;         // false when an odd number of vectors leaves this chunk only its first
  int runs[2];        // the first pair of each run
  int in[2], out[2];  // the first channel of each vector

  ROPE_DEVICE int pair(int i) const {
    return W == 1 ? runs[0] : runs[2 * i / W] + i % ((W + 1) / 2);
  }

  // Where vector `i` starts, counted from rotary_start, in a row with the given pairing.
  ROPE_DEVICE int channel(int i, bool adjacent, int pairs) const {
    if (!adjacent) return runs[0] + i * pairs;
    return W == 1 ? 2 * runs[0] + i : 2 * runs[i];
  }
};

template <int W>
ROPE_DEVICE Chunk<W> chunk_of(const Params& p, const Grid& grid, int head_dim, int pairs) {
  const int index = int(grid.axes[kChunk].of(thread_index()));
  const int rotated = rotated_chunks(pairs, W), copied = copied_chunks(head_dim, pairs, W);
  Chunk<W> chunk{};
  chunk.exists = index < rotated + copied;
  chunk.rotated = index < rotated;
  if (chunk.rotated) {
    // With adjacent pairs a vector needs no partner. Taking the second from the far half of the row
    // keeps each access of a warp contiguous.
    const bool spread = W > 1 && p.adjacent_in && p.adjacent_out;
    chunk.runs[0] = index * (spread ? W / 2 : W);
    chunk.runs[1] = chunk.runs[0] + (spread ? rotated : 1) * (W / 2);
    chunk.whole = chunk.runs[1] < p.pairs;
    if (!chunk.whole) chunk.runs[1] = chunk.runs[0];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      chunk.in[i] = p.rotary_start + chunk.channel(i, p.adjacent_in, p.pairs);
      chunk.out[i] = p.rotary_start + chunk.channel(i, p.adjacent_out, p.pairs);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int nth = (index - rotated + i * copied) * W;  // among the channels that are copied
      chunk.in[i] = chunk.out[i] = nth < p.rotary_start ? nth : nth + 2 * pairs;
    }
    chunk.whole = chunk.in[1] < head_dim;
    if (!chunk.whole) chunk.in[1] = chunk.in[0];
  }
  return chunk;
}

// A chunk's 2W values, as the first and the second members of its W pairs.
template <class R, int W>
struct Pairs {
  R a[W], b[W];

  // From values in the order of memory.
  ROPE_DEVICE static Pairs of(const R (&values)[2 * W], bool adjacent) {
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < W; ++i) {
      pairs.a[i] = adjacent ? +values[2 * i] : +values[i];
      pairs.b[i] = adjacent ? +values[2 * i + 1] : +values[W + i];
    }
    return pairs;
  }

  ROPE_DEVICE static Pairs all(R value) {
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < W; ++i) pairs.a[i] = pairs.b[i] = value;
    return pairs;
  }

  ROPE_DEVICE void scale(R factor) {
#pragma unroll
    for (int i = 0; i < W; ++i) {
      a[i] *= factor;
      b[i] *= factor;
    }
  }

  // Value `i` in the order of memory.
  ROPE_DEVICE R value(int i, bool adjacent) const {
    const R side_by_side = i % 2 ? b[i / 2] : a[i / 2];
    const R in_halves = i < W ? a[i % W] : b[i % W];
    return adjacent ? side_by_side : in_halves;
  }
};

// A chunk of one head, as it lies in memory.
template <class T, int W>
struct Vectors {
  using R = Real<T>;
  Packet<T, W> packets[2];

  // Vectors exist only where the channel stride is 1, so only single elements need it.
  ROPE_DEVICE static int64_t offset(int channel, int64_t stride) {
    return W == 1 ? channel * stride : channel;
  }

  ROPE_DEVICE void load(const T* row, int64_t stride, const int (&channels)[2], bool whole) {
    packets[0].load(row + offset(channels[0], stride));
    packets[1] = {};
    if (whole) packets[1].load(row + offset(channels[1], stride));
  }

  ROPE_DEVICE void store(T* row, int64_t stride, const int (&channels)[2], bool whole) const {
    packets[0].store(row + offset(channels[0], stride));
    if (whole) packets[1].store(row + offset(channels[1], stride));
  }

  ROPE_DEVICE Pairs<R, W> unpack(bool adjacent) const {
    R values[2 * W];
#pragma unroll
    for (int i = 0; i < 2 * W; ++i) values[i] = packets[i / W][i % W];
    return Pairs<R, W>::of(values, adjacent);
  }

  ROPE_DEVICE void pack(const Pairs<R, W>& pairs, bool adjacent) {
    R values[2 * W];
#pragma unroll
    for (int i = 0; i < 2 * W; ++i) values[i] = pairs.value(i, adjacent);
    packets[0].assign(values);
    packets[1].assign(values + W);
  }
};

}  // namespace rope::gpu
