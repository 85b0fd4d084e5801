// From a call and its plan to the kernel's argument.
#pragma once

#include <climits>
#include <utility>

#include "gpu/work.h"

namespace rope::gpu {

// `unit` is how many elements the strides are to count as one.
template <class Index>
Array<Index> array_of(const void* data, const Strides& s, bool batch_is_inner, int unit = 1) {
  const auto in_units = [shift = __builtin_ctz(unit)](int64_t n) { return Index(n >> shift); };
  return {const_cast<char*>(static_cast<const char*>(data)),
          in_units(batch_is_inner ? s.batch : s.token),
          in_units(batch_is_inner ? s.token : s.batch), in_units(s.head), Index(s.channel)};
}

template <class Index>
PerToken<Index> per_token(const Indices& x, bool batch_is_inner) {
  const auto array = array_of<Index>(x.data, {x.strides[1], x.strides[0], 0, 0}, batch_is_inner);
  return {array.data, array.inner, array.outer, !x.data ? 0 : x.is_int64 ? 8 : 4};
}

// Whether an operand is normalised, is stored as it is, and leaves nothing to decide for each head.
inline bool is_usual(const Params& p, const Fusion& f, const Plan& plan, int i) {
  const Steps& t = f.of[i];
  const bool plain = t.normalised && t.storage == Storage::kSame &&
                     plan.shares[i].copied_chunks == 0 && !p.positions.cu_seqlens.data;
  if (!f.across_heads) return plain && plan.shares[i].lanes == usual_lanes(plan.choice.width);
  return plain && !t.cached && t.weight.data && t.weight_dtype == p.dtype && f.weight_offset == 0;
}

template <class Index>
void describe_operand(const Params& p, const Fusion* f, const Plan& plan, int i,
                      Part<Index>& part) {
  const Operand& x = p.operands[i];
  const Steps t = steps_of(p, f, i);
  const Share& share = plan.shares[i];
  const int width = plan.choice.width;
  part.first_group = Index(share.first_group);
  part.heads = Index(x.heads);
  part.spread_bits = __builtin_ctz(share.spread);
  part.turn_bits = __builtin_ctz(share.turns);
  part.group_heads = share.group_heads;
  part.channels = {share.chunks(),
                   share.rotated_chunks,
                   t.rotated ? p.rotary_start / width : 0,
                   int(ceil_div(t.head_dim, width)),
                   share.copied_chunks,
                   t.rotated ? 2 * p.pairs / width : 0};
  part.in = array_of<Index>(x.in, x.in_strides, plan.batch_is_inner, width);
  part.out = array_of<Index>(x.out, x.out_strides, plan.batch_is_inner && !t.cached, width);
  if (!f) return;
  part.normalised = t.normalised;
  part.cached = t.cached;
  part.usual = is_usual(p, *f, plan, i);
  part.storage = int(t.storage);
  // The copied end of a head stays with the rest, unless it needs an exact division for float8.
  const bool apart = !t.normalised && (share.rotated_chunks == 0 || t.storage != Storage::kSame);
  part.passed_on_from = apart ? share.rotated_chunks : INT_MAX;
  part.lanes = share.lanes;
  part.inverse_width = Scalar::of(1.0 / t.norm_width);
  part.scales = t.scale.data;
  part.scale_stride = Index(t.scale.stride);
  part.scale = t.scale.number;
  part.weight = array_of<Index>(t.weight.data, t.weight.strides, false,
                                plan.choice.fetch == Fetch::kGeneral ? 1 : width);
  part.weight_dtype = int(t.weight.data ? t.weight_dtype : p.dtype);
  part.narrow_weight = t.weight.data && t.weight_dtype == p.dtype;
  part.weight_offset = Scalar::of(t.weight.data ? f->weight_offset : 1);
  part.grad = array_of<Index>(t.grad, t.grad_strides, plan.batch_is_inner, width);
  const int64_t rows = plan.weight_sum_rows_at_a_token(i) * t.norm_width;
  part.weight_sums = array_of<Index>(
      t.weight_sums, {plan.blocks().inner * rows, rows, t.head_dim, 1}, false, width);
  if (!f->across_heads) return;
  const int warp_groups = std::max(kNarrowestWarp / plan.block_chunks, 1);
  const int warps_for_a_group = std::max(plan.block_chunks / kNarrowestWarp, 1);
  part.first_warp = int(share.first_group % plan.block_groups) / warp_groups * warps_for_a_group;
  part.warps = int(ceil_div(x.heads, share.group_heads * warp_groups)) * warps_for_a_group;
  part.held = share.group_heads <= kHeldHeads && part.channels.chunks <= plan.block_chunks;
  part.usual_weight = part.usual ? part.weight : Array<Index>{part.in.data, 0, 0, 0, 1};
}

inline Placing placing_of(const Params& p) {
  const Positions& at = p.positions;
  if (p.angles.source == Source::kTokenTable) return Placing::kNone;
  if (at.cu_seqlens.data) return Placing::kPacked;
  if (at.offsets.data) return Placing::kSum;
  return !at.ids.data ? Placing::kIndex : at.offset == 0 ? Placing::kIds : Placing::kSum;
}

inline Quick quick_of(const Params& p, const Plan& plan) {
  const Angles& a = p.angles;
  const Positions& at = p.positions;
  if (plan.choice.fetch == Fetch::kGeneral || !a.computed() || p.pairs == 0) return Quick::kNever;
  if (a.source == Source::kBase) {
    return a.series.radians[1].exponent <= 0 ? Quick::kBase : Quick::kNever;  // if they fall
  }
  if (!is_aligned(a.inv_freq.data, a.inv_freq.strides, size_of(a.dtype), plan.choice.width / 2)) {
    return Quick::kNever;
  }
  const bool wide = a.dtype == Dtype::kFloat64;
  if (!at.pair_axes.data) return wide ? Quick::kFloat64 : Quick::kFloat32;
  const bool usual = wide && at.pair_axes.is_int64 && at.pair_axes.strides[0] == 1 &&
                     at.axes <= kQuickAxes && at.ids.is_int64 && placing_of(p) == Placing::kIds;
  return usual ? Quick::kAxes : Quick::kNever;
}

template <bool kGeneral>
void describe_series(const Params& p, const Plan& plan, bool quick, Factors<kGeneral>& factors) {
  const int width = plan.choice.width, chunks = int(ceil_div(p.pairs, width));
  const Runs runs = runs_of(width, p.adjacent_in && p.adjacent_out, chunks);
  const Extended* radians = p.angles.series.radians;
  for (int i = 0, run = (width + 1) / 2; i < width; ++i) {
    const int pair = i / run * runs.gap + i % run;
    if (pair < p.pairs) factors.of_first_chunk[i] = radians[pair];
    if (!kGeneral && quick && i > 0) factors.half_the_ratio[i] = as_fraction(radians[pair]) / 2;
  }
  for (int bit = 0; (1 << bit) < chunks; ++bit) factors.of_bit[bit] = radians[runs.pitch << bit];
  for (int n = 0; !kGeneral && quick && n < chunks; ++n) {
    factors.twice_the_rate[n] = 2 * as_fraction(radians[runs.pitch * n] * kTurnsPerRadian);
  }
}

template <class Index>
void describe_positions(const Params& p, const Plan& plan, Work<Index>& work) {
  const Positions& at = work.positions = p.positions;
  work.placing = placing_of(p);
  work.ids = per_token<Index>(at.ids, plan.batch_is_inner);
  for (int axis = 1; axis < kQuickAxes && at.pair_axes.data; ++axis) {
    work.axis_steps[axis - 1] = Index(std::min<int64_t>(axis, at.axes - 1) * at.ids.strides[2]);
  }
  if (!at.cu_seqlens.data) {
    const Indices by_batch{at.offsets.data, {0, at.offsets.strides[0]}, at.offsets.is_int64};
    work.offsets = per_token<Index>(by_batch, plan.batch_is_inner);
    return;
  }
  work.offsets = per_token<Index>(at.offsets, false);
  work.cu_seqlens = const_cast<char*>(static_cast<const char*>(at.cu_seqlens.data));
  work.wide_boundaries = at.cu_seqlens.is_int64;
  work.boundary_pitch = uint32_t(at.cu_seqlens.strides[0] * (at.cu_seqlens.is_int64 ? 8 : 4));
  for (int64_t step = 1; step < at.sequences; step *= kSearchWays) work.first_step = uint32_t(step);
  work.tokens = Index(p.tokens);
  work.group_threads = Index(plan.block_chunks) * plan.chunk_blocks;
  const int64_t peers = plan.groups(0) * work.group_threads;  // the first operand is never spread
  work.checking_peers = Index(std::min(peers, ceil_div(at.sequences + 1, p.tokens)));
  work.checking_threads = work.checking_peers * work.tokens;
}

template <class Index>
void describe_angles(const Params& p, const Plan& plan, Work<Index>& work) {
  const Angles& a = p.angles;
  const bool by_position = a.source == Source::kPositionTable;
  work.quick = quick_of(p, plan);
  work.scattered_tables = !has_aligned_tables(p, plan.choice.width);
  work.has_rows = by_position;
  work.rows = by_position ? uint64_t(a.rows) : 1;
  work.dtype = int(a.dtype);
  work.per_channel = a.per_channel;
  work.adjacent_tables = a.adjacent;
  work.transpose = a.transpose;
  work.cos_scale = Scalar::of(a.cos_scale);
  work.sin_scale = Scalar::of(a.sin_scale);
  work.adjusts = a.transpose || a.cos_scale != 1 || a.sin_scale != 1;

  // A source with no values becomes a base whose frequencies are all zero.
  const bool has_values = a.computed() ? p.pairs > 0 : reads_tables(p);
  work.source = int(has_values ? a.source : Source::kBase);
  if (a.source == Source::kBase) {
    describe_series(p, plan, work.quick == Quick::kBase, work.factors);
  }
  work.inv_freq = array_of<Index>(a.inv_freq.data, a.inv_freq.strides, false);
  for (int i = 0; i < 2; ++i) {
    Table table = i ? a.sin : a.cos;
    // Then the position picks the row, and the token's index does not.
    if (by_position) work.table_steps[i] = Index(std::exchange(table.strides.token, 0));
    work.tables[i] = array_of<Index>(table.data, table.strides, plan.batch_is_inner);
  }
}

template <class Index>
void describe_fusion(const Params& p, const Fusion& f, const Plan& plan, Work<Index>& work) {
  work.eps = Scalar::of(f.eps);
  // Making a rotation diagonal shares the branch for adjusting it, which usual calls skip.
  for (Part<Index>& part : work.parts) {
    part.adjusts = work.adjusts || part.channels.copied_chunks > 0 || p.positions.cu_seqlens.data;
  }
  work.per_head = p.angles.per_head();
  work.slots = per_token<Index>(f.slots, plan.batch_is_inner);
  work.capacity = Index(f.slots.data ? f.capacity : 1);
  work.block_size = Index(f.block_size);
  if (f.capacity > 0 && plan.choice.fetch != Fetch::kGeneral) {
    work.by_block_size = Divisor::of(uint32_t(f.block_size));
  }
}

// `f` is null for the plain rotation.
template <class Index>
Work<Index> describe(const Params& p, const Fusion* f, const Plan& plan) {
  Work<Index> work{};
  for (int i = 1; i < kMaxOperands; ++i) work.boundaries[i - 1] = Index(plan.shares[i].first_group);
  work.inner = Index(plan.inner);
  work.outer = Index(plan.outer);
  work.all_inner = Index(plan.batch_is_inner ? p.batch : p.tokens);
  work.all_outer = Index(plan.batch_is_inner ? p.tokens : p.batch);
  work.batch_is_inner = plan.batch_is_inner;
  work.block_tokens = plan.block_tokens;
  work.block_groups = plan.block_groups;
  work.block_chunks = plan.block_chunks;
  work.chunk_blocks = plan.chunk_blocks;
  work.tokens_first = plan.tokens_first;
  work.pairs = p.pairs;
  work.adjacent_in = p.adjacent_in;
  work.adjacent_out = p.adjacent_out;
  for (int i = 0; i < p.operand_count; ++i) describe_operand(p, f, plan, i, work.parts[i]);
  describe_positions(p, plan, work);
  describe_angles(p, plan, work);
  if (f) describe_fusion(p, *f, plan, work);
  return work;
}

inline WeightGrads describe_weight_grads(const Params& p, const Fusion& f, const Plan& plan) {
  WeightGrads work{};
  for (int i = 0; i < p.operand_count; ++i) {
    const Steps& t = f.of[i];
    if (!t.weight_sums) continue;
    work.weights[i] = {t.weight_sums, t.weight_grad, int(plan.weight_sum_rows(i)), t.norm_width,
                       t.weight_dtype};
  }
  return work;
}

}  // namespace rope::gpu
