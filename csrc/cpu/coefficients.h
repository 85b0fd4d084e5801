// The coefficients of one token, as arrays over its pairs. The loops here are written for the
// compiler to vectorise: they run once for all the heads of a token.
#pragma once

#include <cmath>

#include "core/positions.h"
#include "cpu/rows.h"
#include "cpu/tiling.h"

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

// The fast roundings to bfloat16 rely on no NaN having a payload in its low half.
template <class R>
ROPE_INLINE R tidy_nan(R x) {
  return x == x ? x : R(quiet_nan());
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

template <class S, class T, class P>
class CoefficientSource {
 public:
  using R = Real<T>;

  // `turns` has room for a double for each pair.
  CoefficientSource(const Params& p, double* turns)
      : p_(p), pitch_(padded(p.pairs)), turns_(p.angles.series.all) {
    if (p.angles.source != Source::kInvFreq) return;
    with_inv_freq(p.angles, [&](auto turns_of) {
      for (int j = 0; j < p.pairs; ++j) turns[j] = turns_of(j);
    });
    turns_ = turns;
  }

  // With a value for each pair, both members share an array.
  int64_t values_per_token() const { return coefficient_arrays(p_) * pitch_; }

  ROPE_INLINE CoefficientRow<R> view(const R* values) const {
    const R* b = p_.angles.per_channel ? values + 2 * pitch_ : values;
    return {values, b, values + pitch_, b + pitch_};
  }

  void fill(R* values, int64_t batch, int64_t token, int64_t head) const {
    const Angles& angles = p_.angles;
    const int pairs = p_.pairs;
    R *cos_a = values, *sin_a = values + pitch_;
    R *cos_b = angles.per_channel ? values + 2 * pitch_ : values, *sin_b = cos_b + pitch_;
    if (angles.computed()) {
      compute(cos_a, sin_a, batch, token);
    } else {
      const int64_t row = table_row(p_, batch, token);
      read(angles.cos, batch, row, head, cos_a, cos_b);
      read(angles.sin, batch, row, head, sin_a, sin_b);
    }
    const R cos_scale = R(angles.cos_scale), sin_scale = R(angles.sin_scale);
    const bool transpose = angles.transpose;
#pragma omp simd
    for (int j = 0; j < pairs; ++j) {
      const auto k =
          adjust<R>({cos_a[j], cos_b[j], sin_a[j], sin_b[j]}, cos_scale, sin_scale, transpose);
      cos_a[j] = tidy_nan(k.cos_a);
      cos_b[j] = tidy_nan(k.cos_b);
      sin_a[j] = tidy_nan(k.sin_a);
      sin_b[j] = tidy_nan(k.sin_b);
    }
    for (int i = 0; i < coefficient_arrays(p_); ++i)
      Blocks<S, T, P>::arrange(values + i * pitch_, pairs);
  }

 private:
  ROPE_INLINE void compute(R* cos, R* sin, int64_t batch, int64_t token) const {
    const double* frequencies = turns_;
    const int pairs = p_.pairs;
    const auto for_each_pair = [&](auto position) __attribute__((always_inline)) {
#pragma omp simd
      for (int j = 0; j < pairs; ++j) {
        const double turns = position(j) * frequencies[j];
        sin_cos_of_turns(turns - __builtin_rint(turns), sin[j], cos[j]);
      }
    };
    if (p_.positions.pair_axes.data) {
      for_each_pair([&](int j) { return double(position_of(p_.positions, batch, token, j)); });
    } else {
      for_each_pair(
          [position = double(position_of(p_.positions, batch, token))](int) { return position; });
    }
  }

  ROPE_INLINE void read(const Table& table, int64_t batch, int64_t row, int64_t head, R* a,
                        R* b) const {
    if (row < 0) {  // only if another thread has changed the positions since they were checked
      for (int j = 0; j < p_.pairs; ++j) a[j] = b[j] = quiet_nan();
      return;
    }
    with_dtype(p_.angles.dtype, [&](auto element) __attribute__((always_inline)) {
      const auto* from =
          static_cast<const decltype(element)*>(table.data) + table.strides.row(batch, row, head);
      if (p_.angles.per_channel) {
        read_members<S>(from, table.strides.channel, p_.angles.adjacent, p_.pairs, a, b);
      } else {
        read_values<S>(from, table.strides.channel, p_.pairs, a);
      }
    });
  }

  const Params& p_;
  const int64_t pitch_;
  const double* turns_;
};

}  // namespace
}  // namespace rope::cpu
