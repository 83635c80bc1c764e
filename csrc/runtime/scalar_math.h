// The few scalar functions that a step needs. The C library's differ between systems and CPUs.
#pragma once

#include <cmath>
#include <numbers>

namespace tokenmill {

struct SineCosine {
  double sine, cosine;
};

// The absolute error is under 1e-8 for angles up to ten million.
inline SineCosine sine_cosine(double angle) {
  constexpr double kTurn = 2 * std::numbers::pi;
  const double x = angle - kTurn * std::floor(angle / kTurn + 0.5);
  double sine = 1, cosine = 1;
  for (int n = 22; n > 0; n -= 2) {
    sine = 1 - sine * (x * x * (1.0 / (n * (n + 1))));
    cosine = 1 - cosine * (x * x * (1.0 / (n * (n - 1))));
  }
  return {x * sine, cosine};
}

// For x >= 1. Exactly 0 at 1.
inline double logarithm(double x) {
  int exponent;
  const double mantissa = 2 * std::frexp(x, &exponent), z = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int n = 25; n > 0; n -= 2) series = series * z * z + 1.0 / n;
  return 2 * z * series + (exponent - 1) * std::numbers::ln2;
}

}  // namespace tokenmill
