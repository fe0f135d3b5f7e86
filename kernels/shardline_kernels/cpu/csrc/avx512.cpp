#include "kernels.h"

const shardline::Kernels shardline::kAvx512 = compiled_as("avx512");
