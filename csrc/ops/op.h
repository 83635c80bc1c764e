// What every op implements, and what it is built from. An op's file holds its checks, its state
// and its `run`, and ends by registering it under the name of its record.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <typeindex>

#include "cache/kv_cache.h"
#include "ops/record.h"
#include "step/pass.h"
#include "targets/kernels.h"
#include "weights/packed_matrix.h"

namespace tokenmill {

// What the ops of one model share.
struct OpContext {
  const Kernels& kernels;
  int num_workers;
  const std::deque<PackedMatrix>& matrices;
  StepLimits limits;          // An op may lower `num_positions`.
  int pass_rows = kPassRows;  // The most in one pass. A record with this field can raise it.
  std::vector<View> buffers{};
  KvCache cache{};
  std::map<std::pair<std::type_index, std::vector<float>>, std::shared_ptr<void>> states{};
  std::atomic<size_t> unwritten_bytes{0};  // Memory that ops have mapped, and will fill in time.

  // The field `name` of a record, as columns, as a whole buffer, or as a matrix.
  View columns(const Record& record, const std::string& name) const;
  View buffer(const Record& record, const std::string& name) const;
  const PackedMatrix& matrix(const Record& record, const std::string& name) const;

  // The one State with this key, such as scratch memory that every layer can use in turn.
  template <class State>
  State& shared(std::vector<float> key = {}) {
    std::shared_ptr<void>& state = states[{typeid(State), std::move(key)}];
    if (!state) state = std::make_shared<State>();
    return *static_cast<State*>(state.get());
  }
};

// Zeroed rows, with the padding that a matmul needs.
View allocate_rows(Arena& memory, int num_rows, int width);

Activation activation_named(const std::string& name);

// From the fields scale, activation, accumulate and multiply.
Epilogue epilogue_of(const Record& record);

class Op {
 public:
  virtual ~Op() = default;

  // The pass has at least one row.
  virtual void run(Pass& pass) = 0;

  // Whether `run` may start while the pass has deferred work. It must then add its own to that, or
  // see it done.
  virtual bool takes_deferred() const { return false; }

  // What `run` streams from memory, so that idle workers can start on it early.
  virtual std::span<const uint8_t> weights() const { return {}; }
};

// An op whose rows neither read nor write what belongs to another row of the pass.
class RowOp : public Op {
 public:
  void run(Pass& pass) override {
    pass.deferred.emplace_back([this, &pass](int row, int worker) { run_row(pass, row, worker); });
  }
  bool takes_deferred() const final { return true; }

 private:
  virtual void run_row(const Pass& pass, int row, int worker) = 0;
};

using OpFactory = std::unique_ptr<Op> (*)(const Record&, OpContext&);

std::map<std::string, OpFactory>& op_factories();

template <class Type>
struct RegisterOp {
  explicit RegisterOp(const char* name) {
    op_factories()[name] = [](const Record& record, OpContext& context) -> std::unique_ptr<Op> {
      return std::make_unique<Type>(record, context);
    };
  }
};

}  // namespace tokenmill
