#include "cpu/rope_kernel.h"
#include "cpu/simd_neon.h"

namespace rope::cpu {

void rope_neon(const Params& p, const Tiling& tiling, int64_t begin, int64_t end, char* scratch) {
  rope_tokens<Neon>(p, tiling, begin, end, scratch);
}

}  // namespace rope::cpu
