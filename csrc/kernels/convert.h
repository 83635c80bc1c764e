// Strips from one format to another, and back to plain numbers. Lanes are columns throughout,
// so rotating a group and searching for its scale need no work across lanes.

INLINE Floats load_any_weights(Format format, const uint8_t* strip, int input, int panel) {
  if (format == Format::kBf16) return load_weights<Format::kBf16>(strip, input, panel);
  if (format == Format::kF16) return load_weights<Format::kF16>(strip, input, panel);
  return load_weights<Format::kF32>(strip, input, panel);
}

// Adds each input's share of the columns' squared length, in fixed point so that the order of
// strips does not matter.
void measure_inputs(Format format, const uint8_t* strip, int depth, uint64_t* energies) {
  Floats inverses[2];
  for (int panel = 0; panel < 2; ++panel) {
    Floats total = splat(1e-20f);
    for (int k = 0; k < depth; ++k) {
      const Floats w = load_any_weights(format, strip, k, panel);
      total = fma(w, w, total);
    }
    inverses[panel] = splat(1) / total;
  }
  for (int k = 0; k < depth; ++k) {
    const Floats a = load_any_weights(format, strip, k, 0),
                 b = load_any_weights(format, strip, k, 1);
    const Floats share = sum_of_lanes(fma(a * a, inverses[0], b * b * inverses[1]));
    energies[k] += int64_t(lane(clamp(share, 0, kStripWidth), 0) * 0x1p32f);
  }
}

struct Rounding {
  float low, high;  // The range of the codes.
  float first_reach, reach_step;
  int num_reaches;  // The largest weight is tried at this many multiples of the scale.
};

constexpr Rounding kInt8Rounding{-127, 127, 127, -0.5f, 4};
constexpr Rounding kInt4Rounding{-8, 7, 6.8f, 0.3f, 12};

INLINE Floats round_weight(Floats w, Floats inverse, const Rounding& rounding) {
  return clamp(fma(w, inverse, splat(kRounder)) - splat(kRounder), rounding.low, rounding.high);
}

// The scale, among least-squares fits to a few roundings, that loses the least.
INLINE Floats search_scale(const Floats (&w)[kGroupSize], const Rounding& rounding) {
  Floats extreme = splat(1e-30f);
  for (int k = 0; k < kGroupSize; ++k) extreme = if_less(abs(extreme), abs(w[k]), w[k], extreme);
  Floats best_scale = extreme / splat(rounding.low), best_error = splat(kInfinity);
  for (int attempt = 0; attempt < rounding.num_reaches; ++attempt) {
    // The extreme goes to the negative side, where int4 has one more code.
    const Floats scale = extreme / splat(-(rounding.first_reach + attempt * rounding.reach_step));
    const Floats inverse = splat(1) / scale;
    Floats error = splat(0), slope = splat(0), length = splat(1e-10f);
    for (int k = 0; k < kGroupSize; ++k) {
      const Floats code = round_weight(w[k], inverse, rounding),
                   miss = fma(code, scale, splat(0) - w[k]);
      error = fma(miss, miss, error);
      slope = fma(miss, code, slope);
      length = fma(code, code, length);
    }
    const Floats shift = slope / length;
    error = error - shift * slope;
    best_scale = if_less(error, best_error, scale - shift, best_scale);
    best_error = min(error, best_error);
  }
  return from_bits(round_to_bf16(best_scale));
}

void quantize_strip(Format from, const uint8_t* strip, Format to, uint8_t* out, int depth,
                    const float* balance) {
  const bool nibbles = to == Format::kInt4;
  const Rounding rounding = nibbles ? kInt4Rounding : kInt8Rounding;
  for (int first = 0; first < depth; first += kGroupSize) {
    Words scales = splat_word(0);
    for (int panel = 0; panel < 2; ++panel) {
      Floats w[kGroupSize];
      for (int k = 0; k < kGroupSize; ++k) {
        w[k] = load_any_weights(from, strip, first + k, panel) * splat(balance[first + k]);
      }
      butterfly_vectors(w);
      const Floats scale = search_scale(w, rounding), inverse = splat(1) / scale;
      scales = scales | bits_of(scale) >> (panel ? 0 : 16);
      const auto four_codes = [&](int k) {
        Words word = splat_word(0);
        UNROLL for (int i = 0; i < 4; ++i) {
          const Floats code = round_weight(w[k + i], inverse, rounding);
          word = word | (bits_of(code + splat(nibbles ? kRounder + 8 : kRounder)) & 0xff) << 8 * i;
        }
        return word;
      };
      uint8_t* codes = out + kScaleBytes + panel * sizeof(Words);
      for (int k = 0; k < kGroupSize; k += nibbles ? 8 : 4, codes += 2 * sizeof(Words)) {
        store(codes, nibbles ? four_codes(k) | four_codes(k + 4) << 4 : four_codes(k));
      }
    }
    store(out, scales);
    out += nibbles ? kInfo<Format::kInt4>.block_bytes : kInfo<Format::kInt8>.block_bytes;
  }
}

