// Norm, rotation, scaling and cache write in one pass. Each is optional for each operand.
#include "gpu/cache.h"
#include "gpu/float8.h"
#include "gpu/kernels.h"
#include "gpu/norm.h"
#include "gpu/weights.h"

namespace rope::gpu {

template <class V>
constexpr int kBuffers = fused_buffers(V::kFetch, sizeof(typename V::T), V::kWidth);

template <class V>
constexpr int fused_registers() {
  if (V::kGeneral) return 128;
  if (V::kWidth == 8 && V::kFetch == Fetch::kComputed && !kConvertsFloat8) return 128;
  return kBuffers<V> == 2 ? 80 : kBuffers<V> == 3 ? 96 : 128;
}

template <class V>
__global__ void ROPE_REGISTERS(fused_registers<V>())
    fused_kernel(const ROPE_GRID_CONSTANT WorkOf<V> work) {
  const WorkOf<V>& w = without_a_copy(work);
  using R = typename V::R;
  constexpr int W = V::kWidth;
  using Loaded = Vectors<typename V::T, W>;
  const Thread<V> thread(w, MaySpread{});
  if (!thread.has_token(w)) return;
  const PartOf<V>& part = w.parts[thread.operand];
  const Chunk<V> chunk(w, part.channels, thread.chunk, true);
  const bool adjacent = V::adjacent_in(w);

  const Heads<V> in(part.in, thread, chunk.in, chunk.whole);
  const auto load = [&](int head, Loaded& x) ROPE_INLINE_LAMBDA { in.load(head, x); };
  Loaded buffers[kBuffers<V>];
  wait_for_previous_kernel();
  start_loads(buffers, thread.heads, load);

  const PendingWeights<V> weights(part, chunk);
  const auto scales = scales_of<kBuffers<V>>(part, thread);
  const Entry slot(w.slots, thread);
  PendingRotation<V, W == 4 ? Early::kFrequencies : Early::kNone> pending(w, thread, chunk);
  const bool skipped = is_skipped(w, slot, pending.place);
  int passed_on_from = part.passed_on_from;
  if (skipped) {
    if (part.cached) return;
    passed_on_from = 0;
  }
  Thread<V> target = thread;
  if (part.cached) target = at_slot(w, thread, slot);
  const Heads<V> out(part.out, target, chunk.in, chunk.whole);

  // A group that goes to float8 fits the buffers, so all its heads are on their way by now.
  const auto scale_at = [&](int head) ROPE_INLINE_LAMBDA {
    float scale = scales.at[0];
#pragma unroll
    for (int n = 1; n < kBuffers<V>; ++n) scale = head == n ? scales.at[n] : scale;
    return scale;
  };
  const auto store_float8 = [&](int head, const Pairs<R, W>& pairs) ROPE_INLINE_LAMBDA {
    const auto bytes = as_float8<V>(pairs, adjacent, Storage(part.storage));
    if (chunk.exists) out.store(head, bytes);
  };
  const bool rotates = pending.rotates(chunk), converts = part.converts();
  if (thread.chunk >= passed_on_from) {
    if (converts) {
      for_each_held<false>(buffers, thread.heads, [&](int head, Loaded& x) ROPE_INLINE_LAMBDA {
        Pairs<R, W> pairs = x.unpack(adjacent);
        divide(pairs, scale_at(head));
        store_float8(head, pairs);
      });
      return;
    }
    return for_each_head(buffers, thread.heads, load, [&](int head, Loaded& x) ROPE_INLINE_LAMBDA {
      if (chunk.exists) out.store(head, x);
    });
  }

  Rotation<R, W> rotation = pending.template get<true>(w, thread, chunk);
  if (W <= 4 || part.normalised) {  // for narrow vectors, the branch costs more than it saves
    rotation.follow(weights.get(w, part, chunk));
  } else {  // this factor is 1. Given nothing to do here, ptxas copies all the coefficients first
    rotation.follow(Pairs<R, W>::all(part.weight_offset.template as<R>()));
  }
  // The norm's factor is applied last, so the rotation need not wait for the sum. With a constant
  // for `usual`, these have nothing to decide for each head.
  const auto norm_factor = [&](R sum, bool usual) ROPE_INLINE_LAMBDA {
    R squares[1] = {sum};
    sum_over_lanes<V>(squares, usual ? usual_lanes(W) : part.lanes, chunk.exists);
    return inverse_rms(w, squares[0], part.inverse_width);
  };
  const auto store_all = [&](bool usual) ROPE_INLINE_LAMBDA {
    for_each_head(buffers, thread.heads, load, [&](int head, Loaded& x) ROPE_INLINE_LAMBDA {
      const bool normalises = usual || part.normalised;
      if (normalises || rotates) {
        Pairs<R, W> pairs = x.unpack(adjacent);
        const R squares = normalises ? sum_of_squares(pairs) : 0;
        usual ? rotation.apply(pairs) : rotation.apply(pairs, rotates);
        if (normalises) pairs.scale(norm_factor(squares, usual));
        x = Loaded::of(pairs, adjacent);
      }
      if (chunk.exists) out.store(head, x);
    });
  };
  // Narrow vectors have few elements to spread a head's branches over, so they get a second loop.
  if (!V::kGeneral && W == 4 && part.usual) return store_all(true);
  if (!converts) return store_all(false);
  for_each_held<!V::kGeneral && W == 8>(
      buffers, thread.heads, [&](int head, Loaded& x) ROPE_INLINE_LAMBDA {
        Pairs<R, W> pairs = x.unpack(adjacent);
        const R squares = sum_of_squares(pairs);
        rotation.apply(pairs, rotates);
        if (part.normalised) {
          scale_quickly(pairs, norm_factor(squares, false), scale_at(head));
        } else {  // position 0 leaves values as they are, and their quotients may then be ties
          divide(pairs, scale_at(head));
        }
        store_float8(head, pairs);
      });
}

const void* fused_kernel_for(const Choice& choice) {
  return kernel_for<Operation::kFused>(
      choice, [](auto variant) { return ROPE_KERNEL_HANDLE(fused_kernel<decltype(variant)>); });
}

}  // namespace rope::gpu
