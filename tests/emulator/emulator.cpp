// Runs a grid one thread at a time, and refuses what a GPU would refuse.
#include <cuda_runtime.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

State state{};

namespace {

cudaError_t last_error = cudaSuccess, kernel_error = cudaSuccess;

cudaError_t report(int64_t error) {
  if (error != cudaSuccess) last_error = cudaError_t(error);
  return cudaError_t(error);
}

}  // namespace

void observe(const void* address, int bytes, bool is_store) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) kernel_error = cudaErrorMisalignedAddress;
  if (!state.trace || state.trace_length++ >= state.trace_capacity) return;
  int64_t* record = state.trace + 4 * (state.trace_length - 1);
  record[0] = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  record[1] = reinterpret_cast<int64_t>(address);
  record[2] = bytes;
  record[3] = is_store;
}

cudaError_t run_grid(dim3 grid, dim3 block, const std::function<void()>& thread) {
  if (state.launch_error) return report(state.launch_error);
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024) {
    return report(cudaErrorInvalidConfiguration);
  }
  ++state.launches;
  state.launch_device = state.current_device;
  gridDim = grid;
  blockDim = block;
  kernel_error = cudaSuccess;
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < block.x; ++threadIdx.x) thread();
  }
  return report(kernel_error);
}

}  // namespace emulator

using emulator::report;
using emulator::state;

extern "C" __attribute__((visibility("default"))) emulator::State* emulator_state() {
  return &state;
}

cudaError_t cudaGetDevice(int* device) {
  *device = int(state.current_device);
  return report(state.driver_error);
}

cudaError_t cudaGetLastError() { return std::exchange(emulator::last_error, cudaSuccess); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  return report(state.image_error);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = int(state.multiprocessors);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidConfiguration: return "invalid configuration";
    case cudaErrorInsufficientDriver: return "the driver is too old";
    case cudaErrorNoKernelImageForDevice: return "no kernel image for the device";
    case cudaErrorMisalignedAddress: return "misaligned address";
  }
  return "unknown error";
}
