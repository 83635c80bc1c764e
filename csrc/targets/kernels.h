// The boundary between the ops and the code compiled once per instruction set.
//
// Only plain data may be declared here. An inline function would be compiled for several
// instruction sets, and the linker could keep a copy that this CPU cannot run.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "weights/formats.h"

namespace tokenmill {

constexpr int kMaxTileHeight = 12;  // Rows whose sums are in registers at once.

constexpr int kLeastPairedRows = 24;  // With fewer, pairing the weights costs more than it saves.

constexpr int kMaxBlockRows = 192;  // In one matmul task.
// Rows that would not stay in the second-level cache are read once for this many strips.
constexpr int kMaxSharingStrips = 4;
constexpr size_t kCachedRowBytes = 256 << 10;

// A larger step is split into passes, which keeps the buffers small and in cache.
// A program may ask for larger ones.
constexpr int kPassRows = 384;

// One group of one row of activations, for each RowType but floats.
template <int kSize>
struct ShortGroup {
  int16_t codes[kSize];
  float scale;
  uint32_t start;  // As in kernels/matmul_paired.h, for INT15.
};

template <int kSize>
struct ByteGroup {
  int8_t codes[kSize];
  float scale;
  float total;     // The sum of the rounded values, which the weights' minimum multiplies.
  uint32_t start;  // What a sum starts from, to cancel the weights' center.
};

// The same for the narrow formats.
template <int kSize>
struct QuadGroup {
  int8_t codes[kSize];
  uint32_t multipliers[kSize / 8];  // Of the scale: one in each half, for two words of codes.
  float scale;
  uint32_t start;
};

template <int kSize>
struct TwinGroups {
  int8_t codes[kSize];  // Woven as the weights are.
  float scale, totals[2];
  uint32_t start;  // For each half.
};

enum class Activation {
  kNone,
  kSilu,
  kGeluTanh,
  kSigmoid,
  kGelu,
  kGeluPolynomial,
  kTanh,
  kRelu,
  kRelu2,
  kExp,
  kSoftCap,
  kClampedSilu,
  kClampedPlusOne
};

// How a result joins what the output holds.
enum class Combine { kReplace, kAdd, kMultiply };

// An adapter's change to 16 columns: [rank][16], for that part of a row's projection.
struct AdapterPanel {
  const float* up;
  int first_rank, rank;
};

struct AdaptedRow {
  const AdapterPanel* panels;  // Null for a row with no adapter.
  const float* projected;      // The row times the adapter's first matrix.
};

struct DownTask {
  const float *x, *down;
  const int* rows;  // Of `x` and `out`.
  float* out;
  size_t x_stride, out_stride;
  int num_rows, rank, depth;
};

// What happens to a sum before it is stored, in this order.
struct Epilogue {
  const AdaptedRow* adapted = nullptr;  // One for each row.
  int first_panel = 0;                  // Of the band, among the matrix's.
  const float* bias = nullptr;          // In the order of the strips' columns.
  float scale = 1;
  Activation activation = Activation::kNone;
  float soft_cap = 0;
  float limit = 0, slope = 0;  // Of the clamped activations, as in tokenmill.models.ops.Clamp.
  // The first panel, activated, multiplies the second. Beside kClampedSilu, that takes
  // kClampedPlusOne.
  bool gated = false;
  Combine combine = Combine::kReplace;
};

// How a kernel that is bound by memory fetches weights. Streaming keeps them out of the last-level
// cache. Close hints also run less far ahead.
enum class Hints : uint8_t { kPlain, kStreaming, kCloseStreaming };

// Consecutive strips of one format, times consecutive tiles of prepared rows.
struct MatmulTask {
  Format format;
  const uint8_t* strips;  // The first of the task.
  size_t strip_bytes;
  int first_strip, num_strips;
  int depth;
  const uint8_t* tiles;
  size_t row_bytes;
  int num_rows, tile_height;  // Only the last tile may be shorter.
  float* out;                 // Where strip 0 would write.
  size_t out_stride;
  int outputs;  // A panel that lies wholly past this column is not stored.
  Epilogue epilogue;
  bool paired = false;  // The tiles are for kernels/matmul_paired.h or matmul_mixed.h.
  Hints hints = Hints::kPlain;
};

// One row of activations, on its way to place `row` of a tile of `height` rows.
struct RowTask {
  const float* x;
  const float* input_scales;  // For rotated bytes: what x is multiplied by first.
  int depth;
  uint8_t* tile;
  int row, height;
};

struct NormWeights {
  const float* weight;  // Padded with zeros to whole vectors, as is the bias.
  const float* bias;    // Or null.
  int length;
  float eps;
  bool centered, accumulate;
};

constexpr int kMaxTaps = 16;

// Some channels of consecutive rows of one sequence. A state is [num_taps - 1][num_channels].
struct ConvolutionTask {
  const float* x;
  float* out;
  size_t x_stride, out_stride;
  int num_rows, num_channels, num_taps;
  const float* taps;
  size_t tap_stride;
  const float* bias;
  bool silu;
  const float* from;
  float* to;
};

// One value head of consecutive rows of one sequence. The target chooses the state's layout.
struct DeltaRuleTask {
  const float *q, *k, *v;
  float* out;
  size_t stride, out_stride;
  int num_rows, key_size, value_size;
  const float *strengths, *decays;  // One for each row.
  const float* from;
  float* to;
};

// One head of consecutive rows of one sequence. The target chooses the state's layout.
struct ScanTask {
  const float *x, *b, *c;
  float* out;
  size_t stride, out_stride;
  int num_rows, state_size, head_size;
  const float *steps, *decays;  // One for each row.
  float skip;
  const float* from;
  float* to;
};

// A block has two halves for each layer and head, of int16 codes followed by a float scale for
// each position: keys as [head size / 2][16 positions][2], then values as [8][head size][2].
// A latent is its own values. Its second half is the rotated part of the keys, laid out as keys.
// The codes are those of `mix_head`'s results.
constexpr int kBlockSize = kLanes;
constexpr int kCacheScaleBytes = kBlockSize * sizeof(float);
constexpr int kMaxHeadSize = 512, kMaxRotatedSize = 128;

// Softmax runs over segments at fixed absolute positions, folded in ascending order.
constexpr int kSegmentSize = 256, kSegmentBlocks = kSegmentSize / kBlockSize;
constexpr int kMaxQueries = 96;  // In one attention task.

// One query head of one row.
struct Query {
  const float* q;
  float* out;
  const int32_t* blocks;
  int begin, end;  // The positions it sees.
  int shared;      // Positions below this lie in the same blocks as the previous query's.
  const float* sink = nullptr;  // A score that joins the softmax and has no value.
  const float* bias = nullptr;  // By position, in whole blocks. It is added to the capped scores.
  const float* rotated = nullptr;  // Over a latent: the part that meets the rotated keys.
};

struct AttentionTask {
  const Query* queries;
  int num_queries;
  const uint8_t* cache;  // This layer's and head's keys in block 0.
  size_t block_stride;   // In bytes.
  int head_size;
  float scale, soft_cap;  // A cap of 0 is none.
  int rotated_size = 0;   // Not 0 if the head is a latent.
};

// Attention over some positions, not yet divided by the total weight.
struct alignas(64) Partial {
  float sums[kMaxHeadSize];
  float max, total;
};

// The padding spreads rows over cache sets.
constexpr int kScoreStride = kSegmentSize + 2 * kLanes;

struct alignas(64) AttentionScratch {
  int16_t q[kMaxQueries][kMaxHeadSize + kMaxRotatedSize + 2 * kLanes];
  float q_scales[kMaxQueries], rotated_scales[kMaxQueries];
  Partial folded[kMaxQueries];
  // Of the current segment: for one tile, or for all the queries if their products are paired.
  float scores[kMaxQueries][kScoreStride];
  int16_t weights[kMaxQueries][kScoreStride];
  float value_scales[kSegmentSize], weight_scales[kMaxQueries];
  uint32_t sums[kMaxTileHeight][kMaxHeadSize + kLanes];
  Partial segment[kMaxQueries];
  // As in kernels/attention_paired.h.
  uint32_t q_starts[kMaxQueries], rotated_starts[kMaxQueries], weight_starts[kMaxQueries];
  uint8_t strips[2][kSegmentBlocks / 2][kBlockSize / 2][2][kLanes * sizeof(uint32_t)];
  uint8_t strip_starts[2][kSegmentBlocks / 2 + 1][kLanes * sizeof(uint32_t)];
  // A segment of a latent, laid out as values, and where each of its blocks came from.
  uint8_t values[kSegmentBlocks][kBlockSize * kMaxHeadSize * sizeof(int16_t)];
  const uint8_t* sources[kSegmentBlocks];
  bool has_q_starts;    // They are found when a segment first needs them.
  bool is_one_segment;  // The next task is then the same segment of the next head.
};

// A tower keeps the keys and values of each head in tracts of this many positions.
constexpr int kTractSize = 96;

struct TractRows {
  const float *k, *v;
  size_t k_stride, v_stride;
  int count, head_size;
  int weight_bits = 13;  // Or 14. The values get the room that is left.
};

// Some queries of one head.
struct UnmaskedTask {
  const float* q;
  float* out;
  size_t q_stride, out_stride;
  int num_queries;
  const uint8_t* tracts;
  size_t tract_bytes;
  int num_positions, head_size;
  float scale;
  int weight_bits = 13;  // As the tracts were written.
};

// The sampler takes a row of logits in runs of this many, and skips those that are too low.
constexpr int kRunSize = 64;

// What a target supplies.
struct Kernels {
  const char* name;
  int float_tile_height, int_tile_height, query_tile_height;
  int byte_tile_height;    // If not 0, the height for byte formats once an integer tile is full.
  int paired_tile_height;  // If not 0, the height for paired products.
  int quad_tile_height;    // The height for Narrow::kQuads.
  int gemv_strips;         // How many strips GEMV reads side by side.
  int free_rows;        // About how many rows two cores compute while they read the weights once.
  bool prefers_narrow;  // Whether INT8N and the narrow formats are the faster.
  bool prefers_int16;   // Whether 16-bit weights run faster as integers than as floats.

