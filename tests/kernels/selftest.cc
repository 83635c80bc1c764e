// Checks every target of this CPU without Python, so that it can run under the sanitisers and
// under emulation. A small model of awkward shapes is compared with a plain forward pass, and
// with itself when chunked, batched and threaded differently. Each imported format's matmul is
// compared with its own unpacked weights. Prints a digest of the bits for
// each target and format, which must be the same on every machine.
//
//   selftest SCRATCH_FILE [TARGET]
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <tuple>

#include "executor/executor.h"
#include "runtime/float_mode.h"
#include "targets/dispatch.h"
#include "weights/repack.h"

using namespace tokenmill;

namespace {

constexpr int kVocab = 77, kWidth = 75, kHidden = 41, kHeadSize = 48, kHeads = 3, kPairs = 20;
constexpr int kQueries = kHeads * kHeadSize, kStacked = kQueries + 2 * kHeadSize;
constexpr int kTokens = 275, kBlocks = divide_up(kTokens, kBlockSize), kWindow = 37;
constexpr float kScale = 0.25f, kCap = 5, kEps = 1e-5f;
const std::vector<float> kSinks{2, -1, 0.5f};

using Values = std::vector<double>;

int next_random(int limit) {
  static uint32_t state = 1;
  state = state * 1664525 + 1013904223;
  return int(state >> 8) % limit;
}

struct Matrix {
  StoredMatrix source;
  std::vector<float> values;  // Of eight bits, so every float format holds them exactly.

  Matrix(std::ofstream& file, const char* path, int outputs, int inputs)
      : source{"matrix", path, file.tellp(), "F32", outputs, inputs} {
    for (int i = 0; i < outputs * inputs; ++i)
      values.push_back(float(next_random(255) - 127) / 1024);
    file.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }

  Values times(const Values& x) const {
    Values out;
    for (int row = 0; row < source.outputs; ++row) {
      out.push_back(std::inner_product(x.begin(), x.end(), &values[row * source.inputs], 0.0));
    }
    return out;
  }
};

// Both layers use the same weights. The second has a window and a soft cap. Heads have sinks, and
// their queries gate them.
struct Fixture {
  std::ofstream file;
  Matrix table, qkv, output, gate, up, down;
  std::vector<float> frequencies{1}, norm;
  std::vector<int> tokens;

  explicit Fixture(const char* path)
      : file(path, std::ios::binary),
        table(file, path, kVocab, kWidth),
        qkv(file, path, kStacked, kWidth),
        output(file, path, kWidth, kQueries),
        gate(file, path, kHidden, kWidth),
        up(file, path, kHidden, kWidth),
        down(file, path, kWidth, kHidden) {
    file.close();
    while (frequencies.size() < kPairs) frequencies.push_back(frequencies.back() * 0.625f);
    for (int i = 0; i < kWidth; ++i) norm.push_back(1 + float(next_random(64)) / 64);
    for (int i = 0; i < kTokens; ++i) tokens.push_back(next_random(kVocab));
  }
};

Values normed(const Fixture& f, Values x) {
  const double size =
      std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / kWidth + kEps);
  for (int i = 0; i < kWidth; ++i) x[i] *= f.norm[i] / size;
  return x;
}

Values plain_attention(const std::vector<Values>& rows, int layer) {
  const int position = int(rows.size()) - 1,
            first = layer ? std::max(0, position + 1 - kWindow) : 0;
  Values out(kQueries);
  for (int head = 0; head < kQueries; head += kHeadSize) {
    double total = std::exp(kSinks[head / kHeadSize]);
    for (int at = first; at <= position; ++at) {
      const double *q = &rows.back()[head], *key = &rows[at][kQueries], *value = key + kHeadSize;
      const double score = kScale * std::inner_product(q, q + kHeadSize, key, 0.0);
      const double weight = std::exp(layer ? kCap * std::tanh(score / kCap) : score);
      total += weight;
      for (int d = 0; d < kHeadSize; ++d) out[head + d] += weight * value[d];
    }
    for (int d = 0; d < kHeadSize; ++d)
      out[head + d] /= total * (1 + std::exp(-rows.back()[head + d]));
  }
  return out;
}

