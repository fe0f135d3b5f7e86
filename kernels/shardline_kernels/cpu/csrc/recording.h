// A step's ops, kept to be run again. One recording serves every smaller step too: whatever an op
// has so many of for each token is cut down to the tokens that are replayed.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ops.h"

namespace shardline {

class Recording {
 public:
  explicit Recording(Index tokens) : tokens_(tokens) {
    if (tokens < 1) throw std::invalid_argument("a recording needs at least one token");
  }

  template <class Op, class... Operands>
  void add(Op op, Operands... operands) {
    (check_divisible(size_of(operands)), ...);
    ops_.emplace_back([=, recorded = tokens_](Index tokens) {
      op(shortened(operands, tokens, recorded)...);
    });
  }

  void replay(Index tokens) const {
    if (tokens < 1 || tokens > tokens_) {
      throw std::out_of_range("a recording of " + std::to_string(tokens_) +
                              " tokens cannot replay " + std::to_string(tokens));
    }
    for (const auto& op : ops_) op(tokens);
  }

 private:
  // The field of an operand that grows with the step, if it has one.
  static Index* size_of(Rows& rows) { return &rows.count; }
  static Index* size_of(Groups& groups) { return &groups.slots; }
  static Index* size_of(Count& count) { return &count.value; }
  template <class Operand>
  static Index* size_of(Operand&) {
    return nullptr;
  }

  template <class Operand>
  static Operand shortened(Operand operand, Index tokens, Index recorded) {
    if (Index* size = size_of(operand)) *size = *size / recorded * tokens;
    return operand;
  }

  void check_divisible(const Index* size) const {
    if (!size || *size % tokens_ == 0) return;
    throw std::invalid_argument("a recording of " + std::to_string(tokens_) +
                                " tokens cannot hold an operand of size " + std::to_string(*size));
  }

  Index tokens_;
  std::vector<std::function<void(Index)>> ops_;
};

}  // namespace shardline
