// The backward pass of the norm across heads and the rotation. norm.h has the formulas.
//
// As in backward.cu, a block strides through the tokens, and writes its own share of dweight. A
// specialised kernel loads the next token while it adds up this one and finishes it.
#include "gpu/across.h"
#include "gpu/kernels.h"

namespace rope::gpu {

template <class V>
class AcrossBackward {
 public:
  ROPE_DEVICE explicit AcrossBackward(const WorkOf<V>& w)
      : w_(w),
        first_(w, BlockForEachToken{}),
        part_(w.parts[first_.operand]),
        chunk_(w, part_.channels, first_.chunk, true) {}

  ROPE_DEVICE void run() {
    if constexpr (!V::kGeneral) {
      load(first_, chunk_);
      pending_ = {w_, first_, chunk_};
      keep_weights();
    }
    Thread<V> thread = first_;
#pragma unroll 1
    for (int turn = 0; thread.outer < w_.all_outer; turn ^= 1) {
      Thread<V> next = thread;
      next.inner += w_.inner;
      if (next.inner >= w_.all_inner) next.inner = first_.inner, next.outer += w_.outer;
      do_token(thread, next, turn);
      thread.inner = next.inner, thread.outer = next.outer;
    }
    if (!holds_token() || first_.heads <= 0) return;
    for_each_held<true>(held_, first_.heads, [&](int n, const Held& held) ROPE_INLINE_LAMBDA {
      store_sums(first_, chunk_, n, held);
    });
  }

 private:
  using R = typename V::R;
  static constexpr int W = V::kWidth;
  using Loaded = Vectors<typename V::T, W>;

  struct Incoming {
    Loaded input, grad;
  };

  struct Held {
    Loaded input;
    Pairs<R, W> grad, weight_sums;
  };

  const WorkOf<V>& w_;
  const Thread<V> first_;  // at the block's first token
  const PartOf<V>& part_;
  const Chunk<V> chunk_;
  Incoming incoming_[kHeldHeads] = {};
  PendingRotation<V, Early::kAll> pending_;
  Held held_[kHeldHeads] = {};

  ROPE_DEVICE bool adjacent() const { return V::adjacent_in(w_); }
  ROPE_DEVICE bool holds_token() const { return !V::kGeneral || part_.held; }

  // A specialised kernel works on the repeated heads too, and drops their results.
  template <class Visitor>
  ROPE_DEVICE void for_each_place(const Thread<V>& batch, Visitor visit) {
    for_each_held<!V::kGeneral>(held_, V::kGeneral ? batch.heads : kHeldHeads, visit);
  }

  // A specialised kernel's thread has the same channels in every token. It keeps their weights in
  // shared memory, which leaves it the registers for the next token.
  ROPE_DEVICE Packet<R, W>& kept_weights(int n, int vector) const {
    __shared__ Packet<R, W> kept[kHeldHeads][2][kMaxBlockThreads];
    return kept[n][vector][threadIdx.y * w_.block_chunks + threadIdx.x];
  }

  ROPE_DEVICE void keep_weights() const {
    PendingWeights<V> pending[kHeldHeads];
    load_held(first_.heads, [&](int n, int head) ROPE_INLINE_LAMBDA {
      pending[n] = {part_, chunk_, first_.head + head};
    });
    load_held(first_.heads, [&](int n, int head) ROPE_INLINE_LAMBDA {
      const auto own =
          Vectors<R, W>::of(pending[n].get(w_, part_, chunk_, first_.head + head), false);
      kept_weights(n, 0) = own.packets[0], kept_weights(n, 1) = own.packets[1];
    });
  }

  ROPE_DEVICE Pairs<R, W> weights(const Thread<V>& batch, const Chunk<V>& chunk, int n) const {
    if constexpr (V::kGeneral) {
      return weights_of(w_, part_, chunk, batch.head + n);
    } else {
      return Vectors<R, W>{{kept_weights(n, 0), kept_weights(n, 1)}}.unpack(false);
    }
  }