Values plain_logits(const Fixture& f) {
  Values logits;
  std::vector<Values> history[2];
  for (int position = 0; position < kTokens; ++position) {
    const auto entry = f.table.values.begin() + f.tokens[position] * kWidth;
    Values x(entry, entry + kWidth);
    const auto add = [&](const Values& y) { std::ranges::transform(x, y, x.begin(), std::plus()); };
    for (int layer = 0; layer < 2; ++layer) {
      Values& row = history[layer].emplace_back(f.qkv.times(normed(f, x)));
      for (int head = 0; head <= kQueries; head += kHeadSize) {
        for (int i = 0; i < kPairs; ++i) {
          const double angle = double(position) * f.frequencies[i], a = row[head + i],
                       b = row[head + kPairs + i];
          row[head + i] = a * std::cos(angle) - b * std::sin(angle);
          row[head + kPairs + i] = b * std::cos(angle) + a * std::sin(angle);
        }
      }
      add(f.output.times(plain_attention(history[layer], layer)));
      Values hidden = f.up.times(normed(f, x));
      const Values gate = f.gate.times(normed(f, x));
      for (int i = 0; i < kHidden; ++i) hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
      add(f.down.times(hidden));
    }
    for (const double logit : f.table.times(normed(f, x))) logits.push_back(logit);
  }
  return logits;
}

struct Columns {
  int buffer, width, offset = 0;
};

struct Model {
  const Kernels& kernels;
  ThreadPool pool;
  Program program;
  Arena memory;
  std::deque<PackedMatrix> matrices;

  Model(const Kernels& kernels, int threads, std::vector<int> widths)
      : kernels(kernels), pool(threads), program{{}, widths} {}

  double pack(const Packing& packing) {
    matrices.emplace_back(packing, kernels, pool, memory);
    return matrices.size() - 1;
  }

  void add(const char* type, std::map<std::string, Columns> columns,
           std::map<std::string, Record::Value> fields = {}) {
    for (const auto& [name, each] : columns) {
      fields[name + ".buffer"] = double(each.buffer);
      fields[name + ".width"] = double(each.width);
      fields[name + ".offset"] = double(each.offset);
    }
    fields.insert({{"scale", 1.0}, {"activation", "NONE"}});
    for (const char* flag : {"accumulate", "multiply", "centered", "by_position"}) {
      fields.insert({flag, 0.0});
    }
    program.ops.push_back({type, fields});
  }
};

void record(const Fixture& f, Format format, Model& model) {
  const Columns x{0, kWidth}, h{1, kWidth}, qkv{2, kStacked}, heads{3, kQueries},
      hidden{4, kHidden}, q{2, kQueries}, k{2, kHeadSize, kQueries},
      v{2, kHeadSize, kQueries + kHeadSize};
  const Format sensitive = format == Format::kInt4 ? Format::kInt8 : format;
  const auto linear = [&](Columns from, Columns to, std::vector<StoredMatrix> parts) {
    Packing packing{parts, parts.size() == 2, {{0, format}}, true};
    if (to.buffer == qkv.buffer) packing.bands.emplace_back(v.offset, sensitive);
    model.add("Linear", {{"x", from}, {"out", to}},
              {{"parts", model.pack(packing)},
               {"activation", packing.gated ? "SILU" : "NONE"},
               {"accumulate", double(to.buffer == x.buffer)}});
  };
  const auto norm = [&] {
    model.add("Norm", {{"x", x}, {"out", h}}, {{"weight", f.norm}, {"eps", double(kEps)}});
  };
  const double table = model.pack({{f.table.source}, false, {{0, sensitive}}, false});
  const std::pair<std::string, double> head_size{"head_size", kHeadSize};
  model.add("Embed", {{"out", x}}, {{"table", table}});
  for (int layer = 0; layer < 2; ++layer) {
    norm();
    linear(h, qkv, {f.qkv.source});
    model.add("Rotate", {{"q", q}, {"k", k}},
              {head_size, {"rope.frequencies", f.frequencies}, {"rope.magnitude", 1.0}});
    model.add("CacheKv", {{"k", k}, {"v", v}}, {head_size});
    if (layer) model.add("SelectRows", {});
    model.add("Attention", {{"q", q}, {"out", heads}},
              {{"layer", double(layer)},
               {"scale", double(kScale)},
               {"window", double(layer ? kWindow : kTokens)},
               {"soft_cap", double(layer ? kCap : 0)},
               {"sinks", kSinks}});
    model.add("Elementwise", {{"x", q}, {"out", heads}},
              {{"activation", "SIGMOID"}, {"multiply", 1.0}});
    linear(heads, x, {f.output.source});
    norm();
    linear(h, hidden, {f.gate.source, f.up.source});
    linear(hidden, x, {f.down.source});
  }
  norm();
  model.add("Logits", {{"x", h}}, {{"head", table}});
}

