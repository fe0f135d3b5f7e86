// Every instruction set, whatever the processor has.
#include "instruction_sets.h"

const std::vector<shardline::Kernels>& shardline::instruction_sets() {
  static const std::vector<Kernels> sets = [] {
    std::vector<Kernels> all{kAvx512, kAvx512, kAvx2};
    all[0].name = "avx512_bf16", all[0].integers = kAvx512Vnni, all[0].pairs = kAvx512Bf16;
    all[2].name = "avx_vnni", all[2].integers = kAvxVnni;
    return all;
  }();
  return sets;
}
