// As much of CUDA as csrc/gpu uses, so that a host compiler builds that folder unchanged and runs
// its kernels on CPU tensors. emulator.cpp is the other half.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <utility>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

#define ROPE_GPU_PLATFORM "emulated"
#define ROPE_GPU_ARCHITECTURES ""
#define ROPE_GPU_DEVICE_TYPE kDLCPU
#define ROPE_GRID_CONSTANT
#define ROPE_WARP_SIZE int(emulator::state.warp_size)
#define ROPE_MAX_LAUNCH_THREADS emulator::state.max_launch_threads
#define ROPE_OBSERVE_ACCESS(address, bytes, is_store) emulator::observe(address, bytes, is_store)

struct dim3 {
  dim3(unsigned value = 0) : x(value) {}
  unsigned x;
};

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorMisalignedAddress = 716,
  cudaErrorLaunchFailure = 719,
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
struct cudaFuncAttributes {};
using cudaStream_t = struct CUstream_st*;

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

cudaError_t cudaGetDevice(int* device);
cudaError_t cudaGetLastError();
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);
const char* cudaGetErrorString(cudaError_t);

namespace emulator {

// Read and written from Python: see State in __init__.py.
struct State {
  int64_t multiprocessors, max_launch_threads, warp_size, current_device;
  int64_t driver_error, image_error, launch_error;  // what the runtime is to report
  int64_t launches, launch_device;
  int64_t* trace;  // if set, four numbers for each access: thread, address, bytes, is_store
  int64_t trace_capacity, trace_length;
};
extern State state;

void observe(const void* address, int bytes, bool is_store);
double shuffle_xor(double value, int lane_mask);
void barrier();
cudaError_t run_grid(dim3 grid, dim3 block, const std::function<void()>& thread);

template <class... Arguments, size_t... I>
void call(void (*kernel)(Arguments...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Arguments*>(arguments[I])...);
}

}  // namespace emulator

template <class... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  return emulator::run_grid(grid, block, [&] {
    emulator::call(kernel, arguments, std::index_sequence_for<Arguments...>{});
  });
}

template <class R>
R __shfl_xor_sync(unsigned, R value, int lane_mask) {
  return R(emulator::shuffle_xor(value, lane_mask));
}

inline void __syncthreads() { emulator::barrier(); }
inline float rsqrtf(float x) { return float(1 / std::sqrt(double{x})); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }

template <class R>
void sincospi(R x, R* sin, R* cos) {
  const long double radians = std::remainder(x, R(2)) * 3.141592653589793238462643383279503L;
  *sin = R(std::sin(double(radians)));
  *cos = R(std::cos(double(radians)));
}

inline void sincospif(float x, float* sin, float* cos) { sincospi(x, sin, cos); }
