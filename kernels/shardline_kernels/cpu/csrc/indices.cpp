#include "indices.h"

#include <stdexcept>
#include <string>

namespace shardline {

void check_range(const char* what, Index value, const char* where, Index size) {
  if (0 <= value && value < size) return;
  throw std::out_of_range(std::string(what) + " " + std::to_string(value) + " is outside " + where +
                          ", which holds " + std::to_string(size));
}

void check_batch(const Batch& batch, Index tokens, const Cache& cache) {
  Index checked = 0;  // pages of the current sequence
  for (Index token = 0; token < tokens; ++token) {
    const Index position = batch.positions[token];
    check_range("row", batch.rows[token], "the page table", batch.table_rows);
    check_range("position", position, "its row of the page table", batch.table_width * kPageTokens);
    if (token > 0 && batch.rows[token] != batch.rows[token - 1]) checked = 0;
    for (; checked <= position / kPageTokens; ++checked) {
      check_range("page", batch.pages_of(token)[checked], "the cache", cache.pages);
    }
  }
}

void check_positions(const Batch& batch, Index tokens, const Table<float>& rope,
                     Array<std::int32_t> offsets) {
  for (Index token = 0; token < tokens; ++token) {
    if (offsets) check_range("row", batch.rows[token], "the page table", batch.table_rows);
    const Index offset = offsets ? offsets[batch.rows[token]] : 0;
    check_range("position", batch.positions[token] + offset, "the rope table", rope.count);
  }
}

void check_choices(Array<std::int32_t> choices, Index count, const Groups& groups) {
  for (Index slot = 0; slot < count; ++slot) {
    if (choices[slot] != -1) check_range("choice", choices[slot], "the matrix", groups.count);
  }
}

void check_groups(const Groups& groups) {
  for (Index i = 0, least = 0; i <= groups.count; least = groups.bounds[i++]) {
    if (least <= groups.bounds[i] && groups.bounds[i] <= groups.slots) continue;
    throw std::out_of_range("bound " + std::to_string(groups.bounds[i]) + " is outside " +
                            std::to_string(least) + " to " + std::to_string(groups.slots));
  }
  for (Index i = groups.bounds[0]; i < groups.bounds[groups.count]; ++i) {
    check_range("slot", groups.order[i], "the output", groups.slots);
  }
}

void check_states(const States& states, Index tokens) {
  for (Index i = 0; i < states.sequences; ++i) {
    if (states.starts[i] >= states.starts[i + 1]) continue;
    check_range("token", states.starts[i], "the step", tokens);
    check_range("token", states.starts[i + 1] - 1, "the step", tokens);
    check_range("slot", states.sources[i], "the states", states.slots);
    check_range("slot", states.targets[i], "the states", states.slots);
    for (Index token = states.starts[i]; token < states.drafts_end(i); ++token) {
      const Index slot = states.drafts[token];
      if (slot != -1) check_range("draft slot", slot, "the states", states.slots);
    }
  }
}

}  // namespace shardline
