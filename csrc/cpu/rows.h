// One head of one token, with its channels next to each other in memory.
#pragma once

#include "core/rotation.h"
#include "cpu/simd_portable.h"

namespace rope::cpu {
namespace {

// Where the members of pair j lie on the way in and on the way out.
template <bool kIn, bool kOut>
struct Pairing {
  static constexpr bool kAdjacentIn = kIn, kAdjacentOut = kOut;
};

// Steps through the pairs of a row in blocks, from the widest that S has down to single pairs.
template <class S, class T, class P>
struct Blocks {
  using R = Real<T>;
  using Tail = Portable<R, 1>;

  // Where T converts faster as even and odd elements, half-split rows are read that way too, two
  // vectors from each half at a time. arrange() gives per-pair arrays the same order.
  static constexpr bool kEvenOdd =
      S::template kPrefersPairs<T> && !P::kAdjacentIn && !P::kAdjacentOut;

  static ROPE_INLINE void arrange(R* values, int pairs) {
    if constexpr (kEvenOdd) {
      for (int j = 0; j + 2 * S::kLanes <= pairs; j += 2 * S::kLanes) {
        typename S::V even, odd;
        S::load_pairs(values + j, even, odd);
        S::store(values + j, even);
        S::store(values + j + S::kLanes, odd);
      }
    }
  }

  // The members of N vectors of pairs.
  template <class Simd, int N>
  struct Block {
    using With = Simd;
    static constexpr int kVectors = N, kPairs = N * Simd::kLanes;
    typename Simd::V a[N], b[N];

    template <bool kAdjacent>
    ROPE_INLINE void load(const T* row, int j, int pairs) {
      if constexpr (N == 2) {
        Simd::load_pairs(row + j, a[0], a[1]);
        Simd::load_pairs(row + pairs + j, b[0], b[1]);
      } else if constexpr (kAdjacent) {
        Simd::load_pairs(row + 2 * j, a[0], b[0]);
      } else {
        a[0] = Simd::load(row + j);
        b[0] = Simd::load(row + pairs + j);
      }
    }

    template <bool kAdjacent>
    ROPE_INLINE void store(T* row, int j, int pairs) const {
      if constexpr (N == 2) {
        Simd::store_pairs(row + j, a[0], a[1]);
        Simd::store_pairs(row + pairs + j, b[0], b[1]);
      } else if constexpr (kAdjacent) {
        Simd::store_pairs(row + 2 * j, a[0], b[0]);
      } else {
        Simd::store(row + j, a[0]);
        Simd::store(row + pairs + j, b[0]);
      }
    }
  };

  // Calls `visit` with an empty block and its first pair, for blocks that cover the pairs.
  template <class Visitor>
  static ROPE_INLINE void for_each(int pairs, Visitor visit) {
    int j = 0;
    if constexpr (kEvenOdd) {
      for (; j + 2 * S::kLanes <= pairs; j += 2 * S::kLanes) visit(Block<S, 2>{}, j);
    }
    for (; j + S::kLanes <= pairs; j += S::kLanes) visit(Block<S, 1>{}, j);
    for (; j < pairs; ++j) visit(Block<Tail, 1>{}, j);
  }
};

// A token's coefficients: an array over the pairs for each of the four.
template <class R>
using CoefficientRow = Coefficients<const R*>;

template <class Block, class R>
ROPE_INLINE void rotate_block(Block& x, const CoefficientRow<R>& k, int j) {
  using Simd = typename Block::With;
  for (int v = 0; v < Block::kVectors; ++v, j += Simd::kLanes) {
    rotate(x.a[v], x.b[v],
           {Simd::load(k.cos_a + j), Simd::load(k.cos_b + j), Simd::load(k.sin_a + j),
            Simd::load(k.sin_b + j)});
  }
}

// `in` and `out` point at the first rotated channel, and may be equal.
template <class S, class T, class P>
ROPE_INLINE void rotate_row(const T* in, T* out, int pairs, const CoefficientRow<Real<T>> k) {
  Blocks<S, T, P>::for_each(pairs, [&](auto x, int j) __attribute__((always_inline)) {
    x.template load<P::kAdjacentIn>(in, j, pairs);
    rotate_block(x, k, j);
    x.template store<P::kAdjacentOut>(out, j, pairs);
  });
}

// A short copy, for which a call to memcpy would cost more than the bytes.
template <class T>
ROPE_INLINE void copy_run(const T* from, T* to, int count) {
  constexpr int kStep = 32 / sizeof(T);
  if (count < kStep) {
    for (int i = 0; i < count; ++i) std::memcpy(to + i, from + i, sizeof(T));
    return;
  }
  for (int i = 0; i < count - kStep; i += kStep) std::memcpy(to + i, from + i, 32);
  std::memcpy(to + count - kStep, from + count - kStep, 32);
}

}  // namespace
}  // namespace rope::cpu
