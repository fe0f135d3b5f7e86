// The kernels are compiled once for each instruction set, and chosen at run time.
#pragma once

#include <vector>

#include "ops.h"

namespace shardline {

extern const Kernels kAvx512, kAvx2, kPortable;

// Those that this processor can run, best first.
std::vector<const Kernels*> instruction_sets();

}  // namespace shardline
