#include "python/records.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cfloat>
#include <unordered_map>

#include "runtime/check.h"

namespace tokenmill {
namespace {

namespace nb = nanobind;

// Looks a name up through an interned string, which each use of the macro makes only once.
#define ATTRIBUTE(object, name)                                      \
  [&] {                                                              \
    static const nb::handle key = PyUnicode_InternFromString(#name); \
    return nb::getattr(object, key);                                 \
  }()
#define READ(target, object, name) convert(ATTRIBUTE(object, name), target.name, #name)

template <class T>
void convert(nb::handle value, T& out, const char* name) {
  if (!nb::try_cast(value, out))
    throw std::invalid_argument(std::string(name) + " has a wrong type or size");
}

// nanobind does not check all of its own allocations, and a failed one must be a MemoryError.
nb::object checked(PyObject* made) {
  if (!made) nb::raise_python_error();
  return nb::steal(made);
}

// Python's floats reach further than ours. NaN passes through, to be refused later.
float narrow(double value, float low) { return float(std::clamp<double>(value, low, FLT_MAX)); }

std::shared_ptr<const Sampling> read_sampling(nb::handle from) {
  Sampling sampling;
  READ(sampling, from, temperature);
  READ(sampling, from, top_p);
  READ(sampling, from, min_p);
  READ(sampling, from, frequency_penalty);
  READ(sampling, from, presence_penalty);
  READ(sampling, from, penalty_window);
  READ(sampling, from, allowed_token_ids);
  READ(sampling, from, num_logprobs);
  READ(sampling, from, logprob_token_ids);
  READ(sampling, from, ruled_out);
  READ(sampling, from, timestamps_from);
  READ(sampling, from, aligned_positions);
  struct {
    double top_k, repetition_penalty;
    std::vector<std::pair<int, double>> logit_bias;
    std::string logprobs_mode;
  } wide;
  READ(wide, from, top_k);
  READ(wide, from, repetition_penalty);
  READ(wide, from, logit_bias);
  READ(wide, from, logprobs_mode);
  sampling.top_k = wide.top_k >= 0 ? int(std::min(wide.top_k, 1e9)) : -1;
  sampling.repetition_penalty =
      wide.repetition_penalty > 0 ? narrow(wide.repetition_penalty, FLT_MIN) : 0;
  for (const auto& [token, bias] : wide.logit_bias)
    sampling.logit_bias.emplace_back(token, narrow(bias, -FLT_MAX));
  sampling.report_processed = wide.logprobs_mode.starts_with("processed_");
  sampling.report_logits = wide.logprobs_mode.ends_with("_logits");
  return std::make_shared<Sampling>(std::move(sampling));
}

// The choices of a request share one Sampling, which can be large, so a step reads each once.
using Samplings =
    std::unordered_map<PyObject*, std::pair<nb::object, std::shared_ptr<const Sampling>>>;

std::vector<Draw> read_draws(nb::handle draws, Samplings& samplings) {
  std::vector<Draw> result;
  for (const nb::handle from : draws) {
    Draw draw;
    READ(draw, from, position);
    READ(draw, from, seed);
    READ(draw, from, banned);
    READ(draw, from, given);
    if (const nb::object mask = ATTRIBUTE(from, mask); !mask.is_none()) {
      nb::bytes bytes;
      convert(mask, bytes, "mask");
      draw.mask.emplace(bytes.c_str(), bytes.size());
    }
    const nb::object sampling = ATTRIBUTE(from, sampling);
    auto& known = samplings[sampling.ptr()];
    if (!known.second) known = {sampling, read_sampling(sampling)};
    draw.sampling = known.second;
    result.push_back(std::move(draw));
  }
  return result;
}

// The engine's tables are arrays, which are copied whole. A list costs far more for each block.
Table read_table(nb::handle from) {
  Table table;
  if (!PyObject_CheckBuffer(from.ptr())) {
    convert(from, table, "a table of blocks");
    return table;
  }
  Py_buffer view;
  if (PyObject_GetBuffer(from.ptr(), &view, PyBUF_FORMAT | PyBUF_ND)) nb::raise_python_error();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  require(view.format == std::string_view("i"), "a table of blocks has a wrong type");
  const auto* blocks = static_cast<const int32_t*>(view.buf);
  table.assign(blocks, blocks + view.len / sizeof(int32_t));
  return table;
}

// The object must keep its memory for as long as the result is used.
std::span<uint8_t> read_memory(nb::handle from, int flags) {
  Py_buffer view;
  if (PyObject_GetBuffer(from.ptr(), &view, flags)) nb::raise_python_error();
  const std::span<uint8_t> bytes(static_cast<uint8_t*>(view.buf), view.len);
  PyBuffer_Release(&view);
  require(uintptr_t(bytes.data()) % sizeof(float) == 0, "an array is not aligned");
  return bytes;
}

Span read_span(nb::handle from, nb::handle encoded) {
  Span span;
  READ(span, from, start);
  READ(span, from, end);
  READ(span, from, columns);
  READ(span, from, both_ways);
  span.encoded = read_memory(encoded, PyBUF_SIMPLE);
  return span;
}

Chunk read_chunk(nb::handle from, Samplings& samplings) {
  Chunk chunk;
  READ(chunk, from, start);
  READ(chunk, from, end);
  READ(chunk, from, num_prompt_tokens);
  for (const nb::handle table : ATTRIBUTE(from, tables)) chunk.tables.push_back(read_table(table));
  if (const nb::object start = ATTRIBUTE(from, pair_start); !start.is_none()) {
    convert(start, chunk.pair_start, "pair_start");
  }
  if (const nb::object adapter = ATTRIBUTE(from, adapter); !adapter.is_none()) {
    AdapterHandle handle;
    convert(ATTRIBUTE(adapter, weights), handle, "adapter");
    chunk.adapter = handle.adapter;
  }
  for (const nb::handle pair : ATTRIBUTE(from, spans))
    chunk.spans.push_back(read_span(pair[0], pair[1]));
  READ(chunk, from, rope_shift);
  if (const nb::object kept = ATTRIBUTE(from, kept); !kept.is_none()) {
    chunk.kept = read_memory(kept, PyBUF_WRITABLE);
  }
  if (const nb::object hidden = ATTRIBUTE(from, hidden); !hidden.is_none()) {
    chunk.hidden = read_memory(hidden, PyBUF_SIMPLE);
    READ(chunk, from, vocabulary);
  }
  chunk.state_from = read_table(ATTRIBUTE(from, state_from));
  for (const nb::handle save : ATTRIBUTE(from, saves)) {
    Save& own = chunk.saves.emplace_back(0, read_table(save[1]));
    convert(save[0], own.first, "a save's position");
  }
  chunk.draws = read_draws(ATTRIBUTE(from, draws), samplings);
  const bool needs_history = std::ranges::any_of(
      chunk.draws, [](const Draw& draw) { return draw.sampling->has_penalties(); });
  chunk.tokens_from = needs_history ? 0 : chunk.start;
  const nb::object tokens = ATTRIBUTE(from, tokens);
  convert(checked(PySequence_GetSlice(tokens.ptr(), chunk.tokens_from, chunk.end)), chunk.tokens,
          "tokens");
  return chunk;
}

std::string read_path(nb::handle from) {
  PyObject* bytes;
  if (!PyUnicode_FSConverter(ATTRIBUTE(from, path).ptr(), &bytes)) nb::raise_python_error();
  return nb::steal<nb::bytes>(bytes).c_str();
}

StoredMatrix read_matrix(nb::handle from) {
  StoredMatrix matrix;
  matrix.path = read_path(from);
  READ(matrix, from, name);
  READ(matrix, from, offset);
  READ(matrix, from, dtype);
  READ(matrix, from, outputs);
  READ(matrix, from, inputs);
  READ(matrix, from, transposed);
  READ(matrix, from, interleaved_heads);
  const auto order = nb::cast<nb::bytes>(ATTRIBUTE(from, order));
  const auto* rows = static_cast<const int32_t*>(order.data());
  matrix.order.assign(rows, rows + order.size() / sizeof(int32_t));
  if (const nb::object table = ATTRIBUTE(from, scales); !table.is_none()) {
    StoredScales& scales = matrix.scales.emplace();
    scales.path = read_path(table);
    READ(scales, table, offset);
    READ(scales, table, dtype);
    READ(scales, table, rows);
    READ(scales, table, columns);
  }
  return matrix;
}

template <class Item, class Write>
nb::object write_list(const std::vector<Item>& items, const Write& write) {
  nb::object list = checked(PyList_New(items.size()));
  for (size_t i = 0; i < items.size(); ++i) {
    PyList_SET_ITEM(list.ptr(), i, checked(write(items[i])).release().ptr());
  }
  return list;
}

}  // namespace

Step read_step(nb::handle from) {
  Step step;
  Samplings samplings;
  READ(step, from, copies);
  for (const nb::handle chunk : ATTRIBUTE(from, chunks))
    step.chunks.push_back(read_chunk(chunk, samplings));
  return step;
}

TowerPiece read_piece(nb::handle from) {
  TowerPiece piece;
  READ(piece, from, first_op);
  READ(piece, from, end_op);
  READ(piece, from, start);
  READ(piece, from, end);
  READ(piece, from, num_positions);
  for (const nb::handle sheet : ATTRIBUTE(from, sheets))
    piece.sheets.push_back(read_memory(sheet, PyBUF_WRITABLE));
  if (const nb::object places = ATTRIBUTE(from, places); !places.is_none()) {
    const std::span<uint8_t> bytes = read_memory(places, PyBUF_SIMPLE);
    piece.places = {reinterpret_cast<int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t)};
  }
  return piece;
}

Packing read_packing(nb::handle from) {
  Packing packing;
  READ(packing, from, gated);
  READ(packing, from, balanced);
  READ(packing, from, num_experts);
  READ(packing, from, separate_inputs);
  for (const nb::handle part : ATTRIBUTE(from, parts)) {
    const StoredMatrix first = read_matrix(part);
    int count;
    convert(ATTRIBUTE(part, count), count, "count");
    require(count > 0 && count <= kMaxExperts, "a tensor stacks too few or too many matrices");
    for (int index = 0; index < count; ++index)
      packing.parts.push_back(stacked_matrix(first, index));
  }
  std::vector<std::pair<int, std::string>> bands;
  convert(ATTRIBUTE(from, bands), bands, "bands");
  for (const auto& [first, name] : bands) packing.bands.emplace_back(first, format_named(name));
  return packing;
}

nb::object write_results(const std::vector<Drawn>& results) {
  return write_list(results, [](const Drawn& drawn) {
    const nb::object top = write_list(drawn.top, [](const auto& entry) {
      const auto [token, logprob, rank] = entry;
      return Py_BuildValue("(idi)", token, double(logprob), rank);
    });
    const char* vector =
        drawn.vector.empty() ? "" : reinterpret_cast<const char*>(&drawn.vector[0]);
    const nb::object bytes = checked(PyBytes_FromStringAndSize(vector, 4 * drawn.vector.size()));
    return Py_BuildValue("(idiOO)", drawn.token, double(drawn.logprob), drawn.rank, top.ptr(),
                         bytes.ptr());
  });
}

}  // namespace tokenmill
