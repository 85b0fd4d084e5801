// The frequencies of a `base`, worked out in extended precision and remembered.
#pragma once

#include <cmath>
#include <memory>
#include <vector>

#include "core/params.h"

namespace rope::python {

class BaseFrequencies {
 public:
  // A model has a base or two, so a few entries for each thread are enough.
  static std::shared_ptr<const BaseFrequencies> of(double base, int pairs) {
    thread_local std::shared_ptr<const BaseFrequencies> recent[8];
    thread_local unsigned next = 0;
    for (const auto& entry : recent) {
      if (entry && entry->base_ == base && int(entry->turns_.size()) == pairs) return entry;
    }
    return recent[next++ % std::size(recent)] = std::make_shared<BaseFrequencies>(base, pairs);
  }

  BaseFrequencies(double base, int pairs) : base_(base), turns_(pairs) {
    constexpr long double kTurn = 6.283185307179586476925286766559L;
    const long double log2_step = -std::log2(static_cast<long double>(base)) / larger(pairs, 1);
    for (int j = 0; j < pairs; ++j) turns_[j] = double(std::exp2(j * log2_step) / kTurn);
    series_.all = turns_.data();
    for (int j = 0; j < smaller(pairs, Series::kLeading); ++j) series_.leading[j] = turns_[j];
    // 33 bits, so that products with j < 2^20 are exact, and what is left is tiny.
    int exponent;
    const long double fraction = std::frexp(log2_step, &exponent);
    series_.log2_step = double(std::ldexp(std::round(std::ldexp(fraction, 33)), exponent - 33));
    series_.correction = double((log2_step - series_.log2_step) * std::log(2.0L));
  }

  const Series& series() const { return series_; }

 private:
  double base_;
  std::vector<double> turns_;
  Series series_{};
};

}  // namespace rope::python
