// The kernels are compiled once for each instruction set, and chosen at run time.
#pragma once

#include <vector>

#include "ops.h"

namespace shardline {

extern const Kernels kAvx512, kAvx2, kPortable;

// Dot-product instructions change only some matmuls, so only those are compiled for them.
extern const Matmuls<IntegerMatrix> kAvx512Vnni, kAvxVnni;
extern const Matmuls<Matrix> kAvx512Bf16;

// Those that this processor can run, best first.
const std::vector<Kernels>& instruction_sets();

}  // namespace shardline
