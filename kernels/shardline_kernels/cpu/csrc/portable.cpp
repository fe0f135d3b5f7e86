#include "kernels.h"

const shardline::Kernels shardline::kPortable = compiled_as("portable");
