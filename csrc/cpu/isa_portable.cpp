#include "cpu/select.h"
#include "cpu/simd_portable.h"

namespace rope::cpu {

Kernels kernels_portable(const Params& params) {
  return select_kernels<Portable<float, 4>>(params);
}

}  // namespace rope::cpu
