// The norm across heads, the rotation and the cache write in one pass.
#include "gpu/across.h"
#include "gpu/cache.h"
#include "gpu/float8.h"
#include "gpu/kernels.h"

namespace rope::gpu {

template <class V>
__global__ void ROPE_REGISTERS(V::kGeneral ? 255 : 80)
    across_kernel(const ROPE_GRID_CONSTANT WorkOf<V> work) {
  const WorkOf<V>& w = without_a_copy(work);
  using R = typename V::R;
  constexpr int W = V::kWidth;
  using Loaded = Vectors<typename V::T, W>;
  const Thread<V> thread(w, BlockForEachToken{});
  const PartOf<V>& part = w.parts[thread.operand];
  const Chunk<V> first(w, part.channels, thread.chunk, true);
  const bool adjacent = V::adjacent_in(w);

  Loaded loaded[kHeldHeads], weights[kHeldHeads];
  const auto load = [&](const auto& array, const Thread<V>& batch, const Chunk<V>& chunk,
                        Loaded(&vectors)[kHeldHeads]) ROPE_INLINE_LAMBDA {
    const Heads<V, true> from(array, batch, chunk.in, chunk.whole);
    load_held(batch.heads,
              [&](int n, int head) ROPE_INLINE_LAMBDA { from.load(head, vectors[n]); });
  };
  wait_for_previous_kernel();
  if constexpr (!V::kGeneral) {
    load(part.in, thread, first, loaded);
    Thread<V> any_token = thread;
    any_token.inner = any_token.outer = 0;
    load(part.usual_weight, any_token, first, weights);
  }
  PendingRotation<V> pending(w, thread, first);
  Rotation<R, W> rotation;
  if (!V::kGeneral) rotation = pending.get(w, thread, first);

  const auto store_float8 = [&](const auto& out, const Thread<V>& batch, int n, Pairs<R, W> x)
                                ROPE_INLINE_LAMBDA {
                                  divide(x, scale_of(part, batch.head + n));
                                  out.store(n, as_float8<V>(x, adjacent, Storage(part.storage)));
                                };
  // For heads that are neither normalised nor rotated. `target` is the batch as the output sees it.
  const auto pass_on = [&](const Thread<V>& batch, const Thread<V>& target, const Chunk<V>& chunk,
                           bool to_float8) ROPE_INLINE_LAMBDA {
    const Heads<V> in(part.in, batch, chunk.in, chunk.whole);
    const Heads<V> out(part.out, target, chunk.in, chunk.whole);
#pragma unroll 1
    for (int n = 0; n < batch.heads; ++n) {
      Loaded x;
      in.load(n, x);
      to_float8 ? store_float8(out, batch, n, x.unpack(adjacent)) : out.store(n, x);
    }
  };

  // The whole block has one token, and so it leaves together or not at all.
  if (w.slots.bytes && is_skipped(w, {w.slots, thread}, pending.place)) {
    if (part.cached) return;
    return for_each_batch(w, thread, first,
                          [&](const auto& batch, const auto& chunk) ROPE_INLINE_LAMBDA {
                            pass_on(batch, batch, chunk, part.converts());
                          });
  }

  R squares[1] = {};
  Pairs<R, W> held[kHeldHeads];
  const auto hold = [&](int heads) ROPE_INLINE_LAMBDA {
#pragma unroll
    for (int n = 0; n < kHeldHeads; ++n) {
      held[n] = loaded[n].unpack(adjacent);
      multiply_add_if(n < heads, sum_of_squares(held[n]), R{1}, squares[0]);
    }
  };
  if constexpr (V::kGeneral) {
    for_each_batch(w, thread, first, [&](const auto& batch, const auto& chunk) ROPE_INLINE_LAMBDA {
      load(part.in, batch, chunk, loaded);
      hold(batch.heads);
    });
  } else {
    hold(thread.heads);
#pragma unroll
    for (int n = 0; n < kHeldHeads; ++n) {
      const Pairs<R, W> factors = weights[n].unpack(adjacent);
#pragma unroll
      for (int i = 0; i < W; ++i) {
        multiply_if(part.usual, factors.a[i], held[n].a[i]);
        multiply_if(part.usual, factors.b[i], held[n].b[i]);
      }
    }
  }
  sum_over_operand(w, part, squares);

  for_each_batch(w, thread, first, [&](const auto& batch, const auto& chunk) ROPE_INLINE_LAMBDA {
    // Only the usual case is worth a copy of the code for each head.
    if (!V::kGeneral && part.usual) {
      const Heads<V, true> out(part.out, batch, chunk.in, chunk.whole);
      rotation.follow(Pairs<R, W>::all(inverse_rms(w, squares[0], part.inverse_width)));
#pragma unroll
      for (int n = 0; n < kHeldHeads; ++n) {
        rotation.apply(held[n]);
        const Loaded y = Loaded::of(held[n], adjacent);
        if (n == 0 || n < batch.heads) out.store(n, y);
      }
      return;
    }
    Thread<V> target = batch;
    if (part.cached) target = at_slot(w, batch, {w.slots, batch});
    const bool rotates = pending.rotates(chunk), converts = part.converts();
    if (!part.normalised && !rotates && !converts) return pass_on(batch, target, chunk, false);
    // A specialised kernel reads its heads again, from the cache, which keeps the usual case lean.
    if (!V::kGeneral || !part.held) load(part.in, batch, chunk, loaded), hold(0);
    const Heads<V> out(part.out, target, chunk.in, chunk.whole);
    const R scale = inverse_rms(w, squares[0], part.inverse_width);
    for_each_held<false>(held, batch.heads, [&](int n, Pairs<R, W>& x) ROPE_INLINE_LAMBDA {
      if (V::kGeneral && rotates) update_rotation(w, batch, chunk, pending, n, rotation);
      if (part.normalised) {
        x.scale(scale);
        x.scale(weights_of(w, part, chunk, batch.head + n));
      }
      if (rotates) rotation.apply(x);
      converts ? store_float8(out, batch, n, x) : out.store(n, Loaded::of(x, adjacent));
    });
  });
}

const void* across_kernel_for(const Choice& choice) {
  return kernel_for<Operation::kAcross>(
      choice, [](auto variant) { return ROPE_KERNEL_HANDLE(across_kernel<decltype(variant)>); });
}

}  // namespace rope::gpu