  // Loading. `strip` is in a float format. `balance` multiplies the weights of each input.
  void (*measure_inputs)(Format format, const uint8_t* strip, int depth, uint64_t* energies);
  void (*convert_strip)(Format from, const uint8_t* strip, Format to, uint8_t* out, int depth,
                        const float* balance);
  // Writes the `depth` weights of one output column. `input_scales` is as in RowTask.
  void (*read_column)(Format format, const uint8_t* strip, int column, int depth,
                      const float* input_scales, float* out);

  // Matmul. GEMV takes one row and GEMM any number; they give a row the same bits.
  void (*prepare_row)(const FormatInfo& format, const RowTask& task);
  // If not null, byte formats are paired too, and it readies a prepared row for a paired tile.
  void (*mix_row)(Format format, const RowTask& task);
  void (*gemv)(const MatmulTask& task);
  void (*gemm)(const MatmulTask& task);
  void (*project_down)(const DownTask& task);

  void (*norm)(const NormWeights& weights, const float* x, float* out);
  // Applies the epilogue's scale, activation and way of combining. `out` may be `x`.
  void (*elementwise)(const Epilogue& epilogue, const float* x, int count, float* out);
  void (*rotate)(float* heads, int num_heads, int head_size, const float* cosines,
                 const float* sines, int num_pairs);
  void (*mix_head)(const float* head, int size, float* out, float factor);
  void (*cache_head)(const float* key, const float* value, int head_size, uint8_t* keys, int slot);
  void (*cache_latent)(const float* latent, int size, const float* rotated, int rotated_size,
                       uint8_t* keys, int slot);