std::shared_ptr<const Sampling> every_rule() {
  auto sampling = std::make_shared<Sampling>();
  sampling->temperature = sampling->top_p = 0.9f;
  sampling->top_k = 40;
  sampling->min_p = 0.01f;
  sampling->repetition_penalty = 1.2f;
  sampling->frequency_penalty = sampling->presence_penalty = 0.1f;
  sampling->logit_bias = {{kVocab - 1, 1.f}};
  sampling->num_logprobs = 3;
  sampling->report_processed = true;
  return sampling;
}

struct Result {
  std::vector<float> logits;
  std::vector<Drawn> drawn;
};

// The tokens go in chunks of `chunk_size(index)`. With a twin, a second sequence computes the same
// positions in the same steps, sharing the first one's blocks up to a point.
template <class Size>
Result run(const Fixture& f, const Kernels& kernels, Format format, int threads, bool twin,
           const Size& chunk_size) {
  constexpr int kSharedBlocks = 9;
  Model model{kernels, threads, {kWidth, kWidth, kStacked, kQueries, kHidden}};
  record(f, format, model);
  Executor executor(kernels, threads, model.matrices, model.program, kVocab, 4 * kBlocks);
  Result result;
  for (int start = 0, index = 0, end; start < kTokens; start = end) {
    end = std::min(kTokens, start + chunk_size(index++));
    Chunk chunk{start, end, 10, 0, {f.tokens.begin(), f.tokens.begin() + end}, {}, {}};
    for (int group = 0; group < 2; ++group) {  // One for each window.
      Table& table = chunk.tables.emplace_back();
      for (int block = 0; block < kBlocks; ++block)
        table.push_back(4 * (kBlocks - block) - 2 * group - 1);
    }
    Step step{{chunk}, {}};
    for (int at = start; at < end; ++at) {
      step.chunks[0].draws.push_back(
          {at, every_rule(), 7, {at % kVocab}, std::string(divide_up(kVocab, 8), '\xf7'), {}});
    }
    chunk.start = std::max(start, kSharedBlocks * kBlockSize);
    for (Table& table : chunk.tables) {
      for (int block = kSharedBlocks; block < kBlocks; ++block) --table[block];
    }
    const bool with_twin = twin && chunk.start < end;
    if (with_twin) {
      chunk.draws = {step.chunks[0].draws.back()};
      step.chunks.push_back(chunk);
    }
    std::vector<float> logits((end - start + with_twin) * kVocab);
    const std::vector<Drawn> drawn = executor.run(model.pool, step, logits.data());
    const auto own_end = logits.begin() + (end - start) * kVocab;
    require(std::equal(own_end, logits.end(), own_end - kVocab), "the twin's logits differ");
    result.logits.insert(result.logits.end(), logits.begin(), own_end);
    result.drawn.insert(result.drawn.end(), drawn.begin(), drawn.begin() + (end - start));
  }
  return result;
}

uint64_t digest(const Result& result) {
  uint64_t hash = 0;
  const auto add = [&](uint32_t word) { hash = (std::rotl(hash, 5) ^ word) * 0x9e3779b97f4a7c15; };
  for (const float logit : result.logits) add(std::bit_cast<uint32_t>(logit));
  for (const Drawn& drawn : result.drawn) {
    add(drawn.token);
    add(std::bit_cast<uint32_t>(drawn.logprob));
  }
  return hash;
}

double relative_error(const std::vector<float>& actual, const Values& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  return std::sqrt(error / size);
}

// Random blocks of an imported format, times rows that are the first of those same weights.
class ImportedFixture {
 public:
  static constexpr int kOutputs = 100, kInputs = 768, kRows = kLeastPairedRows + 3;

