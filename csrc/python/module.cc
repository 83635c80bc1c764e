// The extension tokenmill._native. Its types are described in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "executor/executor.h"
#include "executor/machine_limits.h"
#include "python/adapters.h"
#include "python/records.h"
#include "runtime/runtime.h"
#include "targets/dispatch.h"
#include "weights/weight_image.h"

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

using Window = std::optional<int>;

std::pair<size_t, std::vector<std::pair<Window, int>>> cache_layout(
    const std::vector<std::tuple<uint16_t, uint16_t, Window>>& kv_layers,
    const std::vector<std::pair<int, int>>& state_shapes) {
  std::vector<KvLayer> layers;
  for (const auto& [num_heads, head_size, window] : kv_layers)
    layers.push_back({{num_heads, head_size}, window.value_or(kNoWindow)});
  std::vector<StateShape> states;
  for (const auto& [num_pieces, piece_size] : state_shapes)
    states.push_back({num_pieces, piece_size});
  const CacheLayout layout(layers, states);
  std::vector<std::pair<Window, int>> groups;
  for (const auto& [window, state_blocks] : layout.groups)
    groups.emplace_back(window == kNoWindow ? Window() : window, state_blocks);
  return {layout.block_bytes, groups};
}

using Fields = std::map<std::string, Record::Value>;

// A matrix's strips and input scales.
size_t image_bytes(const Packing& packing) {
  const size_t scale_bytes = PackedMatrix::num_input_scales(packing) * sizeof(float);
  return round_up(PackedMatrix::bytes_needed(packing) + scale_bytes, 64);
}

// Matrices are packed, then `start` builds the ops, then steps run.
class Model {
 public:
  Model(const std::string& target, int num_threads, int num_cores)
      : kernels_(kernels_named(target)),
        num_threads_(checked_threads(num_threads)),
        num_cores_(num_cores) {}

  uint64_t pack(nb::handle from) {
    const Packing packing = read_packing(from);
    // A large matrix takes too long for other models' streams to wait for it.
    return alone([&] {
      Runtime::Workers workers(*runtime_, num_threads_);
      ThreadPool& pool = workers.pool();
      return matrices_.emplace_back(packing, kernels_, pool, weight_memory_).digest();
    });
  }

  uint64_t place(nb::handle from, std::shared_ptr<WeightImage> image, size_t at, bool is_packed) {
    const Packing packing = read_packing(from);
    const size_t size = image->bytes().size();
    require(at % 64 == 0 && at <= size && image_bytes(packing) <= size - at,
            "a matrix lies outside its image");
    require(is_packed || !image->is_mapped(), "a mapped image cannot be written");
    require(!image_ || image_ == image, "a model has one image");
    image_ = image;
    return alone([&] {
      Runtime::Workers workers(*runtime_, num_threads_);
      uint8_t* memory = image_->bytes().data() + at;
      if (is_packed) return matrices_.emplace_back(packing, workers.pool(), memory).digest();
      const PackedMatrix& matrix =
          matrices_.emplace_back(packing, kernels_, workers.pool(), memory);
      std::ranges::copy(matrix.input_scales(),
                        reinterpret_cast<float*>(memory + matrix.bytes().size()));
      return matrix.digest();
    });
  }

  void start(std::vector<std::pair<std::string, Fields>> ops, std::vector<int> buffer_widths,
             int vocab_size, int num_blocks, std::vector<std::vector<int>> routes) {
    Program program{{}, std::move(buffer_widths), std::move(routes)};
    for (auto& [type, fields] : ops) program.ops.push_back({std::move(type), std::move(fields)});
    alone([&] {
      const FloatMode mode;
      require(!executor_, "the model has started");
      executor_.emplace(kernels_, num_threads_, matrices_, program, vocab_size, num_blocks);
    });
  }

  nb::object run(nb::handle from, size_t route) {
    const Step step = read_step(from);
    return write_results(on_reserved_cores([&](ThreadPool& pool) {
      std::vector<Drawn> drawn = executor().run(pool, step, nullptr, route);
      require_intact();
      return drawn;
    }));
  }

  void run_piece(nb::handle from) {
    const TowerPiece piece = read_piece(from);
    on_reserved_cores([&](ThreadPool& pool) {
      executor().run(pool, piece);
      require_intact();
    });
  }

  void compute_logits(nb::handle from,
                      nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> out,
                      size_t route) {
    const Step step = read_step(from);
    size_t num_draws = 0;
    for (const Chunk& chunk : step.chunks) num_draws += chunk.draws.size();
    on_reserved_cores([&](ThreadPool& pool) {
      require(out.shape(0) == num_draws && out.shape(1) == size_t(executor().vocab_size()),
              "the array needs a row per draw and a column per token");
      executor().run(pool, step, out.data(), route);
      require_intact();
    });
  }

  // It changes nothing of the model, so steps may run meanwhile.
  AdapterHandle make_adapter(nb::handle from) {
    executor();
    const std::vector<GivenChange> changes = read_changes(from, matrices_);
    const WithoutGil unlocked;
    return {std::make_shared<Adapter>(changes, kernels_)};
  }

  nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> block(int number) {
    const std::span<uint8_t> bytes = executor().block(number);
    return {bytes.data(), {bytes.size()}};
  }

  size_t touched_blocks() const { return executor_ ? executor_->touched_blocks() : 0; }
  size_t unwritten_bytes() const { return executor_ ? executor_->unwritten_bytes() : 0; }

