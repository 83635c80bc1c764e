// Attention within whole texts. Keys and values are scratch, which every layer uses in turn.
// They lie in a tower's tracts if every position sees all others plainly, and otherwise in blocks.
#include <numeric>

#include "ops/op.h"

namespace tokenmill {
namespace {

// Consecutive rows of one text.
struct Piece {
  int run, first_row, num_rows;
};

struct Scratch {
  Mapping workers, blocks;  // The blocks of one head lie together.
  std::vector<int32_t> ascending;
  std::vector<int> first_blocks;  // Of each run, and then the end.
  std::vector<Piece> pieces;
};

// Each head's bias for every distance that a text can have, so that a query reads one run of it.
class DistanceBias {
 public:
  void spread(const std::vector<float>& table, int num_heads, int max_length) {
    const int width = int(table.size()) / num_heads, reach = width / 2;
    require(table.size() % num_heads == 0 && width % 2 == 1,
            "each head must have a bias for as many distances ahead as behind");
    zero_ = max_length;
    stride_ = 2 * max_length + kBlockSize;
    values_.resize(num_heads * stride_);
    for (size_t at = 0; at < values_.size(); ++at) {
      const int distance = std::clamp(int(at % stride_) - zero_, -reach, reach);
      values_[at] = table[at / stride_ * width + reach + distance];
    }
  }

  // By the position of the key.
  const float* of(int head, int position) const {
    return &values_[head * stride_ + zero_ - position];
  }