  ROPE_DEVICE void do_token(const Thread<V>& thread, const Thread<V>& next, int turn) {
    R sums[2] = {}, scale = 0, mean = 0;
    const auto total_up = [&]() ROPE_INLINE_LAMBDA {
      sum_over_operand(w_, part_, sums, turn);
      scale = inverse_rms(w_, sums[0], part_.inverse_width);
      mean = sums[1] * scale * part_.inverse_width.template as<R>();
    };
    if constexpr (V::kGeneral) {
      pending_ = {w_, thread, chunk_};
#pragma unroll 1
      for (int pass = 0; pass < 2; ++pass) {
        for_each_batch(w_, thread, chunk_,
                       [&](const auto& batch, const auto& chunk) ROPE_INLINE_LAMBDA {
                         if (pass == 0 || !holds_token())
                           load(batch, chunk), add(batch, chunk, sums);
                         if (pass == 1) finish(batch, chunk, scale, mean);
                       });
        if (pass == 0) total_up();
      }
    } else {
      add(thread, chunk_, sums);
      if (next.outer < w_.all_outer) {
        load(next, chunk_);
        pending_ = {w_, next, chunk_};
      }
      total_up();
      finish(thread, chunk_, scale, mean);
    }
  }

  ROPE_DEVICE void load(const Thread<V>& batch, const Chunk<V>& chunk) {
    const Heads<V, true> inputs(part_.in, batch, chunk.in, chunk.whole);
    const Heads<V, true> grads(part_.grad, batch, chunk.in, chunk.whole);
    load_held(batch.heads, [&](int n, int head) ROPE_INLINE_LAMBDA {
      inputs.load(head, incoming_[n].input);
      grads.load(head, incoming_[n].grad);
    });
  }

  // Takes the incoming heads, and adds their terms to the sums.
  ROPE_DEVICE void add(const Thread<V>& batch, const Chunk<V>& chunk, R (&sums)[2]) {
    const bool rotates = pending_.rotates(chunk);
    Rotation<R, W> rotation;
    if (!V::kGeneral) rotation = pending_.template get<true>(w_, batch, chunk);
#pragma unroll
    for (int n = 0; n < kHeldHeads; ++n) {
      held_[n].input = incoming_[n].input;
      held_[n].grad = incoming_[n].grad.unpack(adjacent());
    }
    for_each_place(batch, [&](int n, Held& held) ROPE_INLINE_LAMBDA {
      if (V::kGeneral && rotates) update_rotation(w_, batch, chunk, pending_, n, rotation);
      if (!V::kGeneral || rotates) rotation.apply(held.grad, rotates);
      R squares, products;
      backward_terms(held.input.unpack(adjacent()), held.grad, weights(batch, chunk, n), squares,
                     products);
      multiply_add_if(n < batch.heads, squares, R{1}, sums[0]);
      multiply_add_if(n < batch.heads, products, R{1}, sums[1]);
    });
  }

  ROPE_DEVICE void finish(const Thread<V>& batch, const Chunk<V>& chunk, R scale, R mean) {
    const Heads<V, true> out(part_.out, batch, chunk.in, chunk.whole);
    const bool is_first = batch.inner == first_.inner && batch.outer == first_.outer;
    for_each_place(batch, [&](int n, Held& held) ROPE_INLINE_LAMBDA {
      // Where the batches take turns in the registers, the sums wait in the block's row meanwhile.
      if (!holds_token()) {
        Vectors<R, W> so_far{};
        if (part_.weight_sums.data && !is_first) share(batch, chunk).load(n, so_far);
        held.weight_sums = so_far.unpack(adjacent());
      }
      finish_backward(held.input.unpack(adjacent()), held.grad, weights(batch, chunk, n), scale,
                      mean, held.weight_sums);
      const Loaded y = Loaded::of(held.grad, adjacent());
      if (n < batch.heads) out.store(n, y);
      if (!holds_token()) store_sums(batch, chunk, n, held);
    });
  }

  // The block's own row of partial sums.
  ROPE_DEVICE Heads<V> share(Thread<V> batch, const Chunk<V>& chunk) const {
    batch.inner = first_.inner, batch.outer = first_.outer;
    return {part_.weight_sums, batch, chunk.in, chunk.whole};
  }

  ROPE_DEVICE void store_sums(const Thread<V>& batch, const Chunk<V>& chunk, int n,
                              const Held& held) const {
    if (!part_.weight_sums.data) return;
    share(batch, chunk).store(n, Vectors<R, W>::of(held.weight_sums, adjacent()));
  }
};

template <class V>
__global__ void ROPE_REGISTERS(backward_registers(Operation::kAcrossBackward, V::kGeneral))
    across_backward_kernel(const ROPE_GRID_CONSTANT WorkOf<V> work) {
  const WorkOf<V>& w = without_a_copy(work);
  wait_for_previous_kernel();
  AcrossBackward<V>(w).run();
}

const void* across_backward_kernel_for(const Choice& choice) {
  return kernel_for<Operation::kAcrossBackward>(choice, [](auto variant) {
    return ROPE_KERNEL_HANDLE(across_backward_kernel<decltype(variant)>);
  });
}

}  // namespace rope::gpu