  void (*convolve)(const ConvolutionTask& task);
  void (*delta_rule)(const DeltaRuleTask& task);
  void (*selective_scan)(const ScanTask& task);

  void (*attend)(const AttentionTask& task, AttentionScratch& scratch);
  // The same in two phases, for more tasks: one segment at a time, then each query's fold.
  void (*attend_segment)(const AttentionTask& task, int segment, AttentionScratch& scratch,
                         Partial* out, size_t out_stride);
  void (*fold_segments)(const Partial* segments, int count, int head_size, const Query& query);

  void (*write_tract)(const TractRows& rows, uint8_t* tract);
  void (*attend_unmasked)(const UnmaskedTask& task, AttentionScratch& scratch);

  // Sampling. `count` is a multiple of kRunSize.
  bool (*all_finite)(const float* x, int count);
  int (*argmax)(const float* x, int count);
  void (*run_maxima)(const float* x, int count, float* out);
  int (*count_at_least)(const float* x, int count, float threshold);
  float (*sum_at_least)(const float* x, int count, float threshold);
  // out = exp((x - max) * scale), or 0 where x < min_x or the result < min_out.
  void (*exponentiate)(const float* x, int count, float max, float scale, float min_x,
                       float min_out, float* out);

  // The machine's limits, for benchmarks. The results only keep the work from being dropped.
  float (*read_memory)(const uint8_t* data, size_t bytes, int streams, bool prefetching);
  float (*multiply_add)(int64_t vectors);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512BwKernels, kAvx512Kernels, kAmxKernels,
    kNeonKernels;
Kernels make_zen5_kernels();  // Only on a CPU that runs kAvx512Kernels.

}  // namespace tokenmill
