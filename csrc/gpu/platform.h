// The differences between CUDA and HIP. The rest of this folder is written in CUDA's words.
#pragma once

#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define ROPE_HAS_FLOAT8
#include <cuda_fp8.h>
#endif

#undef NDEBUG  // or the header below may not declare __assert_fail
#include <cassert>

#include "gpu/variant.h"

#ifndef ROPE_DEVICE
#define ROPE_DEVICE __device__ inline __attribute__((always_inline))
#endif

#ifdef __HIPCC__
#define ROPE_GPU_PLATFORM "hip"
#define ROPE_GPU_DEVICE_TYPE kDLROCM
#define ROPE_SHARED_RUNTIME HIP_VERSION_MAJOR
#define ROPE_WARP_SIZE warpSize  // 32 or 64
#define ROPE_GRID_CONSTANT
#define ROPE_REGISTERS(count) __launch_bounds__(kMaxBlockThreads)  // AMD's budgets are other ones
#define cudaDevAttrMultiProcessorCount hipDeviceAttributeMultiprocessorCount
#define cudaDeviceGetAttribute hipDeviceGetAttribute
#define cudaErrorMemoryAllocation hipErrorOutOfMemory
#define cudaError_t hipError_t
#define cudaFuncAttributes hipFuncAttributes
#define cudaFuncGetAttributes hipFuncGetAttributes
#define cudaGetDevice hipGetDevice
#define cudaGetErrorString hipGetErrorString
#define cudaGetLastError hipGetLastError
#define cudaLaunchKernel hipLaunchKernel
#define cudaStream_t hipStream_t
#define cudaSuccess hipSuccess
#elif defined(__CUDACC__)
#define ROPE_GPU_PLATFORM "cuda"
#define ROPE_GPU_DEVICE_TYPE kDLCUDA
#define ROPE_WARP_SIZE 32  // warpSize is not a constant, and dividing by it is slow
// Allows each thread that many registers, by asking room for as many threads as would then fit.
#define ROPE_REGISTERS(count)                                                               \
  __launch_bounds__(resident_threads(count) / (resident_threads(count) / kMaxBlockThreads), \
                    resident_threads(count) / kMaxBlockThreads)
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
#define ROPE_GRID_CONSTANT __grid_constant__
#else
#define ROPE_GRID_CONSTANT  // so that an architecture list with such old cards still builds
#endif
#endif

#ifndef ROPE_SHARED_RUNTIME
#define ROPE_SHARED_RUNTIME 0
#endif

// The test suite's emulator defines these, to see the kernels' loads and stores and to call them.
#ifndef ROPE_OBSERVE_ACCESS
#define ROPE_KERNEL_HANDLE(kernel) reinterpret_cast<const void*>(kernel)
#define ROPE_OBSERVE_ACCESS(address, bytes, is_store)
#endif

// Stops the kernel, and fails the stream's next synchronisation. On AMD, printing the message
// gives every kernel scratch memory and makes it need PCIe atomics, so there it is a build option,
// as it is in torch.
#if defined(__HIPCC__) && !defined(USE_ROCM_KERNEL_ASSERT)
#define ROPE_FAIL(message) __builtin_trap()
#elif !defined(ROPE_FAIL)
#define ROPE_FAIL(message) __assert_fail(message, "fused_rope", 0, "RoPE")
#endif

// ptxas takes the call to return. Without the exit, it keeps registers and convergence for that.
#ifdef __CUDA_ARCH__
#define ROPE_EXIT asm volatile("exit;")
#else
#define ROPE_EXIT
#endif

#define ROPE_ASSERT(condition, message)      \
  do {                                       \
    if (__builtin_expect(!(condition), 0)) { \
      ROPE_FAIL(message);                    \
      ROPE_EXIT;                             \
      __builtin_unreachable();               \
    }                                        \
  } while (false)

