// A placement's contents change between replays, so they are checked each time an op runs.
#pragma once

#include "ops.h"

namespace shardline {

// Throws std::out_of_range unless each token's row, position and pages so far all exist.
void check_placement(const Placement& at, Index tokens, const Cache& cache);

// Throws std::out_of_range unless the rope table has each token's position.
void check_positions(const Placement& at, Index tokens, const Rows& rope);

}  // namespace shardline
