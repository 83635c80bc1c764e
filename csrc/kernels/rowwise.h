// Work on one row: norms, elementwise functions and rotary positions.

// Order: element i goes to lane i % 16, ascending, and the lanes fold by the fixed tree.
// Columns past the length, up to a whole vector, must be zero, and stay so.
void norm(const NormWeights& weights, const float* x, float* out) {
  const int length = weights.length;
  const Floats count = splat(float(length));
  Floats mean = splat(0), squares = splat(0);
  if (weights.centered) {
    for (int i = 0; i < length; i += kLanes) mean = mean + load(x + i);
    mean = sum_of_lanes(mean) / count;
  }
  for (int i = 0; i < length; i += kLanes) {
    const Floats deviation =
        if_less(lane_numbers(), splat(float(length - i)), load(x + i) - mean, splat(0));
    squares = fma(deviation, deviation, squares);
  }
  const float variance = lane(sum_of_lanes(squares) / count, 0);
  const Floats inverse =
      splat(1 / __builtin_sqrtf(variance + weights.eps) + nan_unless_finite(variance));
  for (int i = 0; i < length; i += kLanes) {
    Floats y = (load(x + i) - mean) * inverse * load(weights.weight + i);
    if (weights.bias) y = y + load(weights.bias + i);
    store(out + i, weights.accumulate ? load(out + i) + y : y);
  }
}

// Columns past the count, up to a whole vector, become zero: the sigmoid of zero is not.
void elementwise(const Epilogue& epilogue, const float* x, int count, float* out) {
  const Epilogue own = epilogue;  // A store to `out` could otherwise change it.
  for (int i = 0; i < count; i += kLanes) {
    Floats y = activate(load(x + i) * splat(own.scale), own);
    if (own.combine == Combine::kAdd) y = load(out + i) + y;
    if (own.combine == Combine::kMultiply) y = load(out + i) * y;
    store(out + i, if_less(lane_numbers(), splat(float(count - i)), y, splat(0)));
  }
}

// The compiler vectorises this. With contraction off, its body and its tail round alike.
void rotate(float* heads, int num_heads, int head_size, const float* __restrict cosines,
            const float* __restrict sines, int num_pairs) {
  for (int head = 0; head < num_heads; ++head) {
    float* __restrict first = heads + head * head_size;
    float* __restrict second = first + num_pairs;
    for (int i = 0; i < num_pairs; ++i) {
      const float a = first[i], b = second[i];
      first[i] = a * cosines[i] - b * sines[i];
      second[i] = b * cosines[i] + a * sines[i];
    }
  }
}
