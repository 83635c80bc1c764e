#include "runtime/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "runtime/float_mode.h"

namespace tokenmill {
namespace {

// With few cores, Python needs one between steps. With many, waking them all would cost more than
// the gap between two steps.
constexpr int kFewWorkers = 4;
constexpr std::chrono::microseconds kShortSpin{200}, kLongSpin{2000};

// A worker gives up after this many empty shares in a row. Only the caller looks at them all.
constexpr int kPatience = 4;

constexpr size_t kReadAheadBytes = 256 << 10;  // Well within a second-level cache.

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The task, or -1 if the share is empty.
int claim(std::atomic<uint64_t>& share, bool from_front) {
  uint64_t range = share.load(std::memory_order_relaxed);
  while (uint32_t(range) < range >> 32) {
    const uint64_t rest = from_front ? range + 1 : range - (uint64_t{1} << 32);
    if (share.compare_exchange_weak(range, rest, std::memory_order_acquire)) {
      return int(from_front ? uint32_t(range) : rest >> 32);
    }
  }
  return -1;
}

}  // namespace

template <class Ready, class Idle>
void ThreadPool::Signal::wait(int workers, const Ready& ready, const Idle& idle) {
  if (ready()) return;
  const auto deadline =
      std::chrono::steady_clock::now() + (workers > kFewWorkers ? kLongSpin : kShortSpin);
  do {
    for (int spin = 0; spin < 64; ++spin) {
      if (ready()) return;
      idle();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  condition_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::Signal::notify() {
  if (sleepers_.load() == 0) return;
  // A sleeper that has checked its condition holds the lock until it is really waiting.
  mutex_.lock();
  mutex_.unlock();
  condition_.notify_all();
}

ThreadPool::ThreadPool(int num_threads) : shares_(num_threads) {
  try {
    for (int worker = 1; worker < num_threads; ++worker)
      threads_.emplace_back(&ThreadPool::serve, this, worker);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  job_posted_.notify();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run_job(int count, const void* context, Call call) {
  if (task_seconds_) {
    std::vector<double>& seconds = task_seconds_->emplace_back(count);
    // Each task starts as the last one ends, or reading the clock would pass for serial work.
    auto start = std::chrono::steady_clock::now();
    for (int task = 0; task < count; ++task) {
      call(context, task, 0);
      const auto end = std::chrono::steady_clock::now();
      seconds[task] = std::chrono::duration<double>(end - std::exchange(start, end)).count();
    }
    return;
  }
  context_ = context;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const uint64_t tasks = count, workers = std::min(count, size());
  num_shares_.store(int(workers), std::memory_order_relaxed);
  for (uint64_t worker = 0; worker < workers; ++worker) {
    // Rounding up gives the odd task to the caller, which starts first.
    const uint64_t begin = (tasks * worker + workers - 1) / workers;
    const uint64_t end = (tasks * (worker + 1) + workers - 1) / workers;
    shares_[worker].range.store(begin | end << 32, std::memory_order_release);
  }
  ++job_number_;
  job_posted_.notify();
  work(0);
  job_finished_.wait(size(), [&] { return unfinished_.load() == 0; }, [&] { idle(0); });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::work(int worker) {
  int finished = 0;
  const int count = num_shares_.load(std::memory_order_relaxed);
  int patience = worker >= count ? 0 : kPatience;
  for (int offset = 0; offset < count && (worker == 0 || patience-- > 0); ++offset) {
    std::atomic<uint64_t>& share = shares_[(worker + offset) % count].range;
    for (int task; (task = claim(share, offset == 0)) >= 0; ++finished) {
      patience = kPatience;
      try {
        call_(context_, task, worker);
      } catch (...) {
        const std::lock_guard lock(error_mutex_);
        error_ = std::current_exception();
      }
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) job_finished_.notify();
}

void ThreadPool::idle(int worker) {
  Share& share = shares_[worker];
  if (const uintptr_t ahead = ahead_.load(std::memory_order_relaxed); ahead != share.ahead) {
    const size_t bytes = ahead_bytes_.load(std::memory_order_relaxed) / size();
    share.ahead = ahead;
    share.fetched = ahead + worker * bytes;
    share.fetch_end = share.fetched + std::min(bytes, kReadAheadBytes);
  }
  if (share.fetched >= share.fetch_end) return relax();
  for (int line = 0; line < 8; ++line, share.fetched += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(share.fetched), 0, 2);
  }
}

void ThreadPool::serve(int worker) {
  const FloatMode mode;
  for (uint64_t seen = 0;;) {
    job_posted_.wait(
        size(), [&] { return job_number_.load() != seen || stopping_.load(); },
        [&] { idle(worker); });
    if (stopping_) return;
    seen = job_number_.load();
    work(worker);
  }
}

}  // namespace tokenmill
