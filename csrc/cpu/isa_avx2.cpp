#include "cpu/rope_kernel.h"
#include "cpu/simd_avx2.h"

namespace rope::cpu {

void rope_avx2(const Params& p, const Tiling& tiling, int64_t begin, int64_t end, char* scratch) {
  rope_tokens<Avx2>(p, tiling, begin, end, scratch);
}

}  // namespace rope::cpu
