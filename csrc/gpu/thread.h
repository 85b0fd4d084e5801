// What one thread owns: which token, heads and channels. plan.h gives the scheme.
#pragma once

#include "gpu/platform.h"
#include "gpu/work.h"

namespace rope::gpu {

template <class V>
using WorkOf = Work<typename V::Index>;
template <class V>
using PartOf = Part<typename V::Index>;

template <class E>
ROPE_DEVICE E* elements(char* data) {
  return reinterpret_cast<E*>(data);
}

// from + count * stride in one instruction, for a small count.
template <class E>
ROPE_DEVICE E* stepped(E* from, uint32_t count, uint32_t stride) {
  using Byte = std::conditional_t<std::is_const<E>::value, const char, char>;
  return reinterpret_cast<E*>(reinterpret_cast<Byte*>(from) +
                              wide_product(count * uint32_t(sizeof(E)), stride));
}

// Two vectors of a head. A rotated chunk holds as many pairs as a vector has elements.
//
// Chunk n of the N rotated ones has vectors n and n + N. Where the pairs are halves, those hold the
// partners. Adjacent pairs need no partner, but each access of a warp is then contiguous. Only
// single elements, and pairs that are adjacent on one side alone, need vectors 2n and 2n + 1.
template <class V>
struct Chunk {
  static constexpr int W = V::kWidth, kRun = (W + 1) / 2;
  bool exists;  // if not, it only rounds a head up to a power of two, and repeats the last chunk
  bool rotated;
  bool whole;         // false when an odd number of vectors leaves this chunk only its first
  int index;          // among the rotated chunks. The others borrow the first one's pairs
  int runs[2];        // the first pair of each run
  int in[2], out[2];  // its vectors

  ROPE_DEVICE Chunk(const WorkOf<V>& w, const Channels& c, int lane, bool may_be_spare) {
    const int n = may_be_spare ? smaller(lane, c.chunks - 1) : lane;
    exists = n == lane;
    rotated = n < c.rotated_chunks;
    index = rotated ? n : 0;
    const int first =
        rotated ? n : n + (V::kGeneral ? c.rotated_vectors - c.rotated_chunks : c.rotated_chunks);
    const int second = first + (rotated ? c.rotated_chunks : c.copied_chunks);
    whole = !V::kGeneral || second < (rotated ? c.rotated_vectors : c.vectors);

    const bool adjacent_in = V::adjacent_in(w), adjacent_out = V::adjacent_out(w);
    const auto vector = [&](int i, bool adjacent) ROPE_INLINE_LAMBDA {
      const bool neighbours = rotated && adjacent && (W == 1 || adjacent_in != adjacent_out);
      const unsigned v = c.start + (neighbours ? 2 * n + i : i && whole ? second : first);
      return int(smaller(v, v - c.vectors));  // modulo c.vectors: a negative difference is huge
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) in[i] = vector(i, adjacent_in), out[i] = vector(i, adjacent_out);

    const Runs spacing = runs_of(W, adjacent_in && adjacent_out, c.rotated_chunks);
    runs[0] = index * spacing.pitch;
    runs[1] = runs[0] + (whole && (rotated || !V::kGeneral) ? spacing.gap : 0);
  }

  ROPE_DEVICE int pair(int i) const { return (i < kRun ? runs[0] : runs[1]) + i % kRun; }
};

// The kinds of block that plan.h describes, besides the plain one.
struct MaySpread {};
struct BlockForEachToken {};

template <class V>
struct Thread {
  using Index = typename V::Index;
  int operand, chunk;
  Index inner, outer;
  Index group;  // counted through all operands
  Index head;   // counted within its own
  int heads;    // how many it has from `head` on

  ROPE_DEVICE explicit Thread(const WorkOf<V>& w) {
    enter_block(w);
    inner += inner_in_block(w);
    operand = operand_of(w, kMaxRotated);
    take_heads(w, group - w.parts[operand].first_group);
  }

