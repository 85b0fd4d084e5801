// Adds up the rows that the blocks of a backward pass have left, into the gradients of both
// weights. There are no atomics, so the result is the same on every run.
#include "gpu/factors.h"
#include "gpu/kernels.h"

namespace rope::gpu {

template <class R>
__global__ void ROPE_REGISTERS(64) weight_grads_kernel(const ROPE_GRID_CONSTANT WeightGrads work) {
  constexpr int kColumns = WeightGrads::kBlockColumns, kShares = WeightGrads::kBlockShares;
  __shared__ R by_share[kShares][kColumns];
  const WeightGrads::Weight& weight = without_a_copy(work).weights[blockIdx.y];
  const int column = int(blockIdx.x * kColumns + threadIdx.x);
  const bool exists = column < weight.width;
  wait_for_previous_kernel();
  R total = 0;
  if (exists) {
    const R* sums = static_cast<const R*>(weight.sums) + column;
#pragma unroll 8
    for (int row = int(threadIdx.y); row < weight.rows; row += kShares) {
      total += packet_at<1>(sums + int64_t{row} * weight.width)[0];
    }
  }
  by_share[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0 || !exists) return;
#pragma unroll
  for (int share = 1; share < kShares; ++share) total += by_share[share][threadIdx.x];
  with_dtype(weight.dtype, [&](auto element) ROPE_INLINE_LAMBDA {
    using E = decltype(element);
    store_one(static_cast<E*>(weight.grad) + column, Real<E>(total));
  });
}

const void* weight_grads_kernel_for(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? ROPE_KERNEL_HANDLE(weight_grads_kernel<double>)
                                  : ROPE_KERNEL_HANDLE(weight_grads_kernel<float>);
}

}  // namespace rope::gpu
