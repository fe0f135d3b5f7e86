// Every kernel, for the instruction set that setup.py gives the including unit. They all live in
// unnamed namespaces, so that the linker cannot mistake one unit's copy for another's.
#pragma once

#include "activations.h"
#include "attention.h"
#include "cache.h"
#include "delta_net.h"
#include "experts.h"
#include "instruction_sets.h"
#include "integer_linear.h"
#include "latent_attention.h"
#include "linear.h"
#include "norms.h"
#include "panels.h"
#include "quantize.h"
#include "sampling.h"

namespace shardline {
namespace {

// A constant expression, since an initializer would run on processors that lack the instructions.
constexpr Kernels compiled_as(const char* name) {
  return {name,
          kPanelWidth,
          {linear, grouped_linear},
          {},
          kIntegerMatmuls,
          fill,
          fill_integers,
          quantize,
          topk_softmax,
          topk_sigmoid,
          group,
          combine,
          embed,
          embed_integers,
          add,
          soft_cap,
          norm_heads,
          rms_norm,
          layer_norm,
          activate,
          clamped_swiglu,
          rotate,
          rotate_and_cache,
          paged_attention,
          cache_latents,
          latent_attention,
          causal_conv,
          gated_delta_rule,
          sample};
}

}  // namespace
}  // namespace shardline
