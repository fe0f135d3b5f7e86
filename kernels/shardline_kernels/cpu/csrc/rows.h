// The ops at a step's two ends, which read and write the table of each sequence's tokens. They
// throw std::out_of_range for a row or a position that is outside it.
#pragma once

#include <algorithm>

#include "indices.h"

namespace shardline {

constexpr std::int32_t kRejected = -2;

inline std::int32_t& length_of(Index row, Table<std::int32_t> tokens, Array<std::int32_t> lengths) {
  check_range("row", row, "the table of tokens", tokens.count);
  return lengths[row];
}

inline std::int32_t& token_at(Index row, Index position, Table<std::int32_t> tokens) {
  check_range("position", position, "its row of tokens", tokens.width);
  return tokens[row][position];
}

inline void expand_chunks(Chunks chunks, Table<std::int32_t> tokens, Array<std::int32_t> lengths,
                          Inputs inputs, Count count) {
  for (Index token = 0, chunk = 0; token < count.value; ++token) {
    while (chunk < chunks.count && token >= chunks.starts[chunk + 1]) ++chunk;
    const Index row = chunks.rows[chunk];
    std::int32_t& length = length_of(row, tokens, lengths);
    const Index position = chunk == chunks.count ? 0 : length++;
    inputs.ids[token] = token_at(row, position, tokens);
    inputs.rows[token] = row;
    inputs.positions[token] = position;
    inputs.adapters[token] = chunks.adapters[chunk];
  }
}

inline void commit(Array<std::int32_t> ids, Array<std::int32_t> rows, Array<std::int32_t> later,
                   Count count, std::int32_t vocabulary, Table<std::int32_t> tokens,
                   Array<std::int32_t> lengths) {
  bool rejecting = false;
  for (Index draw = 0; draw < count.value; ++draw) {
    if (rejecting) {
      ids[draw] = kRejected;
    } else {
      std::int32_t& length = length_of(rows[draw], tokens, lengths);
      const Index position = length - later[draw];
      std::int32_t& token = token_at(rows[draw], position, tokens);
      rejecting = token != ids[draw];
      if (rejecting) length = position;
      token = std::clamp(ids[draw], 0, vocabulary - 1);
    }
    if (later[draw] == 0) rejecting = false;
  }
}

}  // namespace shardline
