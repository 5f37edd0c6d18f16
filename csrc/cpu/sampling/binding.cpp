// Reads the rows of oslo/kernels/sampling_row.py, and checks whatever decides which memory is read.
#include "../../common/binding.h"

#include <pybind11/stl.h>

#include "sampling.h"
#include "twister.h"

namespace oslo::sampling {
namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("Sampling needs ") + what + ".");
}

// While `held` has a buffer, Python cannot move it.
template <class T>
std::pair<const T*, int64_t> items_of(py::handle buffer, std::vector<py::buffer_info>& held) {
  const py::buffer_info& info = held.emplace_back(buffer.cast<py::buffer>().request());
  const bool is_dense = info.ndim == 1 && (info.size < 2 || info.strides[0] == sizeof(T));
  require(is_dense && info.itemsize == sizeof(T), "a row's tokens in int64 and its mask in bytes, without gaps");
  return {static_cast<const T*>(info.ptr), info.size};
}

Settings settings_of(py::handle row, int64_t vocabulary, std::vector<py::buffer_info>& held) {
  Settings settings{};
  const py::object warping = row.attr("warping");
  settings.temperature = warping.attr("temperature").cast<double>();
  settings.top_k = std::min<double>(warping.attr("top_k").cast<double>(), vocabulary);
  settings.top_p = warping.attr("top_p").cast<double>();
  settings.min_p = warping.attr("min_p").cast<double>();
  require(settings.temperature >= 0 && settings.top_p >= 0, "a temperature and a top_p of zero or more");
  settings.repetition_penalty = row.attr("repetition_penalty").cast<double>();
  settings.presence_penalty = row.attr("presence_penalty").cast<double>();
  settings.frequency_penalty = row.attr("frequency_penalty").cast<double>();
  settings.uniform = row.attr("uniform").cast<double>();
  settings.wants_logprob = row.attr("wants_logprob").cast<bool>();
  for (const auto [token, bias] : py::dict(row.attr("logit_bias")))
    settings.biases.emplace_back(token.cast<int64_t>(), bias.cast<double>());
  if (settings.repetition_penalty != 1 || settings.presence_penalty || settings.frequency_penalty) {
    std::tie(settings.tokens, settings.token_count) = items_of<int64_t>(row.attr("tokens"), held);
    settings.answer_start = std::clamp<int64_t>(row.attr("answer_start").cast<int64_t>(), 0, settings.token_count);
  }
  if (const py::object allowed = row.attr("allowed"); !allowed.is_none()) {
    const auto [bytes, count] = items_of<uint8_t>(allowed, held);
    require(count >= vocabulary, "a mask with a byte for each token");
    settings.allowed = bytes;
  }
  return settings;
}

bool has_states(const View& view, int64_t count) {
  return view && view.dtype == Dtype::kUInt8 && view.rows == count && view.cols == Twister::kStateBytes;
}

// `channel` is the address of a `Channel`, which may be another build's, or zero.
py::list sample_rows(View logits, const py::sequence& rows, View starts, int64_t first_token, int64_t vocabulary,
                     int rank, uintptr_t channel, bool knows_tie_order) {
  require(logits.rows == int64_t(rows.size()) && first_token + logits.cols <= vocabulary, "logits for each row");
  std::vector<py::buffer_info> held;
  std::vector<Settings> settings;
  for (const py::object row : rows) {
    Settings own = settings_of(row, vocabulary, held);
    if (own.temperature > 0 && !row.attr("generator").is_none()) {
      require(has_states(starts, logits.rows), "the state of each row's generator");
      own.generator_state = starts.row<uint8_t>(settings.size());
      own.knows_tie_order = knows_tie_order;
    }
    settings.push_back(std::move(own));
  }
  std::vector<Draw> draws;
  {
    py::gil_scoped_release unlocked;
    draws = sample(logits, settings, {first_token, vocabulary, rank, reinterpret_cast<Channel*>(channel)});
  }
  py::list results;
  for (const Draw& draw : draws) results.append(py::make_tuple(draw.token, draw.logprob));
  return results;
}

void checked_reserve_noise(const std::vector<View>& states, const std::vector<int>& owners, View starts,
                           int64_t vocabulary) {
  for (const View& state : states) require(has_states(state, 1), "the states of torch's generators for CPUs");
  require(has_states(starts, owners.size()), "room for a state for each row");
  reserve_noise(states, owners, starts, vocabulary);
}

}  // namespace

void bind(py::module_& m) {
  m.def("sample", sample_rows);
  m.def("reserve_noise", checked_reserve_noise);
}

}  // namespace oslo::sampling
