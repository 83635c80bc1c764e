#include "ops/op.h"

#include <cmath>

namespace tokenmill {

int Record::integer(const std::string& name) const {
  const double value = get<double>(name);
  if (!(std::abs(value) < 0x1p31) || value != std::floor(value)) refuse(name);
  return int(value);
}

void Record::refuse(const std::string& name) const {
  throw std::invalid_argument(type + "." + name + " is missing or has a wrong type");
}

View OpContext::columns(const Record& record, const std::string& name) const {
  const int index = record.integer(name + ".buffer"), width = record.integer(name + ".width"),
            offset = record.integer(name + ".offset");
  require(index >= 0 && size_t(index) < buffers.size(), "no such buffer");
  const View& whole = buffers[index];
  require(offset >= 0 && width > 0 && width <= whole.width - offset,
          "columns lie outside their buffer");
  require(width == whole.width || (offset % kLanes == 0 && width % kLanes == 0),
          "part of a buffer must be whole vectors of 16");
  return {whole.data + offset, whole.stride, width};
}

View OpContext::buffer(const Record& record, const std::string& name) const {
  const View view = columns(record, name);
  require(view.width == buffers[record.integer(name + ".buffer")].width,
          "an op that needs a whole buffer does not fit it");
  return view;
}

const PackedMatrix& OpContext::matrix(const Record& record, const std::string& name) const {
  const int index = record.integer(name);
  require(index >= 0 && size_t(index) < matrices.size(), "no such matrix");
  return matrices[index];
}

View allocate_rows(Arena& memory, int num_rows, int width) {
  // The extra vector keeps rows of a power-of-two width out of each other's cache sets.
  const size_t stride = round_up(width, kGroupSize) + kLanes;
  return {reinterpret_cast<float*>(memory.allocate(num_rows * stride * sizeof(float))), stride,
          width};
}

Activation activation_named(const std::string& name) {
  if (name == "SILU") return Activation::kSilu;
  if (name == "GELU_TANH") return Activation::kGeluTanh;
  if (name == "SIGMOID") return Activation::kSigmoid;
  if (name == "GELU") return Activation::kGelu;
  if (name == "GELU_POLYNOMIAL") return Activation::kGeluPolynomial;
  if (name == "TANH") return Activation::kTanh;
  if (name == "RELU") return Activation::kRelu;
  if (name == "RELU2") return Activation::kRelu2;
  require(name == "NONE", "no such activation");
  return Activation::kNone;
}

Epilogue epilogue_of(const Record& record) {
  return {.scale = record.number("scale"),
          .activation = activation_named(record.text("activation")),
          .combine = record.flag("accumulate") ? Combine::kAdd
                     : record.flag("multiply") ? Combine::kMultiply
                                               : Combine::kReplace};
}

std::map<std::string, OpFactory>& op_factories() {
  static std::map<std::string, OpFactory> factories;
  return factories;
}

}  // namespace tokenmill
