// The CPU back end as the binding sees it.
#pragma once

#include <string>
#include <vector>

#include "core/fusion.h"

namespace rope::cpu {

// The functions of an OpenMP runtime that `#pragma omp parallel` compiles to with g++. LLVM's and
// Intel's runtimes have them too.
struct OpenMp {
  void (*parallel)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int (*thread_number)(), (*thread_count)();
};

// The binding sets this to torch's. Without one, calls use only the calling thread.
inline OpenMp openmp{};

// Those that this processor can run, fastest first. The first is used unless another is selected.
std::vector<std::string> instruction_sets();
void select_instruction_set(const std::string& name);

// How many threads the call has enough work for.
int64_t useful_threads(const Params& params);

// Asks for huge pages under a large output that is about to be written for the first time. Page
// faults otherwise cost several times what the kernel does.
void advise_fresh_output(void* data, int64_t bytes);

// `fusion` is null for the plain rotation. Weight sums are float64, with a row for each thread.
void run(const Params& params, const Fusion* fusion, int threads);

}  // namespace rope::cpu
