#include "cpu/rope_kernel.h"
#include "cpu/simd_portable.h"

namespace rope::cpu {

void rope_portable(const Params& p, const Tiling& tiling, int64_t begin, int64_t end,
                   char* scratch) {
  rope_tokens<Portable<float, 4>>(p, tiling, begin, end, scratch);
}

}  // namespace rope::cpu
