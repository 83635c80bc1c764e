// The thread pool. The caller is worker zero.
//
// Each worker starts on its own contiguous share of a job, which keeps its reads sequential, and
// then takes tasks from the back of the others'. A job ends when its tasks are done, so nobody
// waits for a worker that has not started on it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenmill {

class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Calls task(index, worker) for each index below `count`. Rethrows what a task threw.
  template <class Task>
  void run(int count, const Task& task) {
    if (!task_seconds_ && (count == 1 || size() == 1)) {
      for (int index = 0; index < count; ++index) task(index, 0);
    } else if (count > 0) {
      run_job(count, &task, [](const void* context, int index, int worker) {
        (*static_cast<const Task*>(context))(index, worker);
      });
    }
  }

  // Names memory that a later job will read in shares. A worker with nothing to do
  // fetches the start of its share, so the memory bus works through the gaps.
  void read_ahead(const uint8_t* data, size_t bytes) {
    ahead_.store(reinterpret_cast<uintptr_t>(data), std::memory_order_relaxed);
    ahead_bytes_.store(bytes, std::memory_order_relaxed);
  }

  // While it is set, the caller runs every task itself, and lists each job's times there.
  using TaskSeconds = std::vector<std::vector<double>>;
  void time_tasks(TaskSeconds* jobs) { task_seconds_ = jobs; }

 private:
  using Call = void (*)(const void* context, int index, int worker);

  // A place to wait: spins briefly, then sleeps.
  class Signal {
   public:
    template <class Ready, class Idle>
    void wait(int workers, const Ready& ready, const Idle& idle);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable condition_;
  };

  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // The next task in the low half, the end in the high.
    alignas(64) uintptr_t ahead = 0, fetched = 0, fetch_end = 0;  // The owner's alone.
  };

  void run_job(int count, const void* context, Call call);
  void work(int worker);
  void idle(int worker);
  void serve(int worker);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> threads_;
  TaskSeconds* task_seconds_ = nullptr;

  // Valid for whoever holds a task, since the job cannot end before that task does.
  alignas(64) const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> job_number_{0};
  std::atomic<int> num_shares_{0};  // A job with few tasks leaves the later workers idle.
  std::atomic<bool> stopping_{false};

  // Only a hint, so the two may disagree.
  alignas(64) std::atomic<uintptr_t> ahead_{0}, ahead_bytes_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) Signal job_posted_, job_finished_;
  std::mutex error_mutex_;
  std::exception_ptr error_;
};

}  // namespace tokenmill
