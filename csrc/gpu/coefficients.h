// The coefficients of one thread's pairs. The source and the tables' dtype are branches that all
// threads take alike, once, which keeps the number of kernels small.
#pragma once

#include "core/positions.h"
#include "gpu/chunk.h"

namespace rope::gpu {

template <class R, int W>
struct Rotation {
  Coefficients<R> coefficients[W];

  ROPE_DEVICE void apply(Pairs<R, W>& x) const {
#pragma unroll
    for (int i = 0; i < W; ++i) rotate(x.a[i], x.b[i], coefficients[i]);
  }

  ROPE_DEVICE static Rotation none() {
    Rotation rotation;
#pragma unroll
    for (Coefficients<R>& k : rotation.coefficients) k = {1, 1, 0, 0};
    return rotation;
  }

  // Makes this multiply each channel by its weight first, at no further cost for each head.
  ROPE_DEVICE void follow(const Pairs<R, W>& weights) {
#pragma unroll
    for (int i = 0; i < W; ++i) {
      Coefficients<R>& k = coefficients[i];
      const R a = weights.a[i], b = weights.b[i];
      k = {k.cos_a * a, k.cos_b * b, k.sin_a * b, k.sin_b * a};
    }
  }

  // For channels with no partner, which even a zero sine would infect with a neighbour's NaN.
  ROPE_DEVICE void apply_diagonal(Pairs<R, W>& x) const {
#pragma unroll
    for (int i = 0; i < W; ++i) {
      x.a[i] *= coefficients[i].cos_a;
      x.b[i] *= coefficients[i].cos_b;
    }
  }
};

// Reads N values of a row, from column `first` on.
template <int N, class E, class R>
ROPE_DEVICE void read_run(const E* row, int64_t stride, bool in_vectors, int first, R* values) {
  // A vector of float64 values for float32 arithmetic would take more registers than there are.
  if (N > 1 && sizeof(E) <= sizeof(R) && in_vectors) {
    Packet<E, N> packet;
    packet.load(row + first);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = R(packet[i]);
  } else {
    const E* from = row + first * stride;
#pragma unroll
    for (int i = 0; i < N; ++i, from += stride) {
      Packet<E, 1> element;
      element.load(from);
      values[i] = R(element[0]);
    }
  }
}

template <class R, int W, class E>
ROPE_DEVICE Pairs<R, W> read_table(const Params& p, const Plan& plan, const Chunk<W>& chunk,
                                   const E* row, int64_t stride) {
  const Angles& angles = p.angles;
  const bool in_vectors = plan.vector_tables;
  R values[2 * W];
  if (W > 1 && !angles.per_channel && p.adjacent_in && p.adjacent_out) {
    constexpr int kRun = (W + 1) / 2;
    read_run<kRun>(row, stride, in_vectors, chunk.runs[0], values);
    read_run<kRun>(row, stride, in_vectors, chunk.runs[1], values + kRun);
  } else {
    const bool adjacent = angles.per_channel && angles.adjacent;
    read_run<W>(row, stride, in_vectors, chunk.channel(0, adjacent, p.pairs), values);
    if (angles.per_channel) {
      read_run<W>(row, stride, in_vectors, chunk.channel(1, adjacent, p.pairs), values + W);
      return Pairs<R, W>::of(values, adjacent);
    }
  }
  Pairs<R, W> pairs;
#pragma unroll
  for (int i = 0; i < W; ++i) pairs.a[i] = pairs.b[i] = values[i];
  return pairs;
}

template <class R, int W>
ROPE_DEVICE void look_up(const Params& p, const Plan& plan, const Rows& rows, const Chunk<W>& chunk,
                         Pairs<R, W>& cos, Pairs<R, W>& sin) {
  const int64_t row = table_row(p, rows.batch, rows.token);
  if (row < 0) {
    cos = sin = Pairs<R, W>::all(quiet_nan());
    return;
  }
  const auto read = [&](auto element, const Table& table) ROPE_INLINE_LAMBDA {
    const auto* data = static_cast<const decltype(element)*>(table.data);
    return read_table<R>(p, plan, chunk, data + table.strides.row(rows.batch, row, rows.head),
                         table.strides.channel);
  };
  with_dtype(p.angles.dtype, [&](auto element) ROPE_INLINE_LAMBDA {
    cos = read(element, p.angles.cos);
    sin = read(element, p.angles.sin);
  });
}

// What is left of position * frequency once the whole turns are dropped.
template <class R>
ROPE_DEVICE R fraction_of(double position, double frequency) {
  return R(fma(position, frequency, -rint(position * frequency)));
}

template <class R, int W>
ROPE_DEVICE void compute(const Params& p, const Rows& rows, const Chunk<W>& chunk, Pairs<R, W>& cos,
                         Pairs<R, W>& sin) {
  constexpr int kRun = (W + 1) / 2;
  static_assert(kRun <= Series::kLeading);
  const Series& series = p.angles.series;
  const double position = double(position_of(p.positions, rows.batch, rows.token));
  R turns[W];
  if (p.angles.source == Source::kBase) {
#pragma unroll
    for (int run = 0; run < W; run += kRun) {
      // One exp2 for a run, which the host's leading frequencies then continue.
      const int first = chunk.pair(run);
      const double ratio = exp2(first * series.log2_step);
      const double scaled = fma(position, ratio, position * ratio * (first * series.correction));
#pragma unroll
      for (int i = 0; i < kRun; ++i) turns[run + i] = fraction_of<R>(scaled, series.leading[i]);
    }
  } else {
    double positions[W];
#pragma unroll
    for (int i = 0; i < W; ++i) positions[i] = position;
    if (p.positions.pair_axes.data) {
#pragma unroll
      for (int i = 0; i < W; ++i) {
        positions[i] = double(position_of(p.positions, rows.batch, rows.token, chunk.pair(i)));
      }
    }
    with_inv_freq(p.angles, [&](auto turns_of) ROPE_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < W; ++i) turns[i] = fraction_of<R>(positions[i], turns_of(chunk.pair(i)));
    });
  }
#pragma unroll
  for (int i = 0; i < W; ++i) {
    sin_cos_of_turns(turns[i], sin.a[i], cos.a[i]);
    cos.b[i] = cos.a[i];
    sin.b[i] = sin.a[i];
  }
}

// For a rotated chunk of a token that is not padding. NaN where the position has no row.
template <class R, int W>
ROPE_DEVICE Rotation<R, W> rotation_of(const Params& p, const Plan& plan, const Rows& rows,
                                       const Chunk<W>& chunk) {
  const Angles& angles = p.angles;
  Pairs<R, W> cos, sin;
  if (angles.computed()) {
    compute(p, rows, chunk, cos, sin);
  } else {
    look_up(p, plan, rows, chunk, cos, sin);
  }
  Rotation<R, W> rotation;
#pragma unroll
  for (int i = 0; i < W; ++i) {
    rotation.coefficients[i] =
        adjust<R>({cos.a[i], cos.b[i], sin.a[i], sin.b[i]}, R(angles.cos_scale),
                  R(angles.sin_scale), angles.transpose);
  }
  return rotation;
}

}  // namespace rope::gpu
