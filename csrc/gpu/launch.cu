#include <dlpack.h>

#include <stdexcept>
#include <string>

#include "gpu/launch.h"
#include "gpu/rope_kernel.h"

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

// Calls `visit` with `width` as a compile-time constant.
template <class T, int W = kWidestAccess / sizeof(T), class Visitor>
void with_width(int width, Visitor visit) {
  if constexpr (W > 1) {
    if (width < W) return with_width<T, W / 2>(width, visit);
  }
  visit(std::integral_constant<int, W>{});
}

}  // namespace

const char* const kPlatform = ROPE_GPU_PLATFORM;
const char* const kArchitectures = ROPE_GPU_ARCHITECTURES;
const int kDeviceType = ROPE_GPU_DEVICE_TYPE;

int current_device() {
  int device = -1;
  return problem_with(cudaGetDevice(&device)) ? -1 : device;
}

Device probe() {
  Device device{};
  int index = 0;
  cudaFuncAttributes attributes;
  const auto* kernel = reinterpret_cast<const void*>(&rope_kernel<float, 1>);
  // The first fails on a driver older than the runtime, the second on a card with no matching code.
  cudaError_t status = cudaGetDevice(&index);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, kernel);
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, index);
  }
  device.problem = problem_with(status);
  return device;
}

void rope(const Params& params, const Device& device, void* stream) {
  const Plan plan = make_plan(params, device.multiprocessors);
  void (*kernel)(Params, Plan, Grid) = nullptr;
  with_dtype(params.dtype, [&](auto element) {
    using T = decltype(element);
    with_width<T>(plan.width, [&](auto width) { kernel = rope_kernel<T, decltype(width)::value>; });
  });
  for_each_grid(plan, plan.box, ROPE_MAX_LAUNCH_THREADS, [&](const Grid& grid) {
    const int64_t blocks = ceil_div(grid.threads, plan.block_threads);
    launch(kernel, blocks, plan.block_threads, stream, params, plan, grid);
  });
}

}  // namespace rope::gpu
