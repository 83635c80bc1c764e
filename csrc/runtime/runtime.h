// The threads of the process. Models take turns on them, a step at a time, so that they never fight
// for the cores.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>

#include "runtime/float_mode.h"
#include "runtime/thread_pool.h"

namespace tokenmill {

class Runtime {
 public:
  // It lives, and keeps its threads, while any model holds it. The caller holds the GIL.
  static std::shared_ptr<Runtime> of_process();

  ~Runtime();

  // Some of the cores, for one step. Reservations begin in the order in which they were asked for,
  // and overlap only while all their threads fit in `num_cores`.
  class Reservation {
   public:
    Reservation(Runtime& runtime, int num_threads, int num_cores);
    ~Reservation();

   private:
    Runtime& runtime_;
    int num_threads_;
  };

  // Sole use of a pool, in the float mode that the kernels need. Models with equally many threads
  // use the same pool, unless they run at the same time.
  class Workers {
   public:
    Workers(Runtime& runtime, int num_threads);
    ~Workers();

    ThreadPool& pool() { return held_.front(); }

   private:
    Runtime& runtime_;
    std::list<ThreadPool> held_;  // A list of one, so that giving it back allocates nothing.
    FloatMode mode_;
  };

  // In a forked child, which has none of the threads and may have copied a held lock.
  bool is_inherited() const { return getpid() != owner_; }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    uint64_t next_ticket = 0, serving = 0;
    int busy_threads = 0;
    std::list<ThreadPool> idle_pools;
  };

  const pid_t owner_ = getpid();
  std::unique_ptr<State> state_ = std::make_unique<State>();
};

}  // namespace tokenmill
