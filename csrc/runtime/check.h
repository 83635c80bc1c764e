#pragma once

#include <stdexcept>
#include <string>

namespace tokenmill {

// Guards what comes from outside. Python sees a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T>
constexpr T divide_up(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, int multiple) {
  return divide_up(value, multiple) * multiple;
}

}  // namespace tokenmill
