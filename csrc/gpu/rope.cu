// The rotation of q, k and v, forward and backward.
#include "gpu/coefficients.h"
#include "gpu/kernels.h"

namespace rope::gpu {

template <class T, int W>
__global__ void __launch_bounds__(kMaxBlockThreads, kMinBlocks)
    rope_kernel(const ROPE_GRID_CONSTANT Params p, const ROPE_GRID_CONSTANT Plan plan,
                const ROPE_GRID_CONSTANT Grid grid) {
  if (thread_index() >= grid.threads) return;
  const Rows rows = rows_of(p, plan, grid);
  const Chunk<W> chunk = chunk_of<W>(p, grid, p.head_dim, p.pairs);
  const Operand& x = p.operands[rows.operand];
  const T* in = rows.first_in(static_cast<const T*>(x.in), x.in_strides);
  T* out = rows.first_in(static_cast<T*>(x.out), x.out_strides);

  // `in` may be `out`, so the compiler moves no load above a store: the batching is explicit.
  Vectors<T, W> heads[kHeadsInFlight];
  const auto load = [&](int first) ROPE_INLINE_LAMBDA {
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      if (first + i >= rows.count) break;
      heads[i].load(in + (first + i) * x.in_strides.head, x.in_strides.channel, chunk.in,
                    chunk.whole);
    }
  };

  load(0);  // in flight while the position and the coefficients are fetched
  const bool rotates = chunk.rotated && !is_padding(p.positions, rows.token);
  Rotation<Real<T>, W> rotation{};
  if (rotates) rotation = rotation_of<Real<T>>(p, plan, rows, chunk);

#pragma unroll 1
  for (int first = 0; first < rows.count; first += kHeadsInFlight) {
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      if (first + i >= rows.count) break;
      if (rotates) {
        Pairs<Real<T>, W> pairs = heads[i].unpack(p.adjacent_in);
        rotation.apply(pairs);
        heads[i].pack(pairs, p.adjacent_out);
      }
      heads[i].store(out + (first + i) * x.out_strides.head, x.out_strides.channel, chunk.out,
                     chunk.whole);
    }
    load(first + kHeadsInFlight);
  }
}

RopeKernel* rope_kernel_for(Dtype dtype, int width) {
  return choose_kernel<RopeKernel, Widths::kAll>(dtype, width, [](auto element, auto w) {
    return rope_kernel<decltype(element), decltype(w)::value>;
  });
}

}  // namespace rope::gpu