 private:
  std::vector<float> values_;
  size_t stride_ = 0;
  int zero_ = 0;
};

class TextAttention : public Op {
 public:
  TextAttention(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        scratch_(context.shared<Scratch>()),
        q_(context.columns(record, "q")),
        k_(context.columns(record, "k")),
        v_(context.columns(record, "v")),
        out_(context.columns(record, "out")),
        head_size_(record.integer("head_size")),
        scale_(record.number("scale")),
        soft_cap_(record.has("soft_cap") ? record.number("soft_cap") : 0),
        before_(record.integer("before")),
        after_(record.integer("after")) {
    require(head_size_ > 0 && head_size_ % kLanes == 0 && head_size_ <= kMaxHeadSize,
            "the head size must be a multiple of 16, up to 512");
    require(k_.width % head_size_ == 0 && v_.width == k_.width && q_.width % k_.width == 0 &&
                out_.width == q_.width && q_.width / k_.width <= kMaxQueries,
            "queries, keys and values do not fit together");
    require(before_ >= 0 && after_ >= 0, "a position must see itself");
    if (record.has("distance_bias")) {
      const std::vector<float>& table = record.vector("distance_bias");
      std::vector<float> key = table;  // Layers usually have the same.
      key.push_back(float(q_.width / head_size_));
      bias_ = &context.shared<DistanceBias>(std::move(key));
      bias_->spread(table, q_.width / head_size_, context.pass_rows);
    }
    const int longest = record.integer("pass_rows");
    is_unmasked_ = std::min(before_, after_) >= longest && !soft_cap_ && !bias_ && scale_ > 0;
    context.limits.whole_texts = true;
    context.limits.num_positions = std::min(context.limits.num_positions, context.pass_rows);
    scratch_.workers.reserve(context.num_workers * sizeof(AttentionScratch));
  }

  void run(Pass& pass) override {
    arrange(pass);
    const int num_heads = k_.width / head_size_, num_pieces = int(scratch_.pieces.size());
    scratch_.blocks.reserve(num_heads * block_bytes() * scratch_.first_blocks.back());
    pass.pool->run(num_pieces * num_heads, [&](int task, int) {
      const Piece piece = scratch_.pieces[task / num_heads];
      if (is_unmasked_) return store_tract(pass, piece, task % num_heads);
      store(pass, piece, task % num_heads);
    });
    pass.lap(&OpSeconds::first);
    pass.pool->run(num_pieces * num_heads, [&](int task, int worker) {
      const Piece piece = scratch_.pieces[task / num_heads];
      if (is_unmasked_) return attend_unmasked(pass, piece, task % num_heads, worker);
      attend(pass, piece, task % num_heads, worker);
    });
  }

 private:
  // One more than a tower's. Many of BERT's heads give nearly all to a token of little value, so
  // that the small weights decide the result.
  static constexpr int kWeightBits = 14;

  int block_size() const { return is_unmasked_ ? kTractSize : kBlockSize; }
  size_t block_bytes() const {
    return is_unmasked_ ? tract_bytes(head_size_) : KvShape{1, head_size_}.head_bytes();
  }
  uint8_t* blocks_of(int head, int run) const {
    const size_t first = size_t(head) * scratch_.first_blocks.back() + scratch_.first_blocks[run];
    return scratch_.blocks.data() + first * block_bytes();
  }

  void arrange(const Pass& pass) {
    Scratch& s = scratch_;
    const int most_rows = is_unmasked_ ? kTractSize : kMaxQueries / (q_.width / k_.width);
    s.first_blocks.assign(1, 0);
    s.pieces.clear();
    for (const Run& run : pass.runs) {
      const int index = int(s.first_blocks.size()) - 1;
      s.first_blocks.push_back(s.first_blocks.back() + divide_up(run.num_rows, block_size()));
      for (int done = 0; done < run.num_rows; done += most_rows) {
        s.pieces.push_back({index, run.first_row + done, std::min(most_rows, run.num_rows - done)});
      }
    }
    s.ascending.resize(s.first_blocks.back() + 1);
    std::iota(s.ascending.begin(), s.ascending.end(), 0);
  }

  void store_tract(const Pass& pass, Piece piece, int head) const {
    const int tract = pass.rows[piece.first_row].position / kTractSize;
    kernels_.write_tract({.k = k_.row(piece.first_row) + head * head_size_,
                          .v = v_.row(piece.first_row) + head * head_size_,
                          .k_stride = k_.stride,
                          .v_stride = v_.stride,
                          .count = piece.num_rows,
                          .head_size = head_size_,
                          .weight_bits = kWeightBits},
                         blocks_of(head, piece.run) + tract * block_bytes());
  }

  void attend_unmasked(const Pass& pass, Piece piece, int head, int worker) const {
    const int sharing = q_.width / k_.width;
    for (int member = 0; member < sharing; ++member) {
      const int column = (head * sharing + member) * head_size_;
      kernels_.attend_unmasked({.q = q_.row(piece.first_row) + column,
                                .out = out_.row(piece.first_row) + column,
                                .q_stride = q_.stride,
                                .out_stride = out_.stride,
                                .num_queries = piece.num_rows,
                                .tracts = blocks_of(head, piece.run),
                                .tract_bytes = block_bytes(),
                                .num_positions = pass.runs[piece.run].num_rows,
                                .head_size = head_size_,
                                .scale = scale_,
                                .weight_bits = kWeightBits},
                               scratch_.workers.data<AttentionScratch>()[worker]);
    }
  }

  void store(const Pass& pass, Piece piece, int head) const {
    for (int row = piece.first_row; row < piece.first_row + piece.num_rows; ++row) {
      const int position = pass.rows[row].position, column = head * head_size_;
      kernels_.cache_head(k_.row(row) + column, v_.row(row) + column, head_size_,
                          blocks_of(head, piece.run) + position / kBlockSize * block_bytes(),
                          position % kBlockSize);
    }
  }

  void attend(const Pass& pass, Piece piece, int head, int worker) const {
    const int sharing = q_.width / k_.width, length = pass.runs[piece.run].num_rows;
    Query queries[kMaxQueries];
    int count = 0;
    for (int row = piece.first_row; row < piece.first_row + piece.num_rows; ++row) {
      const int position = pass.rows[row].position;
      for (int member = 0; member < sharing; ++member, ++count) {
        const int query_head = head * sharing + member, column = query_head * head_size_;
        queries[count] = {.q = q_.row(row) + column,
                          .out = out_.row(row) + column,
                          .blocks = scratch_.ascending.data(),
                          .begin = std::max(0, position - before_),
                          .end = position + 1 + std::min(after_, length - 1 - position),
                          .shared = count ? round_up(length, kBlockSize) : 0,
                          .bias = bias_ ? bias_->of(query_head, position) : nullptr};
      }
    }
    kernels_.attend({.queries = queries,
                     .num_queries = count,
                     .cache = blocks_of(head, piece.run),
                     .block_stride = block_bytes(),
                     .head_size = head_size_,
                     .scale = scale_,
                     .soft_cap = soft_cap_},
                    scratch_.workers.data<AttentionScratch>()[worker]);
  }

  const Kernels& kernels_;
  Scratch& scratch_;
  View q_, k_, v_, out_;
  int head_size_;
  float scale_, soft_cap_;
  int before_, after_;
  DistanceBias* bias_ = nullptr;
  bool is_unmasked_;
};

const RegisterOp<TextAttention> kTextAttentionOp("TextAttention");

}  // namespace
}  // namespace tokenmill
