#include "instruction_sets.h"
#include "integer_linear.h"

const shardline::Matmuls<shardline::IntegerMatrix> shardline::kAvxVnni = kIntegerMatmuls;
