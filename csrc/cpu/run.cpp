#include "cpu/run.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "cpu/walk.h"

namespace rope::cpu {
namespace {

constexpr int64_t kElementsPerThread = 32 * 1024;
constexpr size_t kKeptScratch = 1 << 20;  // the most bytes for each part that outlive a call

struct alignas(64) CacheLine {
  char bytes[64];
};

struct InstructionSet {
  const char* name;
  SelectKernels* kernels;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with these two has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16"))
    sets.push_back({"avx512_bf16", kernels_avx512_bf16});
  if (avx512) sets.push_back({"avx512", kernels_avx512});
  if (avx2) sets.push_back({"avx2", kernels_avx2});
#elif defined(__aarch64__)
  sets.push_back({"neon", kernels_neon});
#endif
  sets.push_back({"portable", kernels_portable});
  return sets;
}

const std::vector<InstructionSet> available = detect();
std::atomic<const InstructionSet*> selected{&available.front()};

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

template <class Work>
void for_each_part(int parts, Work work) {
  if (parts == 1 || forked || !openmp.parallel) {
    for (int part = 0; part < parts; ++part) work(part);
    return;
  }
  auto own_parts = [&] {
    const int threads = openmp.thread_count();  // which may be fewer than were asked for
    for (int part = openmp.thread_number(); part < parts; part += threads) work(part);
  };
  const auto call = [](void* function) { (*static_cast<decltype(own_parts)*>(function))(); };
  openmp.parallel(call, &own_parts, parts, 0);
}

}  // namespace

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

void run(const Params& params, const Fusion* fusion, int threads) {
  const Kernels kernels = selected.load()->kernels(params, fusion);
  const Tiling tiling(params, fusion);
  const int64_t lines = ceil_div(tiling.scratch_bytes(), sizeof(CacheLine));
  // The calling thread keeps the scratch memory of all the parts, since it alone can throw if there
  // is none to be had.
  thread_local std::vector<CacheLine> kept;
  std::vector<CacheLine> temporary;
  std::vector<CacheLine>& scratch = lines * sizeof(CacheLine) <= kKeptScratch ? kept : temporary;
  if (int64_t(scratch.size()) < threads * lines) scratch = std::vector<CacheLine>(threads * lines);
  CacheLine* const first = scratch.data();
  for_each_part(threads, [&](int part) {
    tiling.walk(kernels, part, threads, reinterpret_cast<char*>(first + part * lines));
  });
}

}  // namespace rope::cpu
