// Reads the blocks of an imported format, whose layout is in weights/repack.cc. All of it is exact.

constexpr int kUnitQuads = kUnitSize / 4;  // A quad is four inputs of one column, a byte each.

template <Format kFormat>
constexpr int kBlockGroups = kInfo<kFormat>.block_size / kInfo<kFormat>.group_size;

template <Format kFormat>
constexpr int kUnitBytes = kInfo<kFormat>.bits * kLineBytes;

// The kBits-bit codes of one quad, moved up to bit kTo of each byte.
template <int kBits, int kTo>
INLINE Words load_plane(const uint8_t* plane, int quad) {
  const Words word = load_words(plane + quad * kBits / 8 * kLineBytes);
  if constexpr (kBits == 8) return word;
  const int from = quad * kBits % 8;
  return (from >= kTo ? word >> (from - kTo) : word << (kTo - from)) &
         (((1u << kBits) - 1) << kTo) * 0x01010101;
}

// The values of one quad in each column of a panel.
template <Format kFormat>
INLINE Words load_quad(const uint8_t* unit, int panel, int quad) {
  constexpr int kLow = kLowBits<kFormat>, kHigh = kInfo<kFormat>.bits - kLow;
  unit += panel * sizeof(Words);
  Words codes = load_plane<kLow, 0>(unit, quad);
  if constexpr (kHigh > 0) codes = codes | load_plane<kHigh, kLow>(unit + kLow * kLineBytes, quad);
  if (const int8_t* table = kInfo<kFormat>.table) {
    UNROLL for (int i = 0; i < kRegisters; ++i) codes.r[i] = look_up(table, codes.r[i]);
  }
  return codes;
}

// Field `index` of each column's bit stream.
template <int kBits>
INLINE Words load_field(const uint8_t* stream, int index) {
  const int line = index * kBits / 32, shift = index * kBits % 32;
  Words field = load_words(stream + line * kLineBytes) >> shift;
  if (shift + kBits > 32)
    field = field | load_words(stream + (line + 1) * kLineBytes) << (32 - shift);
  return shift + kBits == 32 ? field : field & ((1u << kBits) - 1);
}

// The scales and minimums of a block's groups, for each column.
template <Format kFormat>
struct alignas(64) BlockScales {
  float scales[kBlockGroups<kFormat>][2][kLanes], minimums[kBlockGroups<kFormat>][2][kLanes];
};

// From the block's own scale and minimum, which are in the first group's place, to each group's.
template <Format kFormat>
NOINLINE void apply_sub_scales(const uint8_t* streams, BlockScales<kFormat>& out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kGroups = kBlockGroups<kFormat>;
  KEEP_LOOP for (int panel = 0; panel < 2; ++panel, streams += sizeof(Words)) {
    const Floats scale = load(out.scales[0][panel]), minimum = load(out.minimums[0][panel]);
    UNROLL for (int group = 0; group < kGroups; ++group) {
      const Words sub = load_field<kThis.sub_bits>(streams, group) + splat_word(-kThis.sub_zero);
      store(out.scales[group][panel], scale * from_signed(sub));
      if (kThis.has_minimum) {
        const Words sub_minimum = load_field<kThis.sub_bits>(streams, kGroups + group);
        store(out.minimums[group][panel], minimum * from_signed(sub_minimum));
      }
    }
  }
}

template <Format kFormat>
INLINE void load_scales(const uint8_t* block, BlockScales<kFormat>& out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  UNROLL for (int panel = 0; panel < 2; ++panel) {
    const auto* halves = reinterpret_cast<const uint16_t*>(block) + panel * kLanes;
    store(out.scales[0][panel], kThis.scale == ScaleType::kF16
                                    ? load_halves(halves)
                                    : load_weights<Format::kBf16>(block, panel, 0));
    store(out.minimums[0][panel], kThis.has_minimum ? load_halves(halves + kStripWidth) : splat(0));
  }
  if constexpr (kThis.sub_bits > 0) {
    apply_sub_scales(block + (1 + kThis.has_minimum) * kScaleBytes, out);
  }
}

template <Format kFormat>
void read_imported_column(const uint8_t* strip, int panel, int index, int depth, float* out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  for (const float* end = out + depth; out < end; strip += kThis.block_bytes) {
    BlockScales<kFormat> block;
    load_scales(strip, block);
    KEEP_LOOP for (int k = 0; k < kThis.block_size; k += 4) {
      const uint8_t* unit = strip + kThis.header_bytes + k / kUnitSize * kUnitBytes<kFormat>;
      int8_t values[kLanes][4];
      store(reinterpret_cast<uint8_t*>(values), load_quad<kFormat>(unit, panel, k % kUnitSize / 4));
      const int group = k / kThis.group_size;
      KEEP_LOOP for (const int8_t value : values[index]) {
        const float scaled = block.scales[group][panel][index] * float(value - kThis.zero);
        *out++ = kThis.has_minimum ? scaled + block.minimums[group][panel][index] : scaled;
      }
    }
  }
}