  ImportedFixture(const std::string& path, Format format)
      : format_(format),
        matrix_{"blocks", path,   0, kFormats[int(kFormats[int(format)].plain)].name,
                kOutputs, kInputs} {
    const size_t block_bytes = stored_block_bytes(format);
    const int block_size = kFormats[int(format)].block_size;
    std::ofstream file(path, std::ios::binary);
    std::vector<uint8_t> block(block_bytes), strip(kFormats[int(format)].block_bytes);
    for (int count = 0; count < kOutputs * kInputs / block_size;) {
      for (uint8_t& byte : block) byte = next_random(256);
      if (format == Format::kMxfp4) block[0] = 120 + block[0] % 8;
      if (!repack_rows(format, block.data(), 1, block_size, strip.data(), 0)) continue;
      file.write(reinterpret_cast<const char*>(block.data()), block_bytes);
      ++count;
    }
  }

  // `rows_at_once` is 1 for GEMV. If `expected` is not null, it receives the plain product.
  Result run(const Kernels& kernels, int threads, int rows_at_once, Values* expected) const {
    Model model{kernels, threads, {kInputs, kLanes}};
    record(model);
    Executor executor(kernels, threads, model.matrices, model.program, kOutputs, 2);
    Result result{std::vector<float>(kRows * kOutputs), {}};
    for (int start = 0; start < kRows; start += rows_at_once) {
      Chunk chunk{start, start + rows_at_once, 0, start, {}, {Table{0, 1}}, {}};
      for (int at = chunk.start; at < chunk.end; ++at) {
        chunk.tokens.push_back(at);
        chunk.draws.push_back({at, std::make_shared<Sampling>(), 0, {}, {}, {}});
      }
      executor.run(model.pool, {{chunk}, {}}, &result.logits[start * kOutputs]);
    }
    if (!expected) return result;
    std::vector<std::array<float, kInputs>> rows(kOutputs);
    for (int i = 0; i < kOutputs; ++i) model.matrices[0].read_row(kernels, i, rows[i].data());
    for (int row = 0; row < kRows; ++row) {
      for (const auto& weights : rows) {
        expected->push_back(
            std::inner_product(weights.begin(), weights.end(), rows[row].begin(), 0.0));
      }
    }
    return result;
  }

  // The greedy draws of one stream, for long enough that a screen is copied and then used.
  std::vector<int> greedy_tokens(const Kernels& kernels, bool is_screened) const {
    Model model{kernels, 1, {kInputs, kLanes}};
    record(model);
    if (is_screened) model.program.ops.back().fields["screen"] = "INT4";
    Executor executor(kernels, 1, model.matrices, model.program, kOutputs, 2);
    std::vector<int> tokens;
    for (int token = 0; token < kRows; ++token) {
      Chunk chunk{0, 1, 0, 0, {token}, {Table{0, 1}}, {}};
      chunk.draws.push_back({0, std::make_shared<Sampling>(), 0, {}, {}, {}});
      tokens.push_back(executor.run(model.pool, {{chunk}, {}})[0].token);
    }
    return tokens;
  }

 private:
  void record(Model& model) const {
    const double matrix = model.pack({{matrix_}, false, {{0, format_}}, false});
    model.add("Embed", {{"out", {0, kInputs}}}, {{"table", matrix}});
    model.add("CacheKv", {{"k", {1, kLanes}}, {"v", {1, kLanes}}}, {{"head_size", double(kLanes)}});
    model.add("Logits", {{"x", {0, kInputs}}}, {{"head", matrix}});
  }

  Format format_;
  StoredMatrix matrix_;
};

// A tower's attention for one head, `at_once` queries at a time. The last tract is partly filled.
struct TowerFixture {
  static constexpr int kSize = 26, kLength = 2 * kTractSize + 7;
  std::vector<float> q, k, v;

  TowerFixture() {
    for (std::vector<float>* each : {&q, &k, &v}) {
      for (int i = 0; i < kLength * kSize; ++i) each->push_back(next_random(4001) / 1000.f - 2);
    }
  }

