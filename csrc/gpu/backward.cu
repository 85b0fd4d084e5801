// The backward pass of norm and rotation. With n = x / rms(x), and g the incoming gradient once it
// has been through the transposed rotation:
//   dweight += g n
//   dx = (g weight - n mean(g weight n)) / rms(x)
//
// A thread keeps its chunk and heads while it strides through the tokens, and ends by writing its
// own share of dweight. With no atomics, the result is the same on every run.
#include "gpu/kernels.h"
#include "gpu/norm.h"

namespace rope::gpu {

template <class T, int W>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    backward_kernel(const ROPE_GRID_CONSTANT Params p, const ROPE_GRID_CONSTANT Fusion f,
                    const ROPE_GRID_CONSTANT Plan plan, const ROPE_GRID_CONSTANT Grid grid) {
  using R = Real<T>;
  const Rows origin = rows_of(p, plan, grid);
  const Operand& x = p.operands[origin.operand];
  const Treatment& t = f.of[origin.operand];
  const Chunk<W> chunk = chunk_of<W>(p, grid, p.head_dim, p.pairs);
  const Pairs<R, W> weights = weights_of<R>(p, f, plan, t, chunk);
  Pairs<R, W> weight_sums = Pairs<R, W>::all(0);

  const auto do_token = [&](const Rows& rows) ROPE_INLINE_LAMBDA {
    Vectors<T, W> inputs[kHeadsInFlight] = {}, grads[kHeadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      if (i >= rows.count) break;
      inputs[i].load(
          rows.first_in(static_cast<const T*>(x.in), x.in_strides) + i * x.in_strides.head,
          x.in_strides.channel, chunk.in, chunk.whole);
      grads[i].load(
          rows.first_in(static_cast<const T*>(t.grad), t.grad_strides) + i * t.grad_strides.head,
          t.grad_strides.channel, chunk.in, chunk.whole);
    }
    const bool rotates = rows.count > 0 && chunk.rotated && !is_padding(p.positions, rows.token);
    Rotation<R, W> rotation{};
    if (rotates) rotation = rotation_of<R>(p, plan, rows, chunk);

#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      if (i >= plan.group_heads) break;  // the same for every thread
      const Pairs<R, W> in = inputs[i].unpack(p.adjacent_in);
      Pairs<R, W> g = grads[i].unpack(p.adjacent_in);
      if (rotates) rotation.apply(g);
      R sums[2] = {sum_of_squares(in), 0};
#pragma unroll
      for (int j = 0; j < W; ++j) {
        sums[1] = multiply_add(g.a[j] * in.a[j], weights.a[j], sums[1]);
        sums[1] = multiply_add(g.b[j] * in.b[j], weights.b[j], sums[1]);
      }
      sum_over_lanes(sums, plan.lanes);
      if (i >= rows.count) continue;

      const R scale = inverse_rms(f, sums[0]);
      const R mean = sums[1] * scale * R(f.inverse_head_dim);
      const auto finish = [&](R value, R& grad, R weight, R& weight_sum) ROPE_INLINE_LAMBDA {
        const R normalised = value * scale;
        weight_sum = multiply_add(grad, normalised, weight_sum);
        grad = multiply_add(-normalised, mean, grad * weight) * scale;
      };
#pragma unroll
      for (int j = 0; j < W; ++j) {
        finish(in.a[j], g.a[j], weights.a[j], weight_sums.a[j]);
        finish(in.b[j], g.b[j], weights.b[j], weight_sums.b[j]);
      }
      grads[i].pack(g, p.adjacent_in);
      grads[i].store(rows.first_in(static_cast<T*>(x.out), x.out_strides) + i * x.out_strides.head,
                     x.out_strides.channel, chunk.in, chunk.whole);
    }
  };

  // Every thread takes the same number of turns, with no heads in those past its last token.
  const int64_t batch_step = plan.box.extents[kBatch], token_step = plan.box.extents[kToken];
#pragma unroll 1
  for (int64_t batch = 0; batch < p.batch; batch += batch_step) {
#pragma unroll 1
    for (int64_t token = 0; token < p.tokens; token += token_step) {
      Rows rows = origin;
      rows.batch += batch;
      rows.token += token;
      if (!chunk.exists || rows.batch >= p.batch || rows.token >= p.tokens) rows.count = 0;
      do_token(rows);
    }
  }

  if (!t.weight_sums || !chunk.exists || origin.count == 0) return;
  const int64_t row =
      (origin.batch * token_step + origin.token) * plan.groups(origin.operand) + origin.group;
  Vectors<R, W> share;
  share.pack(weight_sums, p.adjacent_in);
  share.store(static_cast<R*>(t.weight_sums) + row * p.head_dim, 1, chunk.in, chunk.whole);
}

FusedKernel* backward_kernel_for(Dtype dtype, int width) {
  return choose_kernel<FusedKernel, Widths::kWidestAndNarrowest>(
      dtype, width,
      [](auto element, auto w) { return backward_kernel<decltype(element), decltype(w)::value>; });
}

}  // namespace rope::gpu
