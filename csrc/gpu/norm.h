// What the norm's forward and backward kernels share.
#pragma once

#include "gpu/coefficients.h"

namespace rope::gpu {

// Replaces each value with its sum over an aligned group of `lanes` threads. Every thread of the
// block must come here, so the kernels that do have no early return.
template <class R, int N>
ROPE_DEVICE void sum_over_lanes(R (&values)[N], int lanes) {
  const int warp = ROPE_WARP_SIZE;
#pragma unroll 1
  for (int step = smaller(lanes, warp) / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += shuffle_xor(values[i], step);
  }
  if (lanes <= warp) return;

  __shared__ R by_warp[kMaxBlockThreads / 32][N];
  __syncthreads();  // the previous sums have been read
  if (threadIdx.x % warp == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) by_warp[threadIdx.x / warp][i] = values[i];
  }
  __syncthreads();
  const int first = (threadIdx.x & ~(lanes - 1)) / warp;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = 0;
#pragma unroll 1
  for (int w = first; w < first + lanes / warp; ++w) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += by_warp[w][i];
  }
}

// weight_offset + weight for a chunk's channels, or 1 where there is no weight.
template <class R, int W>
ROPE_DEVICE Pairs<R, W> weights_of(const Params& p, const Fusion& f, const Plan& plan,
                                   const Treatment& t, const Chunk<W>& chunk) {
  if (!t.weight.data || !chunk.exists) return Pairs<R, W>::all(1);
  R values[2 * W];
  with_dtype(t.weight_dtype, [&](auto element) ROPE_INLINE_LAMBDA {
    const auto* weight = static_cast<const decltype(element)*>(t.weight.data);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      read_run<W>(weight, t.weight.strides.channel, plan.vector_weights, chunk.in[i],
                  values + i * W);
    }
  });
#pragma unroll
  for (R& value : values) value += R(f.weight_offset);
  return Pairs<R, W>::of(values, p.adjacent_in);
}

template <class R, int W>
ROPE_DEVICE R sum_of_squares(const Pairs<R, W>& x) {
  R sum = 0;
#pragma unroll
  for (int i = 0; i < W; ++i) sum = multiply_add(x.b[i], x.b[i], multiply_add(x.a[i], x.a[i], sum));
  return sum;
}

template <class R>
ROPE_DEVICE R inverse_rms(const Fusion& f, R squares) {
  return inverse_sqrt(multiply_add(squares, R(f.inverse_head_dim), R(f.eps)));
}

}  // namespace rope::gpu
