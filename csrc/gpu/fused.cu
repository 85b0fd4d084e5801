// Norm, rotation and cache write in one pass. Each of the three is optional for each operand.
#include "gpu/kernels.h"
#include "gpu/norm.h"

namespace rope::gpu {

template <class R, int W>
ROPE_DEVICE void store_float8(const Pairs<R, W>& x, bool adjacent, R divisor, Storage storage,
                              uint8_t* row, int64_t stride, const Chunk<W>& chunk) {
  using Word = std::conditional_t<
      W == 8, uint64_t,
      std::conditional_t<W == 4, uint32_t, std::conditional_t<W == 2, uint16_t, uint8_t>>>;
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    Word word = 0;
#pragma unroll
    for (int i = 0; i < W; ++i) {
      word |= Word(to_float8(float(x.value(v * W + i, adjacent) / divisor), storage)) << (8 * i);
    }
    const Packet<Word, 1> packet{{{{word}}}};
    if (v == 0 || chunk.whole) packet.store(reinterpret_cast<Word*>(row + chunk.out[v] * stride));
  }
}

template <class T, int W>
__global__ void __launch_bounds__(kMaxBlockThreads, kMinBlocks)
    fused_kernel(const ROPE_GRID_CONSTANT Params p, const ROPE_GRID_CONSTANT Fusion f,
                 const ROPE_GRID_CONSTANT Plan plan, const ROPE_GRID_CONSTANT Grid grid) {
  using R = Real<T>;
  const Rows rows = rows_of(p, plan, grid);
  const Operand& x = p.operands[rows.operand];
  const Treatment& t = f.of[rows.operand];
  const Chunk<W> chunk = chunk_of<W>(p, grid, t.head_dim, t.rotated ? p.pairs : 0);
  const int count = chunk.exists ? rows.count : 0;

  Vectors<T, W> heads[kHeadsInFlight] = {};
  const T* in = rows.first_in(static_cast<const T*>(x.in), x.in_strides);
#pragma unroll
  for (int i = 0; i < kHeadsInFlight; ++i) {
    if (i < count)
      heads[i].load(in + i * x.in_strides.head, x.in_strides.channel, chunk.in, chunk.whole);
  }

  const Destination to =
      f.slots.data ? destination_of(p, f, rows.batch, rows.token) : Destination{};
  const bool normalises = t.normalised && to.fate == Fate::kStored;
  const bool rotates =
      chunk.rotated && to.fate == Fate::kStored && !is_padding(p.positions, rows.token);
  const Strides& s = x.out_strides;
  int64_t at =
      t.cached ? s.row(to.block, to.row, rows.head) : s.row(rows.batch, rows.token, rows.head);
  const int stored = t.cached && to.fate != Fate::kStored ? 0 : count;
  Rotation<R, W> rotation = Rotation<R, W>::none();
  if (rotates) rotation = rotation_of<R>(p, plan, rows, chunk);
  if (normalises) rotation.follow(weights_of<R>(p, f, plan, t, chunk));

  const R otherwise = to.fate == Fate::kInvalid ? quiet_nan() : 1;
  const bool copies = !rotates && !normalises && to.fate != Fate::kInvalid;
  const R divisor = t.scale ? *t.scale : 1;

  // Unrolled, this loop outgrows the registers. So the heads queue up for one copy of it.
#pragma unroll 1
  for (int done = 0; done < plan.group_heads; ++done, at += s.head) {
    Pairs<R, W> pairs = heads[0].unpack(p.adjacent_in);
    R squares[1] = {sum_of_squares(pairs)};
    sum_over_lanes(squares, plan.lanes);
    if (done < stored) {
      pairs.scale(normalises ? inverse_rms(f, squares[0]) : otherwise);
      rotates ? rotation.apply(pairs) : rotation.apply_diagonal(pairs);
      if (t.storage == Storage::kSame) {
        if (!copies) heads[0].pack(pairs, p.adjacent_in);
        heads[0].store(static_cast<T*>(x.out) + at, s.channel, chunk.out, chunk.whole);
      } else {
        store_float8(pairs, p.adjacent_in, divisor, t.storage, static_cast<uint8_t*>(x.out) + at,
                     s.channel, chunk);
      }
    }
#pragma unroll
    for (int i = 1; i < kHeadsInFlight; ++i) heads[i - 1] = heads[i];
  }
}

FusedKernel* fused_kernel_for(Dtype dtype, int width) {
  return choose_kernel<FusedKernel, Widths::kWidestAndNarrowest>(
      dtype, width,
      [](auto element, auto w) { return fused_kernel<decltype(element), decltype(w)::value>; });
}

}  // namespace rope::gpu
