// The rotation of one pair. V is a number, or a SIMD vector of them.
#pragma once

#include "core/params.h"

namespace rope {

// Every source of angles ends in these. The two channels of a pair may have different values.
template <class V>
struct Coefficients {
  V cos_a, cos_b, sin_a, sin_b;
};

//   y[a] = x[a] cos[a] - x[b] sin[a]
//   y[b] = x[b] cos[b] + x[a] sin[b]
template <class V>
ROPE_INLINE void rotate(V& a, V& b, const Coefficients<V>& k) {
  const V y_a = multiply_add(-b, k.sin_a, a * k.cos_a);
  const V y_b = multiply_add(a, k.sin_b, b * k.cos_b);
  a = y_a;
  b = y_b;
}

// Applies attention_factor, inverse and transpose to the values that a source gave.
template <class R>
ROPE_INLINE Coefficients<R> adjust(const Coefficients<R>& k, R cos_scale, R sin_scale,
                                   bool transpose) {
  const R sin_a = transpose ? -k.sin_b : k.sin_a;
  const R sin_b = transpose ? -k.sin_a : k.sin_b;
  return {k.cos_a * cos_scale, k.cos_b * cos_scale, sin_a * sin_scale, sin_b * sin_scale};
}

// Angles are kept in float64 turns until the whole turns have been dropped, which is exact. A
// float32 product of position and frequency is already 0.002 off at position 131,071.
constexpr double kTurnsPerRadian = 0.15915494309189533577;

// Calls `visit` with a function from a pair to its frequency in turns.
template <class Visitor>
ROPE_INLINE void with_inv_freq(const Angles& angles, Visitor visit) {
  const auto reader = [stride = angles.inv_freq.strides.channel](const auto* radians) {
    return [=](int pair) { return radians[pair * stride] * kTurnsPerRadian; };
  };
  if (angles.dtype == Dtype::kFloat64) {
    visit(reader(static_cast<const double*>(angles.inv_freq.data)));
  } else {
    visit(reader(static_cast<const float*>(angles.inv_freq.data)));
  }
}

}  // namespace rope