  ROPE_DEVICE Thread(const WorkOf<V>& w, MaySpread) {
    enter_block(w);
    // This is 0. Where ptxas can tell that a whole block has one operand, it keeps that operand's
    // arguments in uniform registers, and takes 30 more instructions to move them about.
    group += threadIdx.z;
    operand = operand_of(w, kMaxOperands);
    const PartOf<V>& part = w.parts[operand];
    const bool spreads = V::kWidth == kSpreadWidth;
    const int turn_bits = spreads ? part.turn_bits : 0,
              spread_bits = spreads ? part.spread_bits : 0;
    const Index block = group - part.first_group, own_group = block >> turn_bits;
    const unsigned turn = unsigned(block - (own_group << turn_bits));
    const unsigned row = turn * w.block_tokens + inner_in_block(w), token = row >> spread_bits;
    inner += token;
    chunk += int(row - (token << spread_bits)) * w.block_chunks;
    take_heads(w, own_group);
  }

  // A thread that only fills up a warp or a block has 0 heads, or a negative number.
  ROPE_DEVICE Thread(const WorkOf<V>& w, BlockForEachToken)
      : chunk(int(threadIdx.x)),
        inner(Index(w.origin.inner + blockIdx.y)),
        outer(Index((V::kGeneral ? w.origin.outer : 0) + blockIdx.z)) {
    group = blockIdx.x * w.block_groups + threadIdx.y;  // too few to split a launch
    operand = operand_of(w, kMaxRotated);
    const PartOf<V>& part = w.parts[operand];
    take_heads(w, group - part.first_group);
    if (chunk >= part.channels.chunks) heads = 0;
    if (heads <= 0) head = 0;
  }

  // Its block's place along the inner axis.
  ROPE_DEVICE static Index block_inner(const WorkOf<V>& w) {
    return Index((V::kGeneral ? w.origin.inner : 0) + blockIdx.y);
  }

  ROPE_DEVICE static unsigned inner_in_block(const WorkOf<V>& w) {
    return swapped(w) ? threadIdx.x : threadIdx.y;
  }

  // False in the part of the last block that lies past the last token.
  ROPE_DEVICE bool has_token(const WorkOf<V>& w) const { return inner < w.inner; }
  ROPE_DEVICE Index batch(const WorkOf<V>& w) const { return w.batch_is_inner ? inner : outer; }
  ROPE_DEVICE Index token(const WorkOf<V>& w) const { return w.batch_is_inner ? outer : inner; }

  ROPE_DEVICE Index offset_in(const Array<Index>& x) const {
    return outer * x.outer + head * x.head + inner * x.inner;
  }

  ROPE_DEVICE Index index_in(const PerToken<Index>& x) const {
    return outer * x.outer + inner * x.inner;
  }

  // Its number among the threads of its token. Those of an operand that is spread may repeat.
  ROPE_DEVICE Index peer(const WorkOf<V>& w) const { return group * w.group_threads + chunk; }

 private:
  ROPE_DEVICE static bool swapped(const WorkOf<V>& w) { return V::kWidth == 1 && w.tokens_first; }

  // Leaves `inner` at the block's first token.
  ROPE_DEVICE void enter_block(const WorkOf<V>& w) {
    const Blocks origin = V::kGeneral ? w.origin : Blocks{};
    chunk = int(swapped(w) ? threadIdx.y : threadIdx.x);
    inner = block_inner(w) * w.block_tokens;
    outer = Index(origin.outer + blockIdx.z);
    group = Index(origin.groups + blockIdx.x);
    if (V::kGeneral && w.chunk_blocks > 1) {
      chunk += int(group % w.chunk_blocks) * w.block_chunks;
      group /= w.chunk_blocks;
    }
  }

  ROPE_DEVICE int operand_of(const WorkOf<V>& w, int most) const {
    int found = 0;
#pragma unroll
    for (int i = 1; i < most; ++i) found = group >= w.boundaries[i - 1] ? i : found;
    return found;
  }

  ROPE_DEVICE void take_heads(const WorkOf<V>& w, Index own_group) {
    const PartOf<V>& part = w.parts[operand];
    head = own_group * part.group_heads;
    heads = int(smaller<std::make_signed_t<Index>>(part.group_heads, part.heads - head));
  }
};

}  // namespace rope::gpu
