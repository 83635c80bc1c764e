// The boundary between the step loop and the code compiled once per instruction set.
//
// Only plain data may be declared here. An inline function would be compiled for several
// instruction sets, and the linker could keep a copy that this CPU cannot run.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace tokenmill {

// Every target computes on 16 logical lanes, whatever its registers hold, so sums fold alike.
constexpr int kLanes = 16;

// Weights lie in strips of 32 output columns: two panels of one vector each. A strip is
// contiguous, and its depth (the number of inputs) is padded with zeros to whole groups.
constexpr int kStripWidth = 2 * kLanes;
constexpr int kGroupSize = 64;
constexpr int kMaxTileHeight = 12;  // Rows whose sums are in registers at once.

// The float formats come first.
enum class Format {
  kF32,    // [depth][32] floats
  kF16,    // [depth][32] halves
  kBf16,   // [depth / 2][32] words, the even input in the low half
  kInt16,  // per group: scales, then [32][32] words of two signed inputs
  kInt8,   // per group: scales, then [16][32] words of four signed inputs
  kInt4,   // per group: scales, then [8][32] words; low nibbles hold four inputs, high the next
};

// A group's scales are 16 words of two bf16 values, the first panel's in the low half.
constexpr int kScaleBytes = 64;
constexpr int kInt16GroupBytes = kScaleBytes + kStripWidth * kGroupSize * 2;
constexpr int kInt8GroupBytes = kScaleBytes + kStripWidth * kGroupSize;
constexpr int kInt4GroupBytes = kScaleBytes + kStripWidth * kGroupSize / 2;

// One group of one row of activations, ready for int16 weights.
struct ShortGroup {
  int16_t codes[kGroupSize];
  float scale;
};

// The same for int8 and int4 weights.
struct ByteGroup {
  int8_t codes[kGroupSize];
  float scale;
  int32_t int4_start, int8_start;  // What a sum starts from, to cancel the weights' offset.
};

enum class Activation { kNone, kSilu, kGeluTanh, kSoftCap };

// What happens to a sum before it is stored, in this order.
struct Epilogue {
  const float* bias;  // In the order of the strips' columns, or null.
  Activation activation;
  float soft_cap;
  bool gated;  // The first panel, activated, multiplies the second.
  bool accumulate;
};

// Consecutive strips of one format, times consecutive tiles of prepared rows.
struct Product {
  Format format;
  const uint8_t* strips;
  size_t strip_bytes;
  int first_strip, num_strips;
  int depth;
  const uint8_t* tiles;
  size_t row_bytes;
  int num_rows, tile_height;  // Only the last tile may be shorter.
  float* out;
  size_t out_stride;
  Epilogue epilogue;
  bool bypass_cache;  // Keep the weights out of the last-level cache.
};

struct NormWeights {
  const float* weight;  // Padded with zeros to whole vectors, as is the bias.
  const float* bias;    // Or null.
  int length;
  float eps;
  bool centered, accumulate;
};

// A block has two halves for each layer and head, of int16 codes followed by a float scale for
// each position: keys as [head size / 2][16 positions][2], then values as [8][head size][2].
constexpr int kBlockSize = kLanes;
constexpr int kCacheScaleBytes = kBlockSize * sizeof(float);
constexpr int kMaxHeadSize = 256;

// Softmax runs over segments at fixed absolute positions, folded in ascending order.
constexpr int kSegmentSize = 256;
constexpr int kMaxQueries = 96;  // In one attention task.

// One query head of one row.
struct Query {
  const float* q;
  float* out;
  const int32_t* blocks;
  int begin, end;  // The positions it sees.
  int shared;      // Positions below this lie in the same blocks as the previous query's.
};

struct AttentionTask {
  const Query* queries;
  int num_queries;
  const uint8_t* cache;  // This layer's and head's keys in block 0.
  size_t block_stride;   // In bytes.
  int head_size;
  float scale, soft_cap;  // A cap of 0 is none.
};

// Attention over some positions, not yet divided by the total weight.
struct alignas(64) Partial {
  float sums[kMaxHeadSize];
  float max, total;
};

constexpr int kScoreStride =
    kSegmentSize + 2 * kLanes;  // The padding spreads rows over cache sets.

struct alignas(64) AttentionScratch {
  int16_t q[kMaxQueries][kMaxHeadSize];
  float q_scales[kMaxQueries];
  Partial folded[kMaxQueries];
  // Of the current tile and segment.
  float scores[kMaxTileHeight][kScoreStride];
  int16_t weights[kMaxTileHeight][kScoreStride];
  uint32_t sums[kMaxTileHeight][kMaxHeadSize + kLanes];
  Partial segment[kMaxTileHeight];
};

struct Kernels {
  const char* name;
  int float_tile_height, int_tile_height;
  bool pairs_strips;  // A lone row reads the two halves of its strips side by side.

  // Loading. `strip` is in a float format. `balance` multiplies the weights of each input.
  void (*measure_inputs)(Format format, const uint8_t* strip, int depth, uint64_t* energies);
  void (*convert_strip)(Format from, const uint8_t* strip, Format to, uint8_t* out, int depth,
                        const float* balance);
  // Writes the `depth` weights of one output column. `input_scales` is as for `quantize_row`.
  void (*read_column)(Format format, const uint8_t* strip, int column, int depth,
                      const float* input_scales, float* out);

  // Products. A row goes to slot `row` of a tile of `height` rows.
  void (*copy_row)(const float* x, int depth, uint8_t* tile, int row, int height);
  void (*round_row)(const float* x, int depth, uint8_t* tile, int row, int height);  // To int16.
  void (*quantize_row)(const float* x, const float* input_scales, int depth, uint8_t* tile, int row,
                       int height);
  void (*multiply)(const Product& product);

  void (*norm)(const NormWeights& weights, const float* x, float* out);
  void (*rotate)(float* heads, int num_heads, int head_size, const float* cosines,
                 const float* sines, int num_pairs);
  void (*cache_head)(const float* key, const float* value, int head_size, uint8_t* keys, int slot);

  void (*attend)(const AttentionTask& task, AttentionScratch& scratch);
  // The same in two phases, for more tasks: one segment at a time, then each query's fold.
  void (*attend_segment)(const AttentionTask& task, int segment, AttentionScratch& scratch,
                         Partial* out, size_t out_stride);
  void (*fold_segments)(const Partial* segments, int count, int head_size, float* out);

  // Sampling. `count` is a multiple of 64.
  int (*argmax)(const float* x, int count);
  int (*count_at_least)(const float* x, int count, float threshold);
  float (*sum_at_least)(const float* x, int count, float threshold);
  // out = exp((x - max) * scale), or 0 where x < min_x or the result < min_out.
  void (*exponentiate)(const float* x, int count, float max, float scale, float min_x,
                       float min_out, float* out);

  // The machine's limits, for benchmarks. The results only keep the work from being dropped.
  float (*read_memory)(const uint8_t* data, size_t bytes, int streams, bool prefetching);
  float (*multiply_add)(int64_t vectors);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kNeonKernels;

}  // namespace tokenmill
