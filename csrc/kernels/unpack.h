// Reads the blocks of an integer format, whose layout is in weights/formats.h. All of it is exact.

template <Format kFormat>
constexpr Dot kDotOf = kInfo<kFormat>.bits == 16              ? Dot::kShorts
                       : kInfo<kFormat>.narrow != Narrow::kNo ? Dot::kHalves
                       : kInfo<kFormat>.center                ? Dot::kSmall
                                                              : Dot::kBytes;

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

// Word `index` of each column, as `dot` takes it.
template <Format kFormat>
INLINE Words load_operand(const uint8_t* unit, int panel, int index) {
  if constexpr (kDotOf<kFormat> == Dot::kShorts) {
    return load_words(unit + index * kLineBytes + panel * sizeof(Words));
  } else {
    const Words values = load_quad<kFormat>(unit, panel, index);
    if (kDotOf<kFormat> == Dot::kHalves)
      return kInfo<kFormat>.center ? values : values ^ 0x80808080;
    // Values that fill a byte do not fit a signed one, so their center is taken off here.
    if (kSmallIsSigned && kInfo<kFormat>.center == 128) return values ^ 0x80808080;
    return kDotOf<kFormat> == Dot::kBytes ? values ^ kByteOffset * 0x01010101 : values;
  }
}

template <Format kFormat>
INLINE Words load_signed(const uint8_t* unit, int panel, int quad) {
  constexpr uint32_t kCenter = kInfo<kFormat>.center;
  const Words values = load_quad<kFormat>(unit, panel, quad);
  return kCenter ? (values + splat_word((128 - kCenter) * 0x01010101)) ^ 0x80808080 : values;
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

template <Format kFormat>
INLINE Floats sub_scale_of(Words bits) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  if constexpr (kThis.sub_type == SubType::kFloat) {
    return from_bits((bits << 20) + splat_word((127 + kLeastSubExponent) << 23));
  } else if constexpr (kThis.sub_type == SubType::kOdd) {
    return from_signed(bits + bits + splat_word(1 - kThis.sub_zero));
  } else {
    return from_signed(bits + splat_word(-kThis.sub_zero));
  }
}

// From the block's own scale and minimum, which are in the first group's place, to each group's.
template <Format kFormat>
NOINLINE void apply_sub_scales(const uint8_t* streams, BlockScales<kFormat>& out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kGroups = kBlockGroups<kFormat>;
  KEEP_LOOP for (int panel = 0; panel < 2; ++panel, streams += sizeof(Words)) {
    Floats scale = load(out.scales[0][panel]);
    if (kThis.sub_unit != 1) scale = scale * splat(kThis.sub_unit);
    const Floats minimum = load(out.minimums[0][panel]);
    UNROLL for (int group = 0; group < kGroups; ++group) {
      const Words sub = load_field<kThis.sub_bits>(streams, group);
      store(out.scales[group][panel], scale * sub_scale_of<kFormat>(sub));
      if (kThis.has_minimum) {
        const Words sub_minimum = load_field<kThis.sub_bits>(streams, kGroups + group);
        store(out.minimums[group][panel], minimum * from_signed(sub_minimum));
      }
    }
  }
}

template <Format kFormat>
INLINE Floats load_scale(const uint8_t* line, int panel) {
  if (kInfo<kFormat>.scale == ScaleType::kBf16) return load_weights<Format::kBf16>(line, panel, 0);
  if (kInfo<kFormat>.scale == ScaleType::kF32) {
    return from_bits(load_words(line + panel * sizeof(Words)));
  }
  return load_halves(reinterpret_cast<const uint16_t*>(line) + panel * kLanes);
}

template <Format kFormat>
INLINE void load_scales(const uint8_t* block, BlockScales<kFormat>& out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  UNROLL for (int panel = 0; panel < 2; ++panel) {
    store(out.scales[0][panel], load_scale<kFormat>(block, panel));
    store(out.minimums[0][panel],
          kThis.has_minimum ? load_scale<kFormat>(block + kScaleBytes, panel) : splat(0));
  }
  if constexpr (kThis.sub_bits > 0) {
    apply_sub_scales(block + kThis.scale_bytes, out);
  } else {
    UNROLL for (int at = 2; at < 2 * kBlockGroups<kFormat>; ++at) {
      store(out.scales[at / 2][at % 2], load(out.scales[0][at % 2]));
    }
  }
}

// The input of a block whose code is packed at this place.
template <Format kFormat>
INLINE int input_at(int place) {
  constexpr int kSize = kInfo<kFormat>.group_size;
  if (kInfo<kFormat>.narrow != Narrow::kTwins) return place;
  const int own = place % (2 * kSize), word = own / 4;
  return place - own + own % 4 / 2 * kSize + word / 8 * 16 + word % 4 * 4 + word / 4 % 2 * 2 +
         own % 2;
}

template <Format kFormat>
void read_byte_column(const uint8_t* strip, int panel, int index, int depth, float* out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  for (const float* end = out + depth; out < end;
       out += kThis.block_size, strip += kThis.block_bytes) {
    BlockScales<kFormat> block;
    load_scales(strip, block);
    KEEP_LOOP for (int k = 0; k < kThis.block_size; k += 4) {
      const uint8_t* unit = strip + kThis.header_bytes + k / kUnitSize * kUnitBytes<kFormat>;
      int8_t values[kLanes][4];
      store(reinterpret_cast<uint8_t*>(values), load_quad<kFormat>(unit, panel, k % kUnitSize / 4));
      KEEP_LOOP for (int i = 0; i < 4; ++i) {
        const int8_t byte = values[index][i];
        const int input = input_at<kFormat>(k + i), group = input / kThis.group_size;
        const int value = kThis.center ? uint8_t(byte) : byte;
        const float scaled = block.scales[group][panel][index] * float(value - kThis.zero);
        out[input] = kThis.has_minimum ? scaled + block.minimums[group][panel][index] : scaled;
      }
    }
  }
}
