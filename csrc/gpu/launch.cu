#include <dlpack.h>

#include <stdexcept>
#include <string>

#include "gpu/describe.h"
#include "gpu/kernels.h"
#include "gpu/launch.h"
#include "gpu/platform.h"

// The most blocks along an axis of one launch. The emulator lowers it, to split calls that it can
// afford to run.
#ifndef ROPE_MAX_BLOCKS
#define ROPE_MAX_BLOCKS 65535
#endif

namespace rope::gpu {
namespace {

// Returns the message for a failure, and clears it so that no later call is blamed for it.
const char* problem_with(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  static_cast<void>(cudaGetLastError());
  return cudaGetErrorString(status);
}

cudaError_t try_to_start(const void* kernel, dim3 grid, dim3 block, void** arguments,
                         cudaStream_t stream, [[maybe_unused]] bool overlap) {
#ifndef __HIPCC__
  if (overlap) {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid, block, 0, stream, &attribute, 1};
    return cudaLaunchKernelExC(&config, kernel, arguments);
  }
#endif
  return cudaLaunchKernel(kernel, grid, block, arguments, 0, stream);
}

void start(const void* kernel, dim3 grid, dim3 block, void* argument, cudaStream_t stream,
           bool overlap) {
  const cudaError_t status = try_to_start(kernel, grid, block, &argument, stream, overlap);
  if (const char* problem = problem_with(status)) {
    throw std::runtime_error(std::string("fused_rope: the kernel launch failed: ") + problem);
  }
}

template <class Index>
void launch(const Params& params, const Fusion* fusion, const Plan& plan, cudaStream_t stream) {
  // In the order of Operation.
  const decltype(&rope_kernel_for) families[] = {rope_kernel_for, fused_kernel_for,
                                                 backward_kernel_for, across_kernel_for,
                                                 across_backward_kernel_for};
  const void* kernel = families[int(plan.choice.operation)](plan.choice);
  const dim3 block = plan.tokens_first
                         ? dim3(plan.block_tokens, plan.block_chunks)
                         : dim3(plan.block_chunks, plan.block_tokens * plan.block_groups);
  Work<Index> work = describe<Index>(params, fusion, plan);
  for_each_grid(plan, ROPE_MAX_BLOCKS, [&](const Blocks& origin, const Blocks& extents) {
    const dim3 grid(uint32_t(extents.groups), uint32_t(extents.inner), uint32_t(extents.outer));
    work.origin = origin;
    start(kernel, grid, block, &work, stream, plan.overlap);
  });
}

void finish_weight_grads(const Params& params, const Fusion& fusion, const Plan& plan,
                         cudaStream_t stream) {
  WeightGrads work = describe_weight_grads(params, fusion, plan);
  const int width = std::max(work.weights[0].width, work.weights[1].width);
  if (width == 0) return;
  const dim3 grid(uint32_t(ceil_div(width, WeightGrads::kBlockColumns)), params.operand_count);
  const dim3 block(WeightGrads::kBlockColumns, WeightGrads::kBlockShares);
  start(weight_grads_kernel_for(params.dtype), grid, block, &work, stream, plan.overlap);
}

void plan_and_launch(const Params& params, const Fusion* fusion, const Device& device,
                     cudaStream_t stream) {
  const Plan plan = make_plan(params, fusion, device, tuning, ROPE_MAX_BLOCKS);
  const auto with_index = plan.choice.fetch == Fetch::kGeneral ? launch<int64_t> : launch<uint32_t>;
  with_index(params, fusion, plan, stream);
  if (fusion && fusion->backward) finish_weight_grads(params, *fusion, plan, stream);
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
  cudaFuncAttributes attributes{};
  const void* kernel =
      rope_kernel_for({Operation::kRope, Dtype::kFloat32, 1, Fetch::kGeneral, Pairing::kHalves});
  // The first fails on a driver older than the runtime, the second on a card with no matching code.
  cudaError_t status = cudaGetDevice(&index);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, kernel);
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, index);
  }
  device.problem = problem_with(status);
#ifndef __HIPCC__
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    device.problem = "the driver is too old for the CUDA release that it was built with";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    device.problem = kCardLeftOut;
  }
  // What the code was compiled for, which may be older than the card.
  device.can_overlap = attributes.ptxVersion >= 90;
#endif
  if (status == cudaErrorMemoryAllocation) {
    throw std::runtime_error("fused_rope: the GPU has no free memory to load the kernels into");
  }
  return device;
}

void run(const Params& params, const Fusion* fusion, const Device& device, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  const auto suits_across = [](const Steps& t) { return t.rotated || (t.cached && !t.normalised); };
  if (!fusion || !fusion->across_heads ||
      std::all_of(fusion->of, fusion->of + params.operand_count, suits_across)) {
    return plan_and_launch(params, fusion, device, queue);
  }
  // The kernel of the norm across heads leaves q_nope, and v with its own norm, to a second launch.
  for (const bool across : {true, false}) {
    Params p = params;
    Fusion f = *fusion;
    f.across_heads = across;
    p.operand_count = 0;
    for (int i = 0; i < params.operand_count; ++i) {
      if (suits_across(fusion->of[i]) != across) continue;
      f.of[p.operand_count] = fusion->of[i];
      p.operands[p.operand_count++] = params.operands[i];
    }
    if (p.operand_count > 0) plan_and_launch(p, &f, device, queue);
  }
}

int64_t weight_sum_rows(const Params& params, const Fusion& fusion, const Device& device,
                        int operand) {
  return make_plan(params, &fusion, device, tuning, ROPE_MAX_BLOCKS).weight_sum_rows(operand);
}

}  // namespace rope::gpu
