#include "instruction_sets.h"
#include "linear.h"

const shardline::Matmuls<shardline::Matrix> shardline::kAvx512Bf16 = {
#if defined(__AVX512BF16__)  // An older compiler lacks it.
    linear_as<Bfloat16Pairs>, grouped_linear_as<Bfloat16Pairs>
#endif
};
