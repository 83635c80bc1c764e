// Rotary position embedding (RoPE) of queries and keys, in place.
#include "ops/op.h"
#include "runtime/scalar_math.h"

namespace tokenmill {
namespace {

// The cosines, then the sines, of each row. Layers with the same rope share them. They are
// computed for each pass, since a table for a long context would take tens of megabytes.
struct Angles {
  std::vector<float> values;
  uint64_t rows_version = 0;
};

class Rotate : public RowOp {
 public:
  Rotate(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        q_(context.columns(record, "q")),
        k_(record.has("k.width") ? context.columns(record, "k") : View{}),
        head_size_(record.integer("head_size")),
        frequencies_(record.vector("rope.frequencies")),
        axes_(record.has("rope.axes") ? record.vector("rope.axes")
                                      : std::vector<float>(frequencies_.size())),
        num_parts_(record.has("rope.num_parts") ? record.integer("rope.num_parts") : 1),
        magnitude_(record.number("rope.magnitude")),
        interleaved_(record.has("rope.interleaved") && record.flag("rope.interleaved")),
        query_gain_(record.has("rope.query_scale.gain") ? record.number("rope.query_scale.gain")
                                                        : 0),
        query_period_(query_gain_ != 0 ? record.integer("rope.query_scale.period") : 1) {
    require(query_period_ > 0, "the period of a query scale must be positive");
    require(head_size_ > 0 && q_.width % head_size_ == 0 && k_.width % head_size_ == 0 &&
                2 * frequencies_.size() <= size_t(head_size_),
            "the rotary frequencies do not fit a head");
    const auto is_axis = [](float axis) { return axis == 0 || axis == 1 || axis == 2; };
    require(axes_.size() == frequencies_.size() && std::ranges::all_of(axes_, is_axis) &&
                num_parts_ > 0 && frequencies_.size() % num_parts_ == 0,
            "the rotary frequencies do not fit their axes or parts");
    require(!interleaved_ || head_size_ <= kMaxHeadSize, "an interleaved head is too wide");
    std::vector<float> key = frequencies_;
    key.insert(key.end(), axes_.begin(), axes_.end());
    key.push_back(magnitude_);
    angles_ = &context.shared<Angles>(key);
  }

  void run(Pass& pass) override {
    computes_angles_ = std::exchange(angles_->rows_version, pass.rows_version) != pass.rows_version;
    if (computes_angles_) angles_->values.resize(pass.rows.size() * 2 * frequencies_.size());
    RowOp::run(pass);
  }

 private:
  void run_row(const Pass& pass, int row, int) override {
    const int pairs = int(frequencies_.size());
    float *cosines = angles_->values.data() + row * 2 * pairs, *sines = cosines + pairs;
    if (computes_angles_) compute_angles(pass.rows[row], cosines, sines);
    for (const View& heads : {q_, k_}) {
      if (interleaved_) separate_pairs(heads.row(row), heads.width);
      for (int first = 0, each = pairs / num_parts_; heads.width && first < pairs; first += each) {
        kernels_.rotate(heads.row(row) + 2 * first, heads.width / head_size_, head_size_,
                        cosines + first, sines + first, each);
      }
    }
    if (query_gain_ != 0) scale_queries(pass.rows[row].position, q_.row(row));
  }

  void separate_pairs(float* heads, int width) const {
    const size_t pairs = frequencies_.size();
    for (float* head = heads; head < heads + width; head += head_size_) {
      float seconds[kMaxHeadSize / 2];
      for (size_t i = 0; i < pairs; ++i) {
        seconds[i] = head[2 * i + 1];
        head[i] = head[2 * i];
      }
      std::copy_n(seconds, pairs, head + pairs);
    }
  }

  void scale_queries(int position, float* q) const {
    if (position < query_period_) return;
    const float scale = float(1 + query_gain_ * logarithm(1 + position / query_period_));
    kernels_.elementwise({.scale = scale}, q, q_.width, q);
  }

  void compute_angles(const Row& row, float* cosines, float* sines) const {
    for (size_t i = 0; i < frequencies_.size(); ++i) {
      const int position = row.rope_position[int(axes_[i])];
      // The product is rounded to fp32, as it was when the model was trained.
      const auto [sine, cosine] = sine_cosine(float(position) * frequencies_[i]);
      cosines[i] = float(cosine) * magnitude_;
      sines[i] = float(sine) * magnitude_;
    }
  }

  const Kernels& kernels_;
  View q_, k_;  // Without keys, k_ has no columns.
  int head_size_;
  std::vector<float> frequencies_, axes_;
  int num_parts_;
  float magnitude_;
  bool interleaved_;
  float query_gain_;
  int query_period_;
  Angles* angles_;
  bool computes_angles_ = false;  // In this pass.
};

const RegisterOp<Rotate> kRotateOp("Rotate");

}  // namespace
}  // namespace tokenmill
