// Every kernel, instantiated for the target that includes this file.
//
// Besides the types of registers.h, a target defines:
//   kFloatTileHeight, kIntTileHeight   the rows of a tile: of 16 bits or more, and of bytes
//   kQueryTileHeight                   the same for attention
//   kTwoPanelHeight                    the most rows whose sums for two panels do
//   kGemvStrips, kFreeRows, kPrefersInt16   as in Kernels
//   kPairsProducts                     whether Winograd's identity is the faster (matmul_paired.h)
//   fused_multiply_add, add_product, greater_of, lesser_of, swap_within
//   widen_halves, narrow_to_halves, store_low_bytes, store_low_shorts, high_halves
//   look_up                            replaces each byte, which is below 16, by a table's entry
//   dot<kDot>                          adds to each lane the products of its weights and codes
//   byte_pairs, short_pairs            `dot` for Dot::kHalves and Dot::kShorts, from a sum of zero
//   kByteOffset                        what `dot` wants added to the weights of Dot::kBytes
//   kSmallIsSigned                     whether it takes those of Dot::kSmall as signed
//   small_start, small_finish          finish(start + dots) is the sum for Dot::kSmall

// clang-format off
#include "kernels/vector.h"
#include "kernels/math.h"
#include "kernels/prepare_rows.h"
#include "kernels/narrow_rows.h"
#include "kernels/adapter.h"
#include "kernels/epilogue.h"
#include "kernels/matmul_float.h"
#include "kernels/unpack.h"
#include "kernels/matmul_int.h"
#include "kernels/matmul_paired.h"
#include "kernels/matmul_narrow.h"
#include "kernels/matmul_few.h"
#include "kernels/matmul.h"
#include "kernels/convert.h"
#include "kernels/rowwise.h"
#include "kernels/recurrent.h"
#include "kernels/spans.h"
#include "kernels/attention_codes.h"
#include "kernels/attention_tiles.h"
#include "kernels/attention_softmax.h"
#include "kernels/attention_paired.h"
#include "kernels/attention.h"
#include "kernels/unmasked_attention.h"
#include "kernels/vocabulary.h"
#include "kernels/limits.h"
// clang-format on

static_assert(kFloatTileHeight <= kMaxTileHeight && kQueryTileHeight <= kMaxTileHeight);

constexpr Kernels make_kernels(const char* name) {
  return {
      .name = name,
      .float_tile_height = kFloatTileHeight,
      .int_tile_height = kIntTileHeight,
      .query_tile_height = kQueryTileHeight,
      .byte_tile_height = 0,
      .paired_tile_height = kPairsProducts ? kPairedTileHeight : 0,
      .quad_tile_height = kQuadTileHeight,
      .gemv_strips = kGemvStrips,
      .free_rows = kFreeRows,
      .prefers_narrow = kPrefersNarrow,
      .prefers_int16 = kPrefersInt16,
      .measure_inputs = measure_inputs,
      .convert_strip = convert_strip,
      .read_column = read_column,
      .prepare_row = prepare_any_row,
      .mix_row = nullptr,
      .gemv = gemv,
      .gemm = gemm,
      .project_down = project_down,
      .norm = norm,
      .elementwise = elementwise,
      .rotate = rotate,
      .mix_head = mix_head,
      .cache_head = cache_head,
      .cache_latent = cache_latent,
      .convolve = convolve,
      .delta_rule = delta_rule,
      .selective_scan = selective_scan,
      .attend = attend,
      .attend_segment = attend_segment,
      .fold_segments = fold_segments,
      .write_tract = write_tract,
      .attend_unmasked = attend_unmasked,
      .all_finite = all_finite,
      .argmax = argmax,
      .run_maxima = run_maxima,
      .count_at_least = count_at_least,
      .sum_at_least = sum_at_least,
      .exponentiate = exponentiate,
      .read_memory = read_memory,
      .multiply_add = multiply_add,
  };
}
