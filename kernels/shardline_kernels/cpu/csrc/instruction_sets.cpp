#include "instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace shardline {

std::vector<const Kernels*> instruction_sets() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__)
  // Older compilers' __builtin_cpu_supports does not know F16C.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq");
  if (avx512) sets.push_back(&kAvx512);
  if (avx2) sets.push_back(&kAvx2);
#endif
  sets.push_back(&kPortable);
  return sets;
}

}  // namespace shardline
