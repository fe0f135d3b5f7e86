#include "kernels.h"

const shardline::Kernels shardline::kAvx2 = compiled_as("avx2");
