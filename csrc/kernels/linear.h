// A product of any format: the walk over strips and tiles, and the epilogue that they share.

// How far a lone tile reads ahead. Several tiles fetch the next strip between them instead.
constexpr size_t kLookaheadBytes = 8192;

INLINE Floats activate(Floats x, const Epilogue& epilogue) {
  switch (epilogue.activation) {
    case Activation::kSilu:
      return silu(x);
    case Activation::kGeluTanh:
      return gelu_tanh(x);
    case Activation::kSoftCap:
      return soft_cap(x, epilogue.soft_cap);
    default:
      return x;
  }
}

INLINE void finish_tile(const float* sums, int rows, int strip, const Epilogue& epilogue,
                        float* out, size_t out_stride) {
  const auto emit = [&](float* to, Floats x) { store(to, epilogue.accumulate ? load(to) + x : x); };
  for (int r = 0; r < rows; ++r, sums += kStripWidth, out += out_stride) {
    Floats first = load(sums), second = load(sums + kLanes);
    if (epilogue.bias) {
      first = first + load(epilogue.bias + strip * kStripWidth);
      second = second + load(epilogue.bias + strip * kStripWidth + kLanes);
    }
    if (epilogue.gated) {
      emit(out, activate(first, epilogue) * second);
    } else {
      emit(out, activate(first, epilogue));
      emit(out + kLanes, activate(second, epilogue));
    }
  }
}

// Multiplies a lone row by two strips at a time, and returns how many strips it did. With two
// streams to follow, the CPU's prefetcher keeps more reads in flight.
template <Format kFormat>
int multiply_strip_pairs(const Product& product, size_t out_width) {
  const auto* tile = reinterpret_cast<const typename IntFormat<kFormat>::Group*>(product.tiles);
  const int pairs = product.num_strips / 2;
  alignas(64) float sums[2 * kStripWidth];
  Lookahead unused{};
  for (int pair = 0; pair < pairs; ++pair) {
    multiply_int_panels<kFormat, 1, 4>(product.strips + pair * product.strip_bytes, 0,
                                       pairs * product.strip_bytes, tile, product.depth, unused,
                                       sums);
    for (int side = 0; side < 2; ++side) {
      const int strip = product.first_strip + side * pairs + pair;
      finish_tile(sums + side * kStripWidth, 1, strip, product.epilogue,
                  product.out + strip * out_width, 0);
    }
  }
  return 2 * pairs;
}

template <Format kFormat>
void multiply_as(const Product& product) {
  constexpr bool kInts = kFormat >= Format::kInt16;
  const int depth = product.depth, height = product.tile_height;
  const int num_tiles = (product.num_rows + height - 1) / height;
  const Epilogue epilogue = product.epilogue;
  const int out_width = epilogue.gated ? kLanes : kStripWidth;
  alignas(64) float sums[(kInts ? kIntTileHeight : kFloatTileHeight) * kStripWidth];

  int done = 0;
  if constexpr (kInts && kPairsStrips) {
    if (product.num_rows == 1) done = multiply_strip_pairs<kFormat>(product, out_width);
  }
  const uint8_t* strip = product.strips + done * product.strip_bytes;
  for (int s = product.first_strip + done; s < product.first_strip + product.num_strips; ++s) {
    const size_t distance = num_tiles > 1 ? product.strip_bytes : kLookaheadBytes;
    Lookahead ahead{reinterpret_cast<uintptr_t>(strip) + distance, size_t(63 / num_tiles + 1),
                    product.bypass_cache};
    for (int row = 0; row < product.num_rows; row += height) {
      const int rows = smaller(height, product.num_rows - row);
      const uint8_t* tile = product.tiles + row * product.row_bytes;
      float* out = product.out + row * product.out_stride + size_t(s) * out_width;
      for (int r = 0; r < rows; ++r) {
        for (int column = 0; column < out_width; column += kLanes) {
          __builtin_prefetch(out + r * product.out_stride + column, 1);
        }
      }
      if constexpr (kInts) {
        multiply_ints<kFormat>(strip, tile, rows, depth, ahead, sums);
      } else {
        multiply_floats<kFormat>(strip, tile, rows, depth, ahead, sums);
      }
      finish_tile(sums, rows, s, epilogue, out, product.out_stride);
    }
    strip += product.strip_bytes;
  }
}

void multiply(const Product& product) {
  switch (product.format) {
    case Format::kF32:
      return multiply_as<Format::kF32>(product);
    case Format::kF16:
      return multiply_as<Format::kF16>(product);
    case Format::kBf16:
      return multiply_as<Format::kBf16>(product);
    case Format::kInt16:
      return multiply_as<Format::kInt16>(product);
    case Format::kInt8:
      return multiply_as<Format::kInt8>(product);
    case Format::kInt4:
      return multiply_as<Format::kInt4>(product);
  }
}
