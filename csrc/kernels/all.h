// Every kernel, instantiated for the target that includes this file.
//
// Besides the types of registers.h, a target defines:
//   kFloatTileHeight, kIntTileHeight   the most rows whose sums for one panel fit in registers
//   kTwoPanelHeight                    the most rows whose sums for two panels do
//   kPairsStrips                       whether a lone row reads two strips side by side
//   fused_multiply_add, add_product, greater_of, lesser_of, swap_within
//   widen_halves, narrow_to_halves, store_low_bytes, store_low_shorts, high_halves
//   dot<kFormat>                       adds to each lane the products of its weights and codes
//   int8_start                         start + dots is the sum for signed bytes
//   int4_start, int4_finish            finish(start + dots) is the sum for nibbles

// clang-format off
#include "kernels/vector.h"
#include "kernels/math.h"
#include "kernels/linear_float.h"
#include "kernels/quantize.h"
#include "kernels/linear_int.h"
#include "kernels/linear.h"
#include "kernels/convert.h"
#include "kernels/rowwise.h"
#include "kernels/spans.h"
#include "kernels/attention_tiles.h"
#include "kernels/attention.h"
#include "kernels/vocabulary.h"
#include "kernels/limits.h"
// clang-format on

static_assert(kIntTileHeight <= kMaxTileHeight);

constexpr Kernels make_kernels(const char* name) {
  return {
      .name = name,
      .float_tile_height = kFloatTileHeight,
      .int_tile_height = kIntTileHeight,
      .pairs_strips = kPairsStrips,
      .measure_inputs = measure_inputs,
      .convert_strip = convert_strip,
      .read_column = read_column,
      .copy_row = copy_row,
      .round_row = round_row,
      .quantize_row = quantize_row,
      .multiply = multiply,
      .norm = norm,
      .rotate = rotate,
      .cache_head = cache_head,
      .attend = attend,
      .attend_segment = attend_segment,
      .fold_segments = fold_segments,
      .argmax = argmax,
      .count_at_least = count_at_least,
      .sum_at_least = sum_at_least,
      .exponentiate = exponentiate,
      .read_memory = read_memory,
      .multiply_add = multiply_add,
  };
}
