#include "cpu/run.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/tiling.h"

namespace rope::cpu {
namespace {

constexpr int64_t kElementsPerThread = 32 * 1024;
constexpr int kMaxTileTokens = 64;

struct InstructionSet {
  const char* name;
  Worker* rope;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with these two has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back({"avx2", rope_avx2});
  }
#elif defined(__aarch64__)
  sets.push_back({"neon", rope_neon});
#endif
  sets.push_back({"portable", rope_portable});
  return sets;
}

const std::vector<InstructionSet> available = detect();
std::atomic<const InstructionSet*> selected{&available.front()};

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

Tiling make_tiling(const Params& p) {
  const Operand* operands_end = p.operands + p.operand_count;
  const Strides& s = p.operands[0].out_strides;
  Tiling tiling{};
  tiling.batch_is_inner = p.tokens == 1 || (p.batch > 1 && s.batch < s.token);
  tiling.inner = tiling.batch_is_inner ? p.batch : p.tokens;
  tiling.outer = tiling.batch_is_inner ? p.tokens : p.batch;

  const int64_t real_size = std::max(size_of(p.dtype), 4);
  const int64_t coefficients = coefficient_arrays(p) * padded(p.pairs) * real_size;
  const bool staged = std::any_of(p.operands, operands_end, is_staged);
  const int64_t staging = staged ? 2 * padded(p.head_dim) * size_of(p.dtype) : 0;
  tiling.coefficients_at = padded(p.pairs) * sizeof(double);
  const int64_t fitting = (kStackScratch - tiling.coefficients_at) / (coefficients + staging + 1);
  tiling.tile_tokens = int(std::clamp<int64_t>(fitting, 1, kMaxTileTokens));
  tiling.staging_at = tiling.coefficients_at + tiling.tile_tokens * coefficients;
  tiling.scratch_bytes = tiling.staging_at + tiling.tile_tokens * staging;
  return tiling;
}

// Calls work(thread, threads) on each of at most `threads` threads. libgomp is the copy that torch
// has already loaded, so the two share one pool.
template <class Work>
void in_parallel([[maybe_unused]] int threads, Work work) {
#ifdef _OPENMP
  if (threads > 1 && !forked) {
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), omp_get_num_threads());
    return;
  }
#endif
  work(0, 1);
}

}  // namespace

#ifdef _OPENMP
const bool kThreaded = true;
#else
const bool kThreaded = false;
#endif

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available) names.push_back(set.name);
  return names;
}

void select_instruction_set(const std::string& name) {
  const auto named = [&](const InstructionSet& set) { return name == set.name; };
  const auto found = std::find_if(available.begin(), available.end(), named);
  if (found == available.end()) throw std::invalid_argument("this processor cannot run " + name);
  selected = &*found;
}

int64_t useful_threads(const Params& p) {
  const int64_t tokens = p.batch * p.tokens;
  return std::min(tokens, ceil_div(tokens * p.heads() * p.head_dim, kElementsPerThread));
}

void advise_fresh_output([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < (4 << 20)) return;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + page - 1) / page * page;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / page * page;
  madvise(reinterpret_cast<void*>(begin), end - begin,
          MADV_HUGEPAGE);  // a refusal costs only speed
#endif
}

void rope(const Params& p, int threads) {
  const Tiling tiling = make_tiling(p);
  const int64_t tokens = p.batch * p.tokens;
  Worker* worker = selected.load()->rope;
  // Allocated out here, where a failure can be thrown.
  std::vector<char> heap(tiling.scratch_bytes > kStackScratch ? threads * tiling.scratch_bytes : 0);
  in_parallel(threads, [&](int thread, int team) {
    alignas(kScratchAlignment) char stack[kStackScratch];
    char* scratch = heap.empty() ? stack : heap.data() + thread * tiling.scratch_bytes;
    worker(p, tiling, tokens * thread / team, tokens * (thread + 1) / team, scratch);
  });
}

}  // namespace rope::cpu
