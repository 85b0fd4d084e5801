// The rotation of q, k and v, forward and backward.
#include "gpu/coefficients.h"
#include "gpu/kernels.h"

namespace rope::gpu {

template <class V>
constexpr int rope_registers() {
  if (V::kGeneral) return 128;
  if (V::kFetch == Fetch::kPairTables) return V::kOneSided ? 64 : kFewestRegisters;
  return V::kFetch == Fetch::kComputed && sizeof(typename V::T) == 4 ? 64 : 80;
}

template <class V>
__global__ void ROPE_REGISTERS(rope_registers<V>())
    rope_kernel(const ROPE_GRID_CONSTANT WorkOf<V> work) {
  const WorkOf<V>& w = without_a_copy(work);
  using Loaded = Vectors<typename V::T, V::kWidth>;
  const Thread<V> thread(w);
  const Channels& channels = w.parts[0].channels;  // those of the other operands are the same
  const Chunk<V> chunk(w, channels, thread.chunk, V::kGeneral);
  if (!thread.has_token(w)) return;
  const PartOf<V>& part = w.parts[thread.operand];

  const Heads<V> in(part.in, thread, chunk.in, chunk.whole);
  const auto load = [&](int head, Loaded& buffer) ROPE_INLINE_LAMBDA { in.load(head, buffer); };
  Loaded buffers[2];
  wait_for_previous_kernel();
  start_loads(buffers, thread.heads, load);

  PendingRotation<V, Early::kFrequencies> pending(w, thread, chunk);
  const auto rotation = pending.get(w, thread, chunk);
  if (!chunk.exists) return;
  const bool rotates = pending.rotates(chunk);
  const Heads<V> out(part.out, thread, chunk.out, chunk.whole);
  for_each_head(buffers, thread.heads, load, [&](int head, Loaded& buffer) ROPE_INLINE_LAMBDA {
    if (rotates) {
      auto pairs = buffer.unpack(V::adjacent_in(w));
      rotation.apply(pairs);
      buffer = Loaded::of(pairs, V::adjacent_out(w));
    }
    out.store(head, buffer);
  });
}

const void* rope_kernel_for(const Choice& choice) {
  return kernel_for<Operation::kRope>(
      choice, [](auto variant) { return ROPE_KERNEL_HANDLE(rope_kernel<decltype(variant)>); });
}

}  // namespace rope::gpu
