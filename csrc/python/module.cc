// The extension tokenmill._native. Its types are described in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <functional>

#include "check.h"
#include "dispatch.h"
#include "executor.h"
#include "float_mode.h"
#include "machine_limits.h"
#include "python/read_step.h"

namespace tokenmill {
namespace {

namespace nb = nanobind;

int checked_threads(int count) {
  require(count >= 1 && count <= 1024, "threads must be between 1 and 1024");
  return count;
}

class WithoutGil {
 public:
  // At exit, Python ends a daemon thread that asks for the GIL by unwinding it, which a destructor
  // would turn into an abort. The thread waits for the end of the process instead.
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// Ops are added, then `start` makes the executor, then steps run: one call at a time.
class Model {
 public:
  Model(const std::string& target, int num_threads, const std::vector<int>& buffer_widths)
      : kernels_(kernels_named(target)),
        pool_(std::make_unique<Pool>(checked_threads(num_threads))),
        program_(kernels_, *pool_, buffer_widths) {}

  // A forked child has none of the workers, and would wait for ever to join them.
  ~Model() {
    if (getpid() != owner_) (void)pool_.release();
  }

  template <class Result, class... Arguments>
  static auto builder(Result (Program::*add)(Arguments...)) {
    return [add](Model& model, Arguments... arguments) {
      return model.exclusively([&] {
        require(!model.executor_, "the model has started");
        return (model.program_.*add)(std::forward<Arguments>(arguments)...);
      });
    };
  }

  void start(int vocab_size, int num_blocks) {
    exclusively([&] {
      require(!executor_, "the model has started");
      executor_.emplace(kernels_, *pool_, program_, vocab_size, num_blocks);
    });
  }

  nb::list run(nb::handle from) {
    const Step step = read_step(from);
    nb::list results;
    for (const Drawn& drawn : exclusively([&] { return executor().run(step); })) {
      results.append(nb::make_tuple(drawn.token, drawn.logprob, drawn.rank, drawn.top));
    }
    return results;
  }

  void compute_logits(nb::handle from,
                      nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> out) {
    const Step step = read_step(from);
    size_t num_draws = 0;
    for (const Chunk& chunk : step.chunks) num_draws += chunk.draws.size();
    exclusively([&] {
      require(out.shape(0) == num_draws && out.shape(1) == size_t(executor().vocab_size()),
              "the array needs a row per draw and a column per token");
      executor().run(step, out.data());
    });
  }

  void start_profile() {
    exclusively([&] { executor().start_profile(); });
  }

  std::vector<std::pair<double, double>> profile() {
    return exclusively([&] {
      std::vector<std::pair<double, double>> seconds;
      for (const auto& [first, second] : executor().profile()) seconds.emplace_back(first, second);
      return seconds;
    });
  }

 private:
  template <class Work>
  std::invoke_result_t<Work> exclusively(const Work& work) {
    if (getpid() != owner_) throw std::runtime_error("a model cannot be used after fork()");
    const WithoutGil unlocked;
    const std::lock_guard lock(mutex_);
    const FloatMode mode;
    return work();
  }

  Executor& executor() {
    require(executor_.has_value(), "the model has not started");
    return *executor_;
  }

  const pid_t owner_ = getpid();
  std::mutex mutex_;
  const Kernels& kernels_;
  std::unique_ptr<Pool> pool_;
  Program program_;
  std::optional<Executor> executor_;
};

void bind_records(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("F32", Format::kF32)
      .value("F16", Format::kF16)
      .value("BF16", Format::kBf16)
      .value("INT16", Format::kInt16)
      .value("INT8", Format::kInt8)
      .value("INT4", Format::kInt4);
  nb::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::kNone)
      .value("SILU", Activation::kSilu)
      .value("GELU_TANH", Activation::kGeluTanh);
  nb::class_<Source>(module, "Source")
      .def("__init__", [](Source* self, std::string name, const nb::bytes& path, int64_t offset,
                          Format format, int outputs, int inputs, bool transposed) {
        new (self)
            Source{std::move(name), path.c_str(), offset, format, outputs, inputs, transposed};
      });
  nb::class_<WeightSpec>(module, "WeightSpec")
      .def(nb::init<std::vector<Source>, bool, Format, int, bool>())
      .def_prop_ro("num_bytes", &Weights::bytes_needed);
  nb::class_<Columns>(module, "Columns").def(nb::init<int, int, int>());
  nb::class_<Rope>(module, "Rope").def(nb::init<std::vector<float>, float>());
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A daemon thread may still hold a model at exit.
  bind_records(module);
  module.attr("BLOCK_SIZE") = kBlockSize;
  module.def("targets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.def("block_bytes", [](uint16_t num_layers, uint16_t num_kv_heads, uint16_t head_size) {
    return PagedAttention::block_bytes({0, num_kv_heads, head_size}, num_layers);
  });
  module.def(
      "measure_read_bandwidth",
      [](const std::string& target, int threads, size_t bytes) {
        return measure_read_bandwidth(kernels_named(target), checked_threads(threads), bytes);
      },
      nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "measure_multiply_add_peak",
      [](const std::string& target, int threads) {
        return measure_multiply_add_peak(kernels_named(target), checked_threads(threads));
      },
      nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Model>(module, "Model")
      .def(nb::init<const std::string&, int, const std::vector<int>&>())
      .def("add_weights", Model::builder(&Program::add_weights))
      .def("add_rope", Model::builder(&Program::add_rope))
      .def("add_embed", Model::builder(&Program::add_embed))
      .def("add_norm", Model::builder(&Program::add_norm))
      .def("add_linear", Model::builder(&Program::add_linear))
      .def("add_attention", Model::builder(&Program::add_attention))
      .def("add_logits", Model::builder(&Program::add_logits))
      .def("start", &Model::start)
      .def("run", &Model::run)
      .def("compute_logits", &Model::compute_logits, nb::arg(), nb::arg().noconvert())
      .def("start_profile", &Model::start_profile)
      .def("profile", &Model::profile);
}

}  // namespace tokenmill
