// The indices that place tokens in pages and slots in groups change between replays, so they are
// checked each time an op runs.
#pragma once

#include "ops.h"

namespace shardline {

// Throws std::out_of_range, with a message made of its arguments, unless 0 <= value < size.
void check_range(const char* what, Index value, const char* where, Index size);

// Throws std::out_of_range unless each token's row, position and pages so far all exist.
void check_batch(const Batch& batch, Index tokens, const Cache& cache);

// Throws std::out_of_range unless the rope table has each token's position.
void check_positions(const Batch& batch, Index tokens, const Table<float>& rope,
                     Array<std::int32_t> offsets = {});

// Throws std::out_of_range unless each choice is a group or -1.
void check_choices(Array<std::int32_t> choices, Index count, const Groups& groups);

// Throws std::out_of_range unless the bounds rise within the order, and the slots there all exist.
void check_groups(const Groups& groups);

// Throws std::out_of_range unless each sequence's tokens and slots all exist.
void check_states(const States& states, Index tokens);

}  // namespace shardline
