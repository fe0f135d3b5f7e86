#include "instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace shardline {
namespace {

std::vector<Kernels> detect() {
  std::vector<Kernels> sets{kPortable};
#if defined(__x86_64__)
  const auto add = [&](Kernels base, const char* name) -> Kernels& {
    Kernels& added = *sets.insert(sets.begin(), base);
    added.name = name;
    return added;
  };
  // Older compilers' __builtin_cpu_supports knows neither F16C nor the features of leaf 7.1.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const unsigned newer = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) ? eax : 0;
  constexpr unsigned kHasAvxVnni = 1 << 4, kHasAvx512Bf16 = 1 << 5;

  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return sets;
  add(kAvx2, "avx2");
  if (newer & kHasAvxVnni) add(kAvx2, "avx_vnni").integers = kAvxVnni;
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))) {
    return sets;
  }
  add(kAvx512, "avx512");
  if (!__builtin_cpu_supports("avx512vnni")) return sets;
  add(kAvx512, "avx512_vnni").integers = kAvx512Vnni;
  if (newer & kHasAvx512Bf16) add(sets.front(), "avx512_bf16").pairs = kAvx512Bf16;
#endif
  return sets;
}

}  // namespace

const std::vector<Kernels>& instruction_sets() {
  static const std::vector<Kernels> sets = detect();
  return sets;
}

}  // namespace shardline