namespace rope::gpu {

// Whether the hardware does. In software it takes more registers.
#ifdef ROPE_HAS_FLOAT8
constexpr bool kConvertsFloat8 = true;
#else
constexpr bool kConvertsFloat8 = false;
#endif

// The lowest budget of registers that is worth having. Turing holds only 1,024 threads at once.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 750
constexpr int kFewestRegisters = 64;
#else
constexpr int kFewestRegisters = 56;
#endif

#ifdef __HIPCC__

// A kernel's only argument, where the launch put it. Given the parameter itself, hipcc may copy
// all of it to each thread's scratch memory.
template <class Argument>
ROPE_DEVICE const Argument& without_a_copy(const Argument&) {
  return *(const Argument*)__builtin_amdgcn_kernarg_segment_ptr();
}

ROPE_DEVICE float half_to_float(uint16_t bits) { return float(bit_cast<_Float16>(bits)); }

ROPE_DEVICE uint32_t round_two(Half, float low, float high) {
  return bit_cast<uint16_t>(_Float16(low)) | uint32_t{bit_cast<uint16_t>(_Float16(high))} << 16;
}

template <class R>
ROPE_DEVICE R shuffle_xor(R value, int lane_mask) {
  return __shfl_xor(value, lane_mask);
}

// ROCm 5 has no usable bfloat16 type.
ROPE_DEVICE uint32_t round_two(BFloat16, float low, float high) {
  return narrow<BFloat16>(low).bits | uint32_t{narrow<BFloat16>(high).bits} << 16;
}

#else

template <class Argument>
ROPE_DEVICE const Argument& without_a_copy(const Argument& argument) {
  return argument;  // ROPE_GRID_CONSTANT sees to it
}

// The mask may name threads that have exited: only the others are waited for.
template <class R>
ROPE_DEVICE R shuffle_xor(R value, int lane_mask) {
  return __shfl_xor_sync(0xffffffffu, value, lane_mask);
}

ROPE_DEVICE float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

ROPE_DEVICE uint32_t round_two(Half, float low, float high) {
  return bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

ROPE_DEVICE uint32_t round_two(BFloat16, float low, float high) {
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

#endif

// What to_float8 gives, two values to each result, with the first in the low byte. NVIDIA has no
// instruction for e4m3fnuz, and leaves it to the general kernels: see kTunesFnuz.
template <bool kGeneral, int N>
ROPE_DEVICE void round_to_float8(const float (&values)[2 * N], Storage storage,
                                 uint16_t (&rounded)[N]) {
#ifdef ROPE_HAS_FLOAT8
  const auto round_all = [&](__nv_fp8_interpretation_t format) ROPE_INLINE_LAMBDA {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float2 two{values[2 * i], values[2 * i + 1]};
      rounded[i] = __nv_cvt_float2_to_fp8x2(two, __NV_SATFINITE, format);
    }
  };
  if (storage == Storage::kFloat8E4M3) return round_all(__NV_E4M3);
  if (!kGeneral || storage == Storage::kFloat8E5M2) return round_all(__NV_E5M2);
#endif
  if (!kGeneral && !kTunesFnuz && storage != Storage::kFloat8E4M3) storage = Storage::kFloat8E5M2;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    rounded[i] = to_float8(values[2 * i], storage) | to_float8(values[2 * i + 1], storage) << 8;
#ifdef __CUDA_ARCH__
    asm volatile("" : "+h"(rounded[i]));  // or nvcc interleaves them all, and runs out of registers
#endif
  }
}

// With programmatic dependent launch, a kernel may start before the one ahead of it in the stream
// has ended. It must come here before it touches memory. After an ordinary launch there is nothing
// to wait for.
ROPE_DEVICE void wait_for_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// nvcc sometimes splits the store of a 16-byte struct into four, but it cannot split this.
template <class Access>
ROPE_DEVICE void store_whole(Access* to, const Access& value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Access) == 16) {
    const uint4 words = bit_cast<uint4>(value);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
    return;
  }
#endif
  *to = value;
}

// Multiplies if `condition` holds, in one instruction where the GPU has predicates.
ROPE_DEVICE void multiply_if(bool condition, float factor, float& product) {
#ifdef __CUDA_ARCH__
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p mul.rn.f32 %0, %0, %1; }"
      : "+f"(product)
      : "f"(factor), "r"(int(condition)));
#else
  if (condition) product *= factor;
#endif
}

// Adds a * b to `sum` if `condition` holds, in one instruction where the GPU has predicates.
template <class R>
ROPE_DEVICE void multiply_add_if(bool condition, R a, R b, R& sum) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(R) == 4) {
    asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
        : "+f"(sum)
        : "f"(a), "f"(b), "r"(int(condition)));
    return;
  }
#endif
  if (condition) sum = multiply_add(a, b, sum);
}

// ptxas merges this into the conversions to float8, as it does not a shift and an or.
ROPE_DEVICE uint32_t joined(uint16_t low, uint16_t high) {
#ifdef __CUDA_ARCH__
  uint32_t both;
  asm("mov.b32 %0, {%1, %2};" : "=r"(both) : "h"(low), "h"(high));
  return both;
#else
  return low | uint32_t{high} << 16;
#endif
}

// Within a last place, if neither `x` nor the result is subnormal.
template <class R>
ROPE_DEVICE R rough_reciprocal(R x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(R) == 4) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return 1 / x;
}

ROPE_DEVICE float inverse_sqrt(float x) { return rsqrtf(x); }
ROPE_DEVICE double inverse_sqrt(double x) { return rsqrt(x); }

// Of an angle from -2^31 to 2^31, where a turn is 2^32, for tensors of type T.
//
// For 16-bit tensors it takes NVIDIA's own instructions, which are stated to be within 2^-21.19
// from -pi to pi. With the angle's roundings, that is 7.5e-7.
template <class T>
ROPE_DEVICE void sin_cos(Real<T> angle, Real<T>& sin, Real<T>& cos) {
  if constexpr (sizeof(T) == 8) {
    sincospi(angle * 0x1p-31, &sin, &cos);
#ifndef __HIPCC__
  } else if constexpr (sizeof(T) == 2) {
    __sincosf(angle * (3.14159265358979f * 0x1p-31f), &sin, &cos);
#endif
  } else {
    sincospif(angle * 0x1p-31f, &sin, &cos);
  }
}

}  // namespace rope::gpu
