// Runs a grid one thread at a time, and refuses what a GPU would refuse.
#include <cuda_runtime.h>

#include <algorithm>

#include "fibers.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

State state{};

namespace {

cudaError_t last_error = cudaSuccess, kernel_error = cudaSuccess;

cudaError_t report(int64_t error) {
  if (error != cudaSuccess) last_error = cudaError_t(error);
  return cudaError_t(error);
}

// The threads of a block that synchronises are fibers. A warp's go in step from shuffle to shuffle,
// and get as far as the next barrier before the next warp starts, so a missing barrier shows. A
// thread that has exited, or has gone another way, fails the launch.
enum class Stop { kExit, kShuffle, kBarrier };
constexpr unsigned kMaxThreads = 1024;

Fibers fibers;
bool in_fiber = false;
Stop stops[kMaxThreads];
double offered[2][kMaxThreads];  // in this round and the one before
unsigned rounds = 0;

void stop_at(Stop stop) {
  stops[threadIdx.x] = stop;
  if (in_fiber) {
    fibers.yield();
  } else {
    kernel_error = cudaErrorLaunchFailure;
  }
}

void run_warp_to_barrier(unsigned first) {
  const unsigned end = std::min(first + unsigned(state.warp_size), blockDim.x);
  do {
    for (threadIdx.x = first; threadIdx.x < end; ++threadIdx.x) {
      stops[threadIdx.x] = Stop::kExit;
      fibers.resume(threadIdx.x);
      if (stops[threadIdx.x] != stops[first]) kernel_error = cudaErrorLaunchFailure;
    }
    if (stops[first] != Stop::kExit) ++rounds;
  } while (stops[first] == Stop::kShuffle && kernel_error != cudaErrorLaunchFailure);
}

// Returns whether any thread synchronised.
bool run_block_in_step(const std::function<void()>& thread) {
  in_fiber = true;
  rounds = 0;
  fibers.start(blockDim.x, thread);
  do {
    for (unsigned first = 0; first < blockDim.x; first += unsigned(state.warp_size)) {
      run_warp_to_barrier(first);
      if (stops[first] != stops[0]) kernel_error = cudaErrorLaunchFailure;
    }
  } while (stops[0] != Stop::kExit && kernel_error != cudaErrorLaunchFailure);
  in_fiber = false;
  return rounds > 0;
}

}  // namespace

double shuffle_xor(double value, int lane_mask) {
  if (lane_mask >= state.warp_size || blockDim.x % state.warp_size != 0)
    kernel_error = cudaErrorLaunchFailure;
  double* values = offered[rounds % 2];
  values[threadIdx.x] = value;
  stop_at(Stop::kShuffle);
  return values[threadIdx.x ^ lane_mask];
}

void barrier() { stop_at(Stop::kBarrier); }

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
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > kMaxThreads) {
    return report(cudaErrorInvalidConfiguration);
  }
  ++state.launches;
  state.launch_device = state.current_device;
  gridDim = grid;
  blockDim = block;
  kernel_error = cudaSuccess;
  bool synchronises = true;  // until the first block shows that plain calls will do
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
    if (synchronises) {
      synchronises = run_block_in_step(thread);
    } else {
      for (threadIdx.x = 0; threadIdx.x < block.x; ++threadIdx.x) thread();
    }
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
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration";
    case cudaErrorInsufficientDriver: return "the driver is too old";
    case cudaErrorNoKernelImageForDevice: return "no kernel image for the device";
    case cudaErrorLaunchFailure: return "threads diverged at a shuffle or a barrier";
    case cudaErrorMisalignedAddress: return "misaligned address";
  }
  return "unknown error";
}
