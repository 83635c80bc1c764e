#include "runtime/runtime.h"

#include <algorithm>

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

Runtime::Reservation::Reservation(Runtime& runtime, int num_threads, int num_cores)
    : runtime_(runtime), num_threads_(num_threads) {
  State& state = *runtime.state_;
  std::unique_lock lock(state.mutex);
  const uint64_t ticket = state.next_ticket++;
  state.changed.wait(lock, [&] {
    return state.serving == ticket &&
           (state.busy_threads == 0 || state.busy_threads + num_threads <= num_cores);
  });
  ++state.serving;
  state.busy_threads += num_threads;
  state.changed.notify_all();
}

Runtime::Reservation::~Reservation() {
  State& state = *runtime_.state_;
  const std::lock_guard lock(state.mutex);
  state.busy_threads -= num_threads_;
  state.changed.notify_all();
}

Runtime::Workers::Workers(Runtime& runtime, int num_threads) : runtime_(runtime) {
  State& state = *runtime.state_;
  const std::lock_guard lock(state.mutex);
  const auto idle = std::ranges::find(state.idle_pools, num_threads, &ThreadPool::size);
  if (idle == state.idle_pools.end()) {
    held_.emplace_back(num_threads);
  } else {
    held_.splice(held_.begin(), state.idle_pools, idle);
  }
}

Runtime::Workers::~Workers() {
  State& state = *runtime_.state_;
  const std::lock_guard lock(state.mutex);
  state.idle_pools.splice(state.idle_pools.begin(), held_);
}

}  // namespace tokenmill
