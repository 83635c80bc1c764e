// A tower's attention with relative positions. Keys, values and distances lie as fp32 strips, so
// the matmul's kernel computes all three products.
//
// Order, for one query: a score is the sum over the key plus the sum over the distance's key. The
// softmax takes the whole row at once, and values are summed by ascending position.
#include <limits>

#include "ops/matmul.h"
#include "ops/op.h"
#include "runtime/scalar_math.h"

namespace tokenmill {
namespace {

// For each head, the keys as [position / 32][head size][32], then the values as
// [head size / 32][position][32]. Positions are padded to whole strips, with zeros.
struct StripSheet {
  int number, head_size;

  explicit StripSheet(const Record& record)
      : number(record.integer("sheet")), head_size(record.integer("head_size")) {
    require(head_size > 0 && head_size <= kMaxHeadSize && head_size % kStripWidth == 0,
            "the head size must be a multiple of 32, up to 512");
  }

  static int length(const Pass& pass) { return round_up(pass.num_positions, kStripWidth); }

  float* keys(const Pass& pass, int head) const {
    const size_t head_floats = size_t(2) * length(pass) * head_size;
    const Sheet sheet = pass.sheet(number);
    require((head + 1) * head_floats * sizeof(float) <= sheet.size(), "a sheet is too short");
    return reinterpret_cast<float*>(sheet.data()) + head * head_floats;
  }

  float* values(const Pass& pass, int head) const {
    return keys(pass, head) + size_t(length(pass)) * head_size;
  }

  void put_key(float* strips, int position, const float* key) const {
    float* to = strips + size_t(position / kStripWidth) * head_size * kStripWidth;
    for (int d = 0; d < head_size; ++d) to[d * kStripWidth + position % kStripWidth] = key[d];
  }
};

class WriteStrips : public Op {
 public:
  WriteStrips(const Record& record, OpContext& context)
      : k_(context.columns(record, "k")), v_(context.columns(record, "v")), sheet_(record) {
    require(k_.width % sheet_.head_size == 0 && v_.width == k_.width,
            "keys and values do not fit together");
  }

  void run(Pass& pass) override {
    static constexpr float kZeros[kMaxHeadSize] = {};
    const int start = pass.rows[0].position, count = pass.num_rows(), size = sheet_.head_size;
    const int length = StripSheet::length(pass);
    const int end = start + count == pass.num_positions ? length : start + count;
    pass.pool->run(k_.width / size, [&](int head, int) {
      float *keys = sheet_.keys(pass, head), *values = sheet_.values(pass, head);
      for (int position = start, row = 0; position < end; ++position, ++row) {
        sheet_.put_key(keys, position, row < count ? k_.row(row) + head * size : kZeros);
        const float* value = row < count ? v_.row(row) + head * size : kZeros;
        for (int d = 0; d < size; d += kStripWidth) {
          std::copy_n(value + d, kStripWidth, values + size_t(d) * length + position * kStripWidth);
        }
      }
    });
  }

