#include <dlpack.h>

#include <stdexcept>
#include <string>

#include "gpu/kernels.h"
#include "gpu/launch.h"
#include "gpu/platform.h"

// The emulator lowers this, to split calls that it can afford to run.
#ifndef ROPE_MAX_LAUNCH_THREADS
#define ROPE_MAX_LAUNCH_THREADS (INT32_MAX - kMaxBlockThreads)
#endif

namespace rope::gpu {
namespace {

// Returns the message for a failure, and clears it so that no later call is blamed for it.
const char* problem_with(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  static_cast<void>(cudaGetLastError());
  return cudaGetErrorString(status);
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int block_threads, void* stream,
            const Arguments&... arguments) {
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  const cudaError_t status = cudaLaunchKernel(kernel, dim3(uint32_t(blocks)), dim3(block_threads),
                                              pointers, 0, static_cast<cudaStream_t>(stream));
  if (const char* problem = problem_with(status)) {
    throw std::runtime_error(std::string("fused_rope: the kernel launch failed: ") + problem);
  }
}

}  // namespace

const char* const kPlatform = ROPE_GPU_PLATFORM;
const char* const kArchitectures = ROPE_GPU_ARCHITECTURES;
const int kDeviceType = ROPE_GPU_DEVICE_TYPE;
const int kSharedRuntime = ROPE_SHARED_RUNTIME;

int current_device() {
  int device = -1;
  return problem_with(cudaGetDevice(&device)) ? -1 : device;
}

Device probe() {
  Device device{};
  int index = 0;
  cudaFuncAttributes attributes;
  const auto* kernel = reinterpret_cast<const void*>(rope_kernel_for(Dtype::kFloat32, 1));
  // The first fails on a driver older than the runtime, the second on a card with no matching code.
  cudaError_t status = cudaGetDevice(&index);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, kernel);
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, index);
  }
  device.problem = problem_with(status);
  if (status == cudaErrorMemoryAllocation) {
    throw std::runtime_error("fused_rope: the GPU has no free memory to load the kernels into");
  }
  return device;
}

void run(const Params& params, const Fusion* fusion, const Device& device, void* stream) {
  const Plan plan = make_plan(params, fusion, device.multiprocessors);
  for_each_grid(plan, plan.box, ROPE_MAX_LAUNCH_THREADS, [&](const Grid& grid) {
    const int64_t blocks = ceil_div(grid.threads, plan.block_threads);
    if (fusion) {
      const auto kernel_for = fusion->backward ? backward_kernel_for : fused_kernel_for;
      launch(kernel_for(params.dtype, plan.width), blocks, plan.block_threads, stream, params,
             *fusion, plan, grid);
    } else {
      launch(rope_kernel_for(params.dtype, plan.width), blocks, plan.block_threads, stream, params,
             plan, grid);
    }
  });
}

int64_t weight_sum_rows(const Params& params, const Fusion& fusion, const Device& device,
                        int operand) {
  const Plan plan = make_plan(params, &fusion, device.multiprocessors);
  return plan.box.extents[kBatch] * plan.box.extents[kToken] * plan.groups(operand);
}

}  // namespace rope::gpu
