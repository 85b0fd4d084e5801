// The kernels, by dtype and vector width. Each has a file of its own, so they compile in parallel.
#pragma once

#include "gpu/plan.h"

namespace rope::gpu {

using RopeKernel = void(Params, Plan, Grid);
using FusedKernel = void(Params, Fusion, Plan, Grid);

RopeKernel* rope_kernel_for(Dtype dtype, int width);
FusedKernel* fused_kernel_for(Dtype dtype, int width);
FusedKernel* backward_kernel_for(Dtype dtype, int width);

enum class Widths { kAll, kWidestAndNarrowest };

template <Widths kWidths, int W, class T, class Instantiate>
auto with_width(int width, T element, Instantiate instantiate) {
  if constexpr (W > 1) {
    constexpr int kNext = kWidths == Widths::kAll ? W / 2 : 1;
    if (width < W) return with_width<kWidths, kNext>(width, element, instantiate);
  }
  return instantiate(element, std::integral_constant<int, W>{});
}

// Returns instantiate(element, width), with a value of the dtype and a compile-time width.
template <class Kernel, Widths kWidths, class Instantiate>
Kernel* choose_kernel(Dtype dtype, int width, Instantiate instantiate) {
  Kernel* kernel = nullptr;
  with_dtype(dtype, [&](auto element) {
    kernel = with_width<kWidths, kWidestAccess / sizeof(element)>(width, element, instantiate);
  });
  return kernel;
}

}  // namespace rope::gpu