// Scales are powers of two, so a bf16 weight is kept exactly unless it is under about a twentieth
// of its group's typical size.
void round_strip(Format from, const uint8_t* strip, uint8_t* out, int depth) {
  for (int first = 0; first < depth;
       first += kGroupSize, out += kInfo<Format::kInt16>.block_bytes) {
    Words scales = splat_word(0);
    for (int panel = 0; panel < 2; ++panel) {
      Floats w[kGroupSize], squares = splat(1e-24f);
      for (int k = 0; k < kGroupSize; ++k) {
        w[k] = load_any_weights(from, strip, first + k, panel);
        squares = fma(w[k], w[k], squares);
      }
      // Halving the exponent, and adding one, gives the first power of two above the square root.
      const Words exponent =
          bits_of(squares * splat(1 / (kShortWeightLength * kShortWeightLength))) >> 23;
      const Words scale = (exponent + splat_word(129)) >> 1 << 23;
      const Floats inverse = splat(1) / from_bits(scale);
      scales = scales | scale >> (panel ? 0 : 16);
      for (int k = 0; k < kGroupSize; k += 2) {
        const auto code = [&](int input) {
          return bits_of(fma(w[input], inverse, splat(kRounder)));
        };
        const Words pair = (code(k) & 0xffff) | code(k + 1) << 16;
        store(out + kScaleBytes + (k + panel) * sizeof(Words), pair);
      }
    }
    store(out, scales);
  }
}

void convert_strip(Format from, const uint8_t* strip, Format to, uint8_t* out, int depth,
                   const float* balance) {
  const RowType rows = kFormats[int(to)].rows;
  if (rows == RowType::kShorts) return round_strip(from, strip, out, depth);
  if (rows == RowType::kRotatedBytes) return quantize_strip(from, strip, to, out, depth, balance);
  for (int k = 0; k < depth; k += 2) {
    for (int panel = 0; panel < 2; ++panel) {
      const Floats even = load_any_weights(from, strip, k, panel);
      const Floats odd = load_any_weights(from, strip, k + 1, panel);
      const int at = k * kStripWidth + panel * kLanes;
      if (to == Format::kBf16) {
        store(out + (k + panel) * sizeof(Words), round_to_bf16(even) >> 16 | round_to_bf16(odd));
      } else if (to == Format::kF16) {
        store_halves(reinterpret_cast<uint16_t*>(out) + at, even);
        store_halves(reinterpret_cast<uint16_t*>(out) + at + kStripWidth, odd);
      } else {
        store(reinterpret_cast<float*>(out) + at, even);
        store(reinterpret_cast<float*>(out) + at + kStripWidth, odd);
      }
    }
  }
}

void read_column(Format format, const uint8_t* strip, int column, int depth,
                 const float* input_scales, float* out) {
  const int panel = column / kLanes, index = column % kLanes;
  const RowType rows = kFormats[int(format)].rows;
  if (rows == RowType::kBytes) {
    return with_format(format, [&]<Format kFormat>() {
      if constexpr (kInfo<kFormat>.rows == RowType::kBytes) {
        read_imported_column<kFormat>(strip, panel, index, depth, out);
      }
    });
  }
  if (rows == RowType::kFloats) {
    for (int k = 0; k < depth; ++k) out[k] = lane(load_any_weights(format, strip, k, panel), index);
    return;
  }
  if (rows == RowType::kShorts) {
    for (int first = 0; first < depth;
         first += kGroupSize, strip += kInfo<Format::kInt16>.block_bytes) {
      const float scale = lane(load_weights<Format::kBf16>(strip, panel, 0), index);
      const uint8_t* codes = strip + kScaleBytes + 4 * column;
      for (int k = 0; k < kGroupSize; ++k) {
        out[first + k] = scale * read<int16_t>(codes + k / 2 * 2 * sizeof(Words) + k % 2 * 2);
      }
    }
    return;
  }
  const bool nibbles = format == Format::kInt4;
  for (int first = 0; first < depth; first += kGroupSize) {
    const uint8_t* codes = strip + kScaleBytes + 4 * column;
    for (int k = 0; k < kGroupSize; ++k) {
      const uint8_t byte = codes[k / (nibbles ? 8 : 4) * 2 * sizeof(Words) + k % 4];
      out[first + k] = nibbles ? (byte >> (k & 4) & 15) - 8 : int8_t(byte);
    }
    const Floats scale = splat(lane(load_weights<Format::kBf16>(strip, panel, 0), index));
    Floats group[kGroupVectors];
    for (int v = 0; v < kGroupVectors; ++v) group[v] = load(out + first + v * kLanes) * scale;
    rotate_group(group);
    for (int v = 0; v < kGroupVectors; ++v) {
      store(out + first + v * kLanes, group[v] * load(input_scales + first + v * kLanes));
    }
    strip += nibbles ? kInfo<Format::kInt4>.block_bytes : kInfo<Format::kInt8>.block_bytes;
  }
}