  // How long the latest call waited for other models' steps.
  double waited_seconds() const { return waited_.count(); }

  // The seconds of all that `run` does, and those of each job's tasks.
  std::pair<double, ThreadPool::TaskSeconds> time_tasks(nb::handle from) {
    const auto start = std::chrono::steady_clock::now();
    ThreadPool::TaskSeconds jobs;
    const Step step = read_step(from);
    write_results(on_reserved_cores([&](ThreadPool& shared) {
      const auto stop = [](ThreadPool* timed) { timed->time_tasks(nullptr); };
      const std::unique_ptr<ThreadPool, decltype(stop)> pool(&shared, stop);
      pool->time_tasks(&jobs);
      return executor().run(*pool, step);
    }));
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    return {seconds.count(), std::move(jobs)};
  }

  void start_profile() {
    alone([&] { executor().start_profile(); });
  }

  std::vector<std::pair<double, double>> profile() {
    return alone([&] {
      std::vector<std::pair<double, double>> seconds;
      for (const auto& [first, second] : executor().profile()) seconds.emplace_back(first, second);
      return seconds;
    });
  }

 private:
  // Without the GIL, and with no other call of this model under way.
  template <class Work>
  std::invoke_result_t<Work> alone(const Work& work) {
    if (runtime_->is_inherited()) throw std::runtime_error("a model cannot be used after fork()");
    const WithoutGil unlocked;
    const std::lock_guard lock(mutex_);
    return work();
  }

  template <class Work>
  std::invoke_result_t<Work, ThreadPool&> on_reserved_cores(const Work& work) {
    return alone([&] {
      const auto asked = std::chrono::steady_clock::now();
      const Runtime::Reservation cores(*runtime_, num_threads_, num_cores_);
      waited_ = std::chrono::steady_clock::now() - asked;
      Runtime::Workers workers(*runtime_, num_threads_);
      require_intact();
      return work(workers.pool());
    });
  }

  void require_intact() {
    if (image_) image_->require_intact();
  }

  Executor& executor() {
    require(executor_.has_value(), "the model has not started");
    return *executor_;
  }

  const Kernels& kernels_;
  const int num_threads_, num_cores_;
  std::mutex mutex_;
  const std::shared_ptr<Runtime> runtime_ = Runtime::of_process();
  std::chrono::duration<double> waited_{};
  Arena weight_memory_;
  std::shared_ptr<WeightImage> image_;
  std::deque<PackedMatrix> matrices_;
  std::optional<Executor> executor_;
};

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A daemon thread may still hold a model at exit.
  module.attr("BLOCK_SIZE") = kBlockSize;
  module.attr("TRACT_SIZE") = kTractSize;
  module.attr("STRIP_WIDTH") = kStripWidth;
  module.def("targets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.def("free_rows",
             [](const std::string& target) { return kernels_named(target).free_rows; });
  module.def("prefers_int16",
             [](const std::string& target) { return kernels_named(target).prefers_int16; });
  module.def("format_read_from",
             [](const std::string& dtype) { return kFormats[int(format_read_from(dtype))].name; });
  module.def("packed_bytes",
             [](nb::handle packing) { return PackedMatrix::bytes_needed(read_packing(packing)); });
  module.def("image_bytes", [](nb::handle packing) { return image_bytes(read_packing(packing)); });
  module.def("prefers_narrow",
             [](const std::string& name) { return kernels_named(name).prefers_narrow; });
  module.def("interleave_memory", interleave_memory);
  module.def("head_block_bytes", [](uint16_t head_size) {
    return KvShape{1, int(round_up(head_size, kLanes))}.head_bytes();
  });
  module.def("tract_bytes", tract_bytes);
  module.def("cache_layout", cache_layout);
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

  nb::class_<AdapterHandle>(module, "Adapter");
  nb::class_<WeightImage>(module, "WeightImage")
      .def(nb::init<size_t>())
      .def_ro_static("ALIGNMENT", &WeightImage::kAlignment)
      .def("is_mapped", &WeightImage::is_mapped)
      .def("map",
           [](WeightImage& image, int file, bool must_equal) {
             const WithoutGil unlocked;
             return image.map(file, must_equal);
           })
      .def(
          "bytes",
          [](WeightImage& image) {
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(image.bytes().data(),
                                                                {image.bytes().size()});
          },
          nb::rv_policy::reference_internal);
  nb::class_<Model>(module, "Model")
      .def(nb::init<const std::string&, int, int>())
      .def("pack", &Model::pack)
      .def("place", &Model::place)
      .def("start", &Model::start, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("routes") = std::vector<std::vector<int>>())
      .def("run", &Model::run, nb::arg(), nb::arg("route") = 0)
      .def("run_piece", &Model::run_piece)
      .def("compute_logits", &Model::compute_logits, nb::arg(), nb::arg().noconvert(),
           nb::arg("route") = 0)
      .def("make_adapter", &Model::make_adapter)
      .def("block", &Model::block, nb::rv_policy::reference_internal)
      .def("touched_blocks", &Model::touched_blocks)
      .def("unwritten_bytes", &Model::unwritten_bytes)
      .def("waited_seconds", &Model::waited_seconds)
      .def("time_tasks", &Model::time_tasks)
      .def("start_profile", &Model::start_profile)
      .def("profile", &Model::profile);
}

}  // namespace tokenmill
