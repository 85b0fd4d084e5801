// The coefficients of one token, as arrays over its pairs. The loops here are written for the
// compiler to vectorise: they run once for all the heads of a token.
#pragma once

#include <cmath>

#include "core/positions.h"
#include "cpu/blocks.h"

namespace rope::cpu {
namespace {

// `turns` is in [-1/2, 1/2]. Taylor series over an eighth of a turn, within 1e-7.
ROPE_INLINE void sin_cos_of_turns(double turns, float& sin, float& cos) {
  const float quarters = 4 * float(turns);
  const float shifted = quarters + 0x1.8p23f;  // the nearest integer is now in the low bits
  const uint32_t quadrant = bit_cast<uint32_t>(shifted);
  const float x = (quarters - (shifted - 0x1.8p23f)) * 1.57079632679f, x2 = x * x;
  const auto step = [x2](float sum, float term) { return multiply_add(sum, x2, term); };
  const float s =
      multiply_add(step(step(step(1.0f / 362880, -1.0f / 5040), 1.0f / 120), -1.0f / 6), x * x2, x);
  const float c = step(step(step(step(1.0f / 40320, -1.0f / 720), 1.0f / 24), -0.5f), 1.0f);
  sin = bit_cast<float>(bit_cast<uint32_t>(quadrant & 1 ? c : s) ^ ((quadrant & 2) << 30));
  cos = bit_cast<float>(bit_cast<uint32_t>(quadrant & 1 ? s : c) ^ (((quadrant + 1) & 2) << 30));
}

ROPE_INLINE void sin_cos_of_turns(double turns, double& sin, double& cos) {
  sin = std::sin(turns * 6.283185307179586477);
  cos = std::cos(turns * 6.283185307179586477);
}

// Reads `count` values `stride` apart.
template <class S, class E, class R>
ROPE_INLINE void read_values(const E* from, int64_t stride, int count, R* to) {
  int j = 0;
  if constexpr (sizeof(E) <= sizeof(R)) {
    for (; stride == 1 && j + S::kLanes <= count; j += S::kLanes)
      S::store(to + j, S::load(from + j));
  }
  for (; j < count; ++j) to[j] = R(widen(from[j * stride]));
}

// Reads a row with a value for each channel, as those of the pairs' first and second members.
template <class S, class E, class R>
ROPE_INLINE void read_members(const E* from, int64_t stride, bool adjacent, int pairs, R* a, R* b) {
  int j = 0;
  if constexpr (sizeof(E) <= sizeof(R)) {
    for (; adjacent && stride == 1 && j + S::kLanes <= pairs; j += S::kLanes) {
      typename S::V even, odd;
      S::load_pairs(from + 2 * j, even, odd);
      S::store(a + j, even);
      S::store(b + j, odd);
    }
  }
  const int64_t step = adjacent ? 2 * stride : stride, gap = adjacent ? stride : pairs * stride;
  read_values<S>(from + j * step, step, pairs - j, a + j);
  read_values<S>(from + j * step + gap, step, pairs - j, b + j);
}

template <class R>
ROPE_INLINE void compute(const Params& p, const double* frequencies, int64_t batch, int64_t token,
                         R* cos, R* sin) {
  const auto for_each_pair = [=, pairs = p.pairs](auto position) ROPE_INLINE_LAMBDA {
#pragma omp simd
    for (int j = 0; j < pairs; ++j) {
      const double turns = position(j) * frequencies[j];
      sin_cos_of_turns(turns - __builtin_rint(turns), sin[j], cos[j]);
    }
  };
  if (p.positions.pair_axes.data) {
    for_each_pair([&](int j) { return double(position_of(p.positions, batch, token, j)); });
  } else {
    const double position = double(position_of(p.positions, batch, token));
    for_each_pair([=](int) { return position; });
  }
}

template <class S, class R>
void look_up(const Params& p, const Table& table, int64_t batch, int64_t row, int64_t head, R* a,
             R* b) {
  if (row < 0) {  // only if another thread has changed the positions since they were checked
    for (int j = 0; j < p.pairs; ++j) a[j] = b[j] = quiet_nan();
    return;
  }
  with_dtype(p.angles.dtype, [&](auto element) ROPE_INLINE_LAMBDA {
    const auto* from =
        static_cast<const decltype(element)*>(table.data) + table.strides.row(batch, row, head);
    if (p.angles.per_channel) {
      read_members<S>(from, table.strides.channel, p.angles.adjacent, p.pairs, a, b);
    } else {
      read_values<S>(from, table.strides.channel, p.pairs, a);
    }
  });
}

template <class S, class R>
void fill_coefficients(const Workspace& w, int index, int64_t batch, int64_t token, int64_t head) {
  const Params& p = w.params;
  const Angles& angles = p.angles;
  const int pairs = p.pairs;
  const Coefficients<R*> k = w.coefficients_of<R>(index);
  if (angles.computed()) {
    compute(p, w.frequencies, batch, token, k.cos_a, k.sin_a);
  } else {
    const int64_t row = table_row(p, batch, token);
    look_up<S>(p, angles.cos, batch, row, head, k.cos_a, k.cos_b);
    look_up<S>(p, angles.sin, batch, row, head, k.sin_a, k.sin_b);
  }
  const R cos_scale = R(angles.cos_scale), sin_scale = R(angles.sin_scale);
  const auto adjust_all = [&](auto per_channel, auto transpose) ROPE_INLINE_LAMBDA {
#pragma omp simd
    for (int j = 0; j < pairs; ++j) {
      const R cos = k.cos_a[j], sin = k.sin_a[j];
      const Coefficients<R> given{cos, per_channel ? +k.cos_b[j] : +cos, sin,
                                  per_channel ? +k.sin_b[j] : +sin};
      const Coefficients<R> adjusted = adjust(given, cos_scale, sin_scale, transpose);
      k.cos_a[j] = tidy_nan(adjusted.cos_a);
      k.sin_a[j] = tidy_nan(adjusted.sin_a);
      if (per_channel) {
        k.cos_b[j] = tidy_nan(adjusted.cos_b);
        k.sin_b[j] = tidy_nan(adjusted.sin_b);
      }
    }
  };
  with_flag(angles.per_channel, [&](auto per_channel) ROPE_INLINE_LAMBDA {
    with_flag(angles.transpose,
              [&](auto transpose) ROPE_INLINE_LAMBDA { adjust_all(per_channel, transpose); });
  });
  for (int i = 0; w.kernels.even_odd_pairs && i < coefficient_arrays(p); ++i) {
    to_even_odd<S>(k.cos_a + i * padded(pairs), pairs);
  }
}

}  // namespace
}  // namespace rope::cpu
