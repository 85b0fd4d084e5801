// The backward pass of norm and rotation. norm.h has the formulas.
//
// A thread keeps its chunk and heads while it strides through the tokens. Each block ends by
// writing its share of dweight as one row, and weight_grads.cu adds up the rows.
#include "gpu/kernels.h"
#include "gpu/norm.h"
#include "gpu/weights.h"

namespace rope::gpu {

// A thread's heads of one token. A thread that is not `active` only takes part in the sums.
template <class V, class R = typename V::R, int W = V::kWidth>
ROPE_DEVICE void backward_of_token(const WorkOf<V>& w, const Thread<V>& thread,
                                   const Chunk<V>& chunk, bool active, const Pairs<R, W>& weights,
                                   Pairs<R, W>& weight_sums) {
  struct Loaded {
    Vectors<typename V::T, W> input, grad;
  };
  const PartOf<V>& part = w.parts[thread.operand];
  const bool adjacent = V::adjacent_in(w);
  const Heads<V> inputs(part.in, thread, chunk.in, chunk.whole);
  const Heads<V> grads(part.grad, thread, chunk.in, chunk.whole);
  const auto load = [&](int head, Loaded& buffer) ROPE_INLINE_LAMBDA {
    inputs.load(head, buffer.input);
    grads.load(head, buffer.grad);
  };
  Loaded buffers[1];
  start_loads(buffers, thread.heads, load);

  PendingRotation<V> pending(w, thread, chunk);
  const Rotation<R, W> rotation = pending.template get<true>(w, thread, chunk);
  const bool rotates = pending.rotates(chunk);
  for_each_head(buffers, thread.heads, load,
                [&](int head, const Loaded& loaded) ROPE_INLINE_LAMBDA {
                  const Pairs<R, W> in = loaded.input.unpack(adjacent);
                  Pairs<R, W> g = loaded.grad.unpack(adjacent);
                  rotation.apply(g, rotates);
                  R sums[2];
                  backward_terms(in, g, weights, sums[0], sums[1]);
                  sum_over_lanes<V>(sums, w.parts[0].lanes, active);
                  if (!active) return;

                  const R scale = inverse_rms(w, sums[0], w.parts[0].inverse_width);
                  const R mean = sums[1] * scale * w.parts[0].inverse_width.template as<R>();
                  finish_backward(in, g, weights, scale, mean, weight_sums);
                  const Heads<V> out(part.out, thread, chunk.in, chunk.whole);
                  out.store(head, Vectors<typename V::T, W>::of(g, adjacent));
                });
}

// Adds up the sums of the block's tokens, always in the same order.
template <class V, class R = typename V::R, int W = V::kWidth>
ROPE_DEVICE void store_row(const WorkOf<V>& w, const Thread<V>& thread, const Chunk<V>& chunk,
                           const Pairs<R, W>& sums) {
  __shared__ Packet<R, W> by_token[2 * kMaxBlockThreads];
  const PartOf<V>& part = w.parts[thread.operand];
  const int vectors = part.channels.vectors, width = vectors * W;
  const int token = int(thread.inner_in_block(w));
  const auto own = Vectors<R, W>::of(sums, V::adjacent_in(w));
  if (chunk.exists) by_token[token * vectors + chunk.in[0]] = own.packets[0];
  if (chunk.exists && chunk.whole) by_token[token * vectors + chunk.in[1]] = own.packets[1];
  __syncthreads();
  const auto& rows = part.weight_sums;
  R* row =
      elements<R>(rows.data) + (thread.outer * rows.outer + thread.block_inner(w) * rows.inner +
                                (thread.group - part.first_group) * rows.head) *
                                   W;
#pragma unroll 1
  for (int channel = token * w.block_chunks + thread.chunk; channel < width;
       channel += w.block_tokens * w.block_chunks) {
    R total = 0;
#pragma unroll 4
    for (int i = 0; i < w.block_tokens; ++i) {
      total += reinterpret_cast<const R*>(by_token)[i * width + channel];
    }
    store_one(row + channel, total);
  }
}

template <class V>
__global__ void ROPE_REGISTERS(backward_registers(Operation::kBackward, V::kGeneral))
    backward_kernel(const ROPE_GRID_CONSTANT WorkOf<V> work) {
  const WorkOf<V>& w = without_a_copy(work);
  using R = typename V::R;
  using Index = typename V::Index;
  constexpr int W = V::kWidth;
  const Thread<V> first(w);
  const PartOf<V>& part = w.parts[first.operand];
  const Chunk<V> chunk(w, w.parts[0].channels, first.chunk, true);
  wait_for_previous_kernel();
  const Pairs<R, W> weights = weights_of(w, part, chunk);
  Pairs<R, W> weight_sums = Pairs<R, W>::all(0);

  // The threads of a block take the same number of turns, so that they meet at every sum. One that
  // has run out of tokens repeats the last, and is not active.
  Thread<V> thread = first;
#pragma unroll 1
  for (; thread.outer < w.all_outer; thread.outer += w.outer) {
#pragma unroll 1
    for (Index start = first.block_inner(w) * w.block_tokens; start < w.all_inner;
         start += w.inner) {
      const Index inner = start + first.inner_in_block(w);
      thread.inner = smaller<Index>(inner, w.all_inner - 1);
      backward_of_token(w, thread, chunk, inner < w.all_inner && chunk.exists, weights,
                        weight_sums);
    }
  }
  if (part.weight_sums.data) store_row(w, first, chunk, weight_sums);
}

const void* backward_kernel_for(const Choice& choice) {
  return kernel_for<Operation::kBackward>(
      choice, [](auto variant) { return ROPE_KERNEL_HANDLE(backward_kernel<decltype(variant)>); });
}

}  // namespace rope::gpu