  Result run(const Kernels& kernels, int at_once) const {
    std::vector<uint8_t> tracts(divide_up(kLength, kTractSize) * tract_bytes(kSize));
    for (int first = 0; first < kLength; first += kTractSize) {
      kernels.write_tract({&k[first * kSize], &v[first * kSize], kSize, kSize,
                           std::min(kTractSize, kLength - first), kSize},
                          &tracts[first / kTractSize * tract_bytes(kSize)]);
    }
    Result result{std::vector<float>(q.size()), {}};
    const auto scratch = std::make_unique<AttentionScratch>();
    for (int first = 0; first < kLength; first += at_once) {
      kernels.attend_unmasked({&q[first * kSize], &result.logits[first * kSize], kSize, kSize,
                               std::min(at_once, kLength - first), tracts.data(),
                               tract_bytes(kSize), kLength, kSize, kScale},
                              *scratch);
    }
    return result;
  }

  Values plain() const {
    Values out(q.size());
    for (int row = 0; row < kLength; ++row) {
      const float* query = &q[row * kSize];
      double total = 0;
      for (int at = 0; at < kLength; ++at) {
        const double weight =
            std::exp(kScale * std::inner_product(query, query + kSize, &k[at * kSize], 0.0));
        total += weight;
        for (int d = 0; d < kSize; ++d) out[row * kSize + d] += weight * v[at * kSize + d];
      }
      for (int d = 0; d < kSize; ++d) out[row * kSize + d] /= total;
    }
    return out;
  }
};

}  // namespace

int main(int argc, char** argv) {
  require(argc == 2 || argc == 3, "usage: selftest SCRATCH_FILE [TARGET]");
  const std::vector<const Kernels*> targets =
      argc == 3 ? std::vector{&kernels_named(argv[2])} : supported_kernels();
  const Fixture fixture(argv[1]);
  const Values expected = plain_logits(fixture);
  const FloatMode mode;
  int failures = 0;
  const auto report = [&](const Kernels& kernels, const char* name, const Result& whole,
                          const Result& pieces, const Values& expected, double tolerance) {
    const double error = relative_error(whole.logits, expected);
    const bool passed = error < tolerance && digest(whole) == digest(pieces);
    std::printf("%s %s %016llx %.5f %s\n", kernels.name, name,
                static_cast<unsigned long long>(digest(whole)), error, passed ? "ok" : "FAILED");
    failures += !passed;
  };

  for (int index = 0; index < kNumFormats; ++index) {
    const Format format = Format(index);
    if (kFormats[index].rows == RowType::kBytes) {
      const ImportedFixture imported(std::string(argv[1]) + ".blocks", format);
      for (const Kernels* kernels : targets) {
        Values product;
        const Result whole = imported.run(*kernels, 1, imported.kRows, &product);
        for (const int at_once : {1, 3}) {
          report(*kernels, kFormats[index].name, whole, imported.run(*kernels, 3, at_once, nullptr),
                 product, 0.01);
        }
        if (kFormats[index].plain == Format::kQ8_0 || kFormats[index].plain == Format::kQ6K) {
          require(imported.greedy_tokens(*kernels, true) == imported.greedy_tokens(*kernels, false),
                  "a screen changed a draw");
        }
      }
      continue;
    }
    // One rounding errs by about 2^-13 in int16, 1/170 in int8 and 1/14 in int4, and a
    // pass has a dozen of them.
    const double tolerance = kFormats[index].rows != RowType::kRotatedBytes ? 0.001
                             : format == Format::kInt8                      ? 0.04
                             : format == Format::kInt8Narrow                ? 0.06
                             : format == Format::kInt6                      ? 0.15
                                                                            : 0.3;
    for (const Kernels* kernels : targets) {
      const Result whole = run(fixture, *kernels, format, 1, false, [](int) { return kTokens; });
      const Result pieces =
          run(fixture, *kernels, format, 3, true, [](int index) { return index % 14 + 1; });
      report(*kernels, kFormats[index].name, whole, pieces, expected, tolerance);
    }
  }
  const TowerFixture tower;
  for (const Kernels* kernels : targets) {
    report(*kernels, "tower", tower.run(*kernels, 64), tower.run(*kernels, 5), tower.plain(),
           0.001);
  }
  return failures > 0;
}
