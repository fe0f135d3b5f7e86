// The ops of interface.py as C++ sees them. Python has checked every dtype, shape and stride.
#pragma once

#include <cstdint>

namespace shardline {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// In the order of the tables in operands.py and ops.py.
enum class Dtype { kFloat32, kBfloat16, kFloat16, kFloat8, kInt8, kBfloat16Pairs };
enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kSigmoid, kIdentity };

// A dense vector. An optional one that is absent has no data.
template <class T>
struct Array {
  T* data;

  explicit operator bool() const { return data; }
  T& operator[](Index i) const { return data[i]; }
};

// How many tokens, or elements of tokens, an op takes.
struct Count {
  Index value;
};

// Activations: a float32 matrix, dense along its width. An optional one that is absent has no data.
struct Rows {
  float* data;
  Index count, width, stride;

  explicit operator bool() const { return data; }
  float* operator[](Index row) const { return data + row * stride; }
};

// A matrix that is looked up, so its size does not depend on the step's. It too may be absent.
template <class T>
struct Table {
  T* data;
  Index count, width, stride;

  explicit operator bool() const { return data; }
  T* operator[](Index row) const { return data + row * stride; }
};

// A weight, or its scales, as the checkpoint has it.
struct Strided {
  const void* data;
  Index output_stride, input_stride;

  template <class T>
  const T* row(Index output) const {
    return static_cast<const T*>(data) + output * output_stride;
  }
};

// Weights in column panels: see panels.h.
struct Matrix {
  void* data;
  Dtype dtype;
  Index outputs, inputs;
  float* scales;
  Index block;
  Dtype arithmetic;  // what activations are rounded to
};

// Integer weights in column panels: see integer_panels.h, and integers.py for what they mean.
struct IntegerMatrix {
  std::uint32_t* codes;
  Index bits;
  bool e2m1;
  Index outputs, columns;
  const void* scales;
  Dtype scale_dtype;
  Index planes, block;
  const float* superscales;
  Index superblock;
  const std::int32_t* sources;
  Dtype arithmetic;
};

struct Groups {
  std::int32_t *order, *bounds;
  Index slots, count;
};

constexpr Index kPageTokens = 16;

// One layer's keys and values: see cache.h.
struct Cache {
  void* data;
  Dtype dtype;
  Index pages, kv_heads, head_size, page_stride, head_stride;
};

struct Batch {
  const std::int32_t *positions, *rows, *page_table;
  Index table_rows, table_width, table_stride;

  const std::int32_t* pages_of(Index token) const {
    return page_table + rows[token] * table_stride;
  }
};

// The heads of which a source's Rows and a target's each view the first.
struct HeadParts {
  Index count, source_stride, target_stride;
};

// Which keys a query sees, and what becomes of their scores.
struct Scoring {
  Index window;
  bool chunked;
  const float* sinks;  // or none
};

// A step's sequences, and a recurrent layer's states. Each reads one slot and writes one, and one
// more for each token that has a draft slot.
struct States {
  const std::int32_t *starts, *positions, *sources, *targets;
  Index sequences;
  float* data;
  Index slots, heads, slot_stride, head_stride;
  const std::int32_t* drafts;
  Index draft_count;  // not a Count: it has nothing to do with the step's size

  float* of(Index slot, Index head) const { return data + slot * slot_stride + head * head_stride; }
  float* target(Index sequence, Index head) const { return of(targets[sequence], head); }

  // None at a sequence's start.
  const float* source(Index sequence, Index head) const {
    return positions[starts[sequence]] ? of(sources[sequence], head) : nullptr;
  }

  // Of a sequence's tokens, only those before this one can have a draft slot.
  Index drafts_end(Index sequence) const {
    const Index last = starts[sequence + 1] - 1;
    return last < draft_count ? last : draft_count;
  }

  // None for a token that has no draft slot.
  float* draft(Index sequence, Index token, Index head) const {
    return token < drafts_end(sequence) && drafts[token] != -1 ? of(drafts[token], head) : nullptr;
  }
};

struct Routing {
  const float* bias;  // or none
  Index groups, kept;
  bool normalize;
};

struct Chunks {
  const std::int32_t *starts, *rows, *adapters;
  Index count;
};

struct Inputs {
  std::int32_t *ids, *rows, *positions, *adapters;
};

struct Draws {
  const float* temperature;
  const std::int32_t* top_k;
  const float *top_p, *min_p;
  const std::int64_t* seed;
  const std::int32_t* position;
};

template <class Weight>
struct Matmuls {
  void (*linear)(Rows x, Weight weight, Array<float> bias, Rows out);
  void (*grouped_linear)(Rows x, Weight weights, Groups groups, Rows out, bool accumulate);
};

// The ops as compiled for one instruction set.
struct Kernels {
  const char* name;
  Index panel_width;
  Matmuls<Matrix> floats, pairs;  // the latter only where there are bfloat16 dot products
  Matmuls<IntegerMatrix> integers;
  void (*fill)(Matrix matrix, Index index, Index first_output, Index outputs, Strided rows,
               Strided scales);
  void (*fill_integers)(IntegerMatrix matrix, Index index, Index first_output,
                        Table<std::uint8_t> codes);
  void (*quantize)(Rows rows, Index bits, Array<std::uint8_t> codes, Array<std::uint16_t> scales);
  void (*topk_softmax)(Rows logits, bool normalize, Array<std::int32_t> choices, Rows topk_weights);
  void (*topk_sigmoid)(Rows logits, Routing routing, float scale, Array<std::int32_t> choices,
                       Rows topk_weights);
  void (*group)(Array<std::int32_t> choices, Index repeats, Groups groups);
  void (*combine)(Rows x, Rows topk_weights, Rows out);
  void (*embed)(Array<std::int32_t> ids, Matrix table, Index first_id, Rows out, float scale);
  void (*embed_integers)(Array<std::int32_t> ids, IntegerMatrix table, Index first_id, Rows out,
                         float scale);
  void (*add)(Rows residual, Rows update);
  void (*soft_cap)(Rows x, float cap);
  void (*norm_heads)(Rows x, Array<float> weight, Index head_size, float eps);
  void (*rms_norm)(Rows residual, Rows update, Array<float> weight, float eps, Rows out);
  void (*layer_norm)(Rows residual, Rows update, Array<float> weight, Array<float> bias, float eps,
                     Rows out);
  void (*activate)(Activation kind, Rows x, Rows up, Rows out);
  void (*clamped_swiglu)(Rows gate, Rows up, float alpha, float limit, Rows out);
  void (*rotate)(Rows x, HeadParts heads, Table<float> rope, Batch batch,
                 Array<std::int32_t> offsets, bool interleaved, Rows out);
  void (*rotate_and_cache)(Rows q, Rows k, Rows v, Table<float> rope, Batch batch, Cache cache);
  void (*paged_attention)(Rows q, Cache cache, Batch batch, float scale, Rows out,
                          Scoring scoring, float softcap);
  void (*cache_latents)(Rows x, Batch batch, Cache cache);
  void (*latent_attention)(Rows q, Cache cache, Batch batch, float scale, Rows out);
  void (*causal_conv)(Rows x, Table<float> weight, States states, Rows out);
  void (*gated_delta_rule)(Rows qkv, Rows forget, Rows write, Array<float> rate, Array<float> bias,
                           States states, Rows out);
  void (*sample)(Rows logits, Index first_id, Draws draws, Array<float> scores,
                 Array<std::int32_t> ids);
};

}  // namespace shardline