 private:
  View k_, v_;
  StripSheet sheet_;
};

// What layers share, if they have one width and one reach.
struct RelativeScratch {
  Arena memory;
  View sinusoids{}, projected{}, scores{}, by_distance{}, tiles{};
};

class RelativeAttention : public Op {
 public:
  RelativeAttention(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        matmul_(context.shared<Matmul>()),
        matrix_(context.matrix(record, "distances")),
        q_(context.columns(record, "q")),
        out_(context.columns(record, "out")),
        sheet_(record),
        key_bias_(record.vector("key_bias")),
        distance_bias_(record.vector("distance_bias")),
        scale_(record.number("scale")),
        most_positions_(record.integer("most_positions")),
        scratch_(context.shared<RelativeScratch>({float(q_.width), float(most_positions_)})) {
    const int width = q_.width;
    require(width % sheet_.head_size == 0 && out_.width == width && !matrix_.gated() &&
                matrix_.inputs() == width && matrix_.outputs() == width &&
                key_bias_.size() == size_t(width) && distance_bias_.size() == size_t(width) &&
                scale_ > 0 && most_positions_ > 0 && most_positions_ <= 1 << 16,
            "queries, keys and distances do not fit together");
    num_distances_ = round_up(2 * most_positions_ - 1, kStripWidth);
    table_ = Mapping(size_t(num_distances_) * width * sizeof(float));
    if (!scratch_.sinusoids.data) make_scratch(record.vector("frequencies"), context.num_workers);
  }

  void run(Pass& pass) override {
    require(pass.num_positions <= most_positions_, "a sound has too many positions");
    if (!has_table_) fill_table(pass);
    const int per_head = divide_up(pass.num_rows(), kTaskRows);
    pass.pool->run(per_head * q_.width / sheet_.head_size, [&](int task, int worker) {
      const int row = task % per_head * kTaskRows;
      attend(pass, task / per_head, row, std::min(kTaskRows, pass.num_rows() - row), worker);
    });
  }

 private:
  static constexpr int kTaskRows = 24;

  // Entry e is for a query that lies most_positions - 1 - e after its key.
  void make_scratch(const std::vector<float>& frequencies, int num_workers) {
    require(2 * frequencies.size() == size_t(q_.width), "the frequencies do not fit the queries");
    Arena& memory = scratch_.memory;
    scratch_.sinusoids = allocate_rows(memory, num_distances_, q_.width);
    scratch_.projected = allocate_rows(memory, num_distances_, q_.width);
    scratch_.scores = allocate_rows(memory, num_workers * kTaskRows, most_positions_);
    scratch_.by_distance = allocate_rows(memory, num_workers * kTaskRows, num_distances_);
    const int deepest = std::max(round_up(most_positions_, kStripWidth), kMaxHeadSize);
    scratch_.tiles = allocate_rows(memory, num_workers, kTaskRows * deepest);
    for (int entry = 0; entry < num_distances_; ++entry) {
      float* out = scratch_.sinusoids.row(entry);
      for (const float frequency : frequencies) {
        const auto [sine, cosine] = sine_cosine(float(most_positions_ - 1 - entry) * frequency);
        *out++ = float(sine);
        *out++ = float(cosine);
      }
    }
  }

  // The keys of distances depend on no sound, so the first one computes them for all.
  void fill_table(Pass& pass) {
    const View& projected = scratch_.projected;
    matmul_.run(kernels_, pass, matmul_items(matrix_, scratch_.sinusoids, projected, {}),
                num_distances_);
    pass.pool->run(q_.width / sheet_.head_size, [&](int head, int) {
      for (int entry = 0; entry < num_distances_; ++entry) {
        sheet_.put_key(table_of(head), entry, projected.row(entry) + head * sheet_.head_size);
      }
    });
    has_table_ = true;
  }

  float* table_of(int head) const {
    return table_.data<float>() + size_t(head) * num_distances_ * sheet_.head_size;
  }

  void attend(const Pass& pass, int head, int first_row, int count, int worker) const {
    const int size = sheet_.head_size, length = pass.num_positions, column = head * size;
    const auto own = [&](const View& all, int width) {
      return View{all.row(worker * kTaskRows), all.stride, width};
    };
    float query[kMaxHeadSize];
    const auto biased = [&](const std::vector<float>& bias) {
      return [&, own_bias = &bias[column]](int row) {
        const float* q = q_.row(first_row + row) + column;
        for (int d = 0; d < size; ++d) query[d] = q[d] + own_bias[d];
        return query;
      };
    };
    const View scores = own(scratch_.scores, StripSheet::length(pass));
    multiply(biased(key_bias_), count, size, sheet_.keys(pass, head), scores, worker);

    const int entry = most_positions_ - 1 - pass.rows[first_row].position;  // Of its first key.
    const int lowest = (entry - count + 1) / kStripWidth * kStripWidth;
    const View by_distance =
        own(scratch_.by_distance, round_up(entry + length, kStripWidth) - lowest);
    const float* strips = table_of(head) + size_t(lowest) * size;
    multiply(biased(distance_bias_), count, size, strips, by_distance, worker);

    const auto weights = [&](int row) {
      constexpr float kLowest = -std::numeric_limits<float>::infinity();
      float* x = scores.row(row);
      const float* added = by_distance.row(row) + (entry - row - lowest);
      const int padded = round_up(length, kRunSize);
      for (int i = 0; i < length; ++i) x[i] += added[i];
      std::fill(x + length, x + padded, kLowest);
      kernels_.exponentiate(x, padded, x[kernels_.argmax(x, padded)], scale_, kLowest, 0, x);
      kernels_.elementwise({.scale = 1 / kernels_.sum_at_least(x, padded, 0)}, x, padded, x);
      return x;
    };
    const View out{out_.row(first_row) + column, out_.stride, size};
    multiply(weights, count, scores.width, sheet_.values(pass, head), out, worker);
  }

  // out = the rows that `make_row` gives, times as many strips as fill it.
  template <class MakeRow>
  void multiply(const MakeRow& make_row, int count, int depth, const float* strips, View out,
                int worker) const {
    auto* tiles = reinterpret_cast<uint8_t*>(scratch_.tiles.row(worker));
    const size_t row_bytes = depth * sizeof(float);
    const int height = std::min(kernels_.float_tile_height, count);
    for (int row = 0; row < count; ++row) {
      const int first = row / height * height;
      kernels_.prepare_row(kInfo<Format::kF32>, {.x = make_row(row),
                                                 .input_scales = nullptr,
                                                 .depth = depth,
                                                 .tile = tiles + first * row_bytes,
                                                 .row = row - first,
                                                 .height = std::min(height, count - first)});
    }
    kernels_.gemm({.format = Format::kF32,
                   .strips = reinterpret_cast<const uint8_t*>(strips),
                   .strip_bytes = row_bytes * kStripWidth,
                   .first_strip = 0,
                   .num_strips = out.width / kStripWidth,
                   .depth = depth,
                   .tiles = tiles,
                   .row_bytes = row_bytes,
                   .num_rows = count,
                   .tile_height = height,
                   .out = out.data,
                   .out_stride = out.stride,
                   .outputs = out.width,
                   .epilogue = {}});
  }

  const Kernels& kernels_;
  Matmul& matmul_;
  const PackedMatrix& matrix_;
  View q_, out_;
  StripSheet sheet_;
  std::vector<float> key_bias_, distance_bias_;
  float scale_;
  int most_positions_, num_distances_;
  RelativeScratch& scratch_;
  Mapping table_;
  bool has_table_ = false;
};

const RegisterOp<WriteStrips> kWriteStripsOp("WriteStrips");
const RegisterOp<RelativeAttention> kRelativeAttentionOp("RelativeAttention");

}  // namespace
}  // namespace tokenmill
