// Elementwise functions. Each is one fixed formula, so it gives the same bits on every target.

// Adding this rounds to an integer, ties to even, and leaves the integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Relative error under 3e-7. Exactly 1 at 0, and exactly 0 below -87. Needs x <= 88.
template <int kCount>
INLINE void exp_each(Floats (&x)[kCount]) {
  Floats shifted[kCount], r[kCount], p[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) {
    shifted[i] = fma(x[i], splat(1.44269504f), splat(kRounder + 127));
    const Floats n = shifted[i] - splat(kRounder + 127);
    // ln 2 in two parts; the first is short enough for its product with n to be exact.
    r[i] = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x[i]));
    p[i] = splat(0.00829030815f);
  }
  constexpr float kCoefficients[] = {0.0418979654f, 0.166676365f, 0.499991493f, 0.999999707f,
                                     1};  // A minimax fit for |r| <= ln 2 / 2.
  UNROLL for (const float coefficient : kCoefficients) {
    UNROLL for (int i = 0; i < kCount; ++i) p[i] = fma(p[i], r[i], splat(coefficient));
  }
  UNROLL for (int i = 0; i < kCount; ++i) {
    x[i] = if_less(x[i], splat(-87), splat(0), p[i] * from_bits(bits_of(shifted[i]) << 23));
  }
}

INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  exp_each(one);
  return one[0];
}

// A fit of 2^x for |x| <= 1/2, from the highest power down. Its relative error is under 4e-6.
constexpr float kRoughPower[] = {0.00957010191f, 0.0559178600f, 0.240247448f, 0.693121815f,
                                 0.999999261f};

// x / (1 + e^y). NaN passes through.
INLINE Floats over_one_plus_exp(Floats x, Floats y) {
  return x / (splat(1) + exp(min(splat(87), y)));
}

INLINE Floats sigmoid(Floats x) { return over_one_plus_exp(splat(1), splat(0) - x); }
INLINE Floats silu(Floats x) { return over_one_plus_exp(x, splat(0) - x); }

// (1 + tanh u) / 2 is 1 / (1 + e^-2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
INLINE Floats gelu_tanh(Floats x) {
  constexpr float kFactor = -1.59576912f;
  return over_one_plus_exp(x, x * fma(x * x, splat(kFactor * 0.044715f), splat(kFactor)));
}

// max(x, 0) less |x| times the normal tail, which is Abramowitz and Stegun's 26.2.17. The tail's
// absolute error is under 2e-7.
INLINE Floats gelu(Floats x) {
  const Floats size = abs(x), t = splat(1) / fma(size, splat(0.2316419f), splat(1));
  constexpr float kCoefficients[] = {-0.726576014f, 0.710706871f, -0.142248368f, 0.127414796f};
  Floats series = splat(0.530702715f);
  UNROLL for (const float coefficient : kCoefficients) series = fma(series, t, splat(coefficient));
  return max(x, splat(0)) - size * t * series * exp(x * x * splat(-0.5f));
}

// The same in half the time. The tail is the eighth power of a polynomial, which is a minimax fit
// up to 5.5 and is least near 6. Its absolute error is under 6e-7.
INLINE Floats gelu_polynomial(Floats x) {
  const Floats within = min(splat(6), abs(x));
  constexpr float kCoefficients[] = {-3.88053668e-5f, -2.45120227e-5f, 1.59197638e-3f,
                                     -7.41605996e-4f, -0.0319012962f,  -0.0914613008f,
                                     0.917004108f};
  Floats tail = splat(3.48581193e-6f);
  UNROLL for (const float coefficient : kCoefficients) tail = fma(tail, within, splat(coefficient));
  UNROLL for (int i = 0; i < 3; ++i) tail = tail * tail;
  const Floats negated_size = from_bits(bits_of(x) | splat_word(0x80000000));
  return fma(negated_size, tail, max(x, splat(0)));
}

// cap * tanh(x / cap), but NaN for an infinite x, or the cap would hide an overflow.
INLINE Floats soft_cap(Floats x, float cap) {
  return splat(cap) - over_one_plus_exp(splat(2 * cap), x * splat(2 / cap)) + (x - x);
}
