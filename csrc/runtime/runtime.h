// The one thread pool of the process. Models take turns on it, a step at a time, so that they
// never fight for the cores.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <condition_variable>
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

  // Sole use of a pool of `num_threads`, in the float mode that the kernels need. Turns are given
  // in the order in which they were asked for.
  class Turn {
   public:
    Turn(Runtime& runtime, int num_threads);
    ~Turn();

    ThreadPool& pool();

   private:
    Runtime& runtime_;
    int num_threads_;
    FloatMode mode_;
  };

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable turn_ended;
    uint64_t next_ticket = 0, serving = 0;
    std::unique_ptr<ThreadPool> pool;
  };

  bool is_inherited() const { return getpid() != owner_; }

  const pid_t owner_ = getpid();
  std::unique_ptr<State> state_ = std::make_unique<State>();
};

}  // namespace tokenmill
