#include "runtime/runtime.h"

#include <stdexcept>

namespace tokenmill {

std::shared_ptr<Runtime> Runtime::of_process() {
  static std::weak_ptr<Runtime> current;
  std::shared_ptr<Runtime> runtime = current.lock();
  if (!runtime || runtime->is_inherited()) current = runtime = std::make_shared<Runtime>();
  return runtime;
}

// A forked child has none of the threads, and would wait for ever to join them.
Runtime::~Runtime() {
  if (is_inherited()) (void)state_.release();
}

Runtime::Turn::Turn(Runtime& runtime, int num_threads)
    : runtime_(runtime), num_threads_(num_threads) {
  if (runtime.is_inherited()) throw std::runtime_error("a model cannot be used after fork()");
  State& state = *runtime.state_;
  std::unique_lock lock(state.mutex);
  const uint64_t ticket = state.next_ticket++;
  state.turn_ended.wait(lock, [&] { return state.serving == ticket; });
}

Runtime::Turn::~Turn() {
  State& state = *runtime_.state_;
  const std::lock_guard lock(state.mutex);
  ++state.serving;
  state.turn_ended.notify_all();
}

ThreadPool& Runtime::Turn::pool() {
  std::unique_ptr<ThreadPool>& pool = runtime_.state_->pool;
  if (!pool || pool->size() != num_threads_) {
    pool.reset();
    pool = std::make_unique<ThreadPool>(num_threads_);
  }
  return *pool;
}

}  // namespace tokenmill
