// From a tile's sums to the output: adapter, bias, scale, activation and gate.

// NaN passes through both.
INLINE Floats clamped_silu(Floats x, const Epilogue& epilogue) {
  x = min(splat(epilogue.limit), x);
  return over_one_plus_exp(x, x * splat(-epilogue.slope));
}

INLINE Floats clamped_plus_one(Floats x, const Epilogue& epilogue) {
  return max(splat(-epilogue.limit), min(splat(epilogue.limit), x)) + splat(1);
}

INLINE Floats activate(Floats x, const Epilogue& epilogue) {
  switch (epilogue.activation) {
    case Activation::kSilu:
      return silu(x);
    case Activation::kGeluTanh:
      return gelu_tanh(x);
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluPolynomial:
      return gelu_polynomial(x);
    case Activation::kTanh:
      return soft_cap(x, 1);
    case Activation::kRelu:
      return if_less(x, splat(0), splat(0), x);  // NaN passes through.
    case Activation::kRelu2:  // The last term keeps an overflow below zero from being hidden.
      return max(splat(0), x) * max(splat(0), x) + (x - x);
    case Activation::kExp:
      return exp(min(splat(87), x));
    case Activation::kSoftCap:
      return soft_cap(x, epilogue.soft_cap);
    case Activation::kClampedSilu:
      return clamped_silu(x, epilogue);
    case Activation::kClampedPlusOne:
      return clamped_plus_one(x, epilogue);
    default:
      return x;
  }
}

INLINE int outputs_per_strip(const MatmulTask& task) {
  return task.epilogue.gated ? kLanes : kStripWidth;
}

INLINE float* output_of(const MatmulTask& task, int row, int strip) {
  return task.out + row * task.out_stride + size_t(strip) * outputs_per_strip(task);
}

INLINE void prefetch_outputs(const MatmulTask& task, int first_row, int rows, int strip) {
  const float* out = output_of(task, first_row, strip);
  for (int r = 0; r < rows; ++r, out += task.out_stride) {
    __builtin_prefetch(out, 1);
    if (!task.epilogue.gated) __builtin_prefetch(out + kLanes, 1);
  }
}

NOINLINE void finish_any(const MatmulTask& task, int first_row, int rows, int strip, float* sums) {
  const Epilogue epilogue = task.epilogue;
  const size_t stride = task.out_stride;
  const bool has_second = strip * kStripWidth + kLanes < task.outputs;
  const auto emit = [&](float* to, Floats x) {
    if (epilogue.combine == Combine::kAdd) x = load(to) + x;
    if (epilogue.combine == Combine::kMultiply) x = load(to) * x;
    store(to, x);
  };
  if (epilogue.adapted) {
    add_adapters(epilogue.adapted + first_row, rows, epilogue.first_panel + 2 * strip, sums);
  }
  float* out = output_of(task, first_row, strip);
  for (int r = 0; r < rows; ++r, sums += kStripWidth, out += stride) {
    Floats first = load(sums), second = load(sums + kLanes);
    if (epilogue.bias) {
      first = first + load(epilogue.bias + strip * kStripWidth);
      second = second + load(epilogue.bias + strip * kStripWidth + kLanes);
    }
    if (epilogue.scale != 1) {
      first = first * splat(epilogue.scale);
      second = second * splat(epilogue.scale);
    }
    if (epilogue.gated) {
      if (epilogue.activation == Activation::kClampedSilu) {
        second = clamped_plus_one(second, epilogue);
      }
      emit(out, activate(first, epilogue) * second);
    } else {
      emit(out, activate(first, epilogue));
      if (has_second) emit(out + kLanes, activate(second, epilogue));
    }
  }
}

// The same for a whole strip with a bias, and no adapter, scale or gate. Encoders have many such
// tiles of little depth, where the choices of `finish_any` would take longer than its arithmetic.
template <Activation kActivation, Combine kCombine>
NOINLINE void finish_biased(const MatmulTask& task, int first_row, int rows, int strip,
                            float* sums) {
  const float* bias = task.epilogue.bias + strip * kStripWidth;
  const size_t stride = task.out_stride;
  float* out = output_of(task, first_row, strip);
  KEEP_LOOP for (int r = 0; r < rows; ++r, sums += kStripWidth, out += stride) {
    UNROLL for (int at = 0; at < kStripWidth; at += kLanes) {
      const Floats y = activate(load(sums + at) + load(bias + at), {.activation = kActivation});
      store(out + at, kCombine == Combine::kAdd ? load(out + at) + y : y);
    }
  }
}

using FinishTile = void (*)(const MatmulTask&, int first_row, int rows, int strip, float* sums);

INLINE FinishTile finisher_of(const MatmulTask& task, int strip) {
  using enum Activation;
  const Epilogue& epilogue = task.epilogue;
  const bool is_whole = strip * kStripWidth + kLanes < task.outputs;
  if (!is_whole || !epilogue.bias || epilogue.adapted || epilogue.gated || epilogue.scale != 1) {
    return finish_any;
  }
  const auto is = [&](Activation activation, Combine combine) {
    return epilogue.activation == activation && epilogue.combine == combine;
  };
  if (is(kNone, Combine::kReplace)) return finish_biased<kNone, Combine::kReplace>;
  if (is(kNone, Combine::kAdd)) return finish_biased<kNone, Combine::kAdd>;
  if (is(kGelu, Combine::kReplace)) return finish_biased<kGelu, Combine::kReplace>;
  if (is(kGeluPolynomial, Combine::kReplace))
    return finish_biased<kGeluPolynomial, Combine::kReplace>;
  if (is(kGeluTanh, Combine::kReplace)) return finish_biased<kGeluTanh, Combine::kReplace>;
  return finish_any;
}

// `sums` is [rows][32].
NOINLINE void finish_tile(const MatmulTask& task, int first_row, int rows, int strip, float* sums) {
  finisher_of(task, strip)(task, first_row, rows, strip, sums);
}
