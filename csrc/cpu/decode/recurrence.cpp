// A recurrent mixer: its layers, the convolution, the recurrence and the gated norm. The threads divide the channels,
// and then the heads of each request, whose rows update its states in turn.
#include <cmath>

#include "../matvec.h"
#include "pass.h"

// After the vectors that it is written in.
#include "../../common/formulas.h"

namespace oslo::decode {
namespace {

int64_t slot_of(const Call& call, int64_t row) { return call.flat ? FlatRows::at(call.flat->slots, row) : row; }

// The slot that gets a copy of the states after a row, or zero.
int64_t snapshot_of(const Call& call, int64_t row) { return call.flat ? FlatRows::at(call.flat->snapshots, row) : 0; }

float number_at(const View& parameter, int64_t place) { return load_parameter(parameter, place, 1)[0]; }
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }
float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Each row has the sections in their order. For a convolution alone, the first is the product of its two factors.
Rows sections_of(Pass& pass, const Recurrence& recurrence, const Input& input) {
  const int64_t rows = input.rows.count;
  const auto scaled = [&](Rows x, float factor) {
    return pass.by_row(rows, x.width, [&](int64_t row, float* out) { convert(x[row], x.width, out, factor); });
  };
  const Rows x = recurrence.input_scale == 1 ? input.rows : scaled(input.rows, recurrence.input_scale);
  std::vector<Rows> sources{
      pass.multiply(recurrence.inputs.data(), recurrence.inputs.size(), {x, input.adapters})};

  if (!recurrence.later.empty()) {
    int64_t column = sources[0].width;
    for (const Linear& layer : recurrence.later) column -= layer.inputs();
    std::deque<Input> inputs;
    std::vector<Product> products;
    for (const Linear& layer : recurrence.later) {
      inputs.emplace_back(sources[0].columns(column, layer.inputs()), input.adapters);
      products.push_back({&layer, 1, &inputs.back()});
      column += layer.inputs();
    }
    pass.multiply(products.data(), products.size());
    for (const Product& product : products) sources.push_back(product.out);
  }

  return pass.by_row(rows, recurrence.start_of(recurrence.sizes.size()), [&](int64_t row, float* out) {
    float* next = out;
    for (const Columns& columns : recurrence.order) {
      const float* values = sources[columns.source][row] + columns.first;
      const bool is_scaled = recurrence.scales && columns.source == 0;
      for_vectors(columns.count, [&](int64_t i, int n) OSLO_INLINE {
        const Vec v = load(values + i, n);
        store(next + i, n, is_scaled ? v * load_parameter(recurrence.scales, columns.first + i, n) : v);
      });
      next += columns.count;
    }
    const int64_t factors = recurrence.rule == Recurrence::kConvolution ? recurrence.sizes[0] : 0;
    for_vectors(factors, [&](int64_t i, int n) OSLO_INLINE {
      store(out + i, n, load(out + i, n) * load(out + factors + i, n));
    });
  });
}

// n values that lie `stride` apart.
template <class T>
OSLO_FUNCTION Vec load_strided(const T* source, int64_t stride, int n) {
  if (stride == 1) return load(source, n);
  T values[kLanes] = {};
  for (int lane = 0; lane < n; ++lane) values[lane] = source[lane * stride];
  return load(values, kLanes);
}

template <class T>
OSLO_FUNCTION void store_strided(T* target, int64_t stride, int n, Vec v) {
  if (stride == 1) return store(target, n, v);
  T values[kLanes];
  store(values, kLanes, v);
  for (int lane = 0; lane < n; ++lane) target[lane * stride] = values[lane];
}

// For the channels from `begin` on of one row. `weights` has a row for each tap.
template <class T>
void convolve_row(const Recurrence& recurrence, const View& kept, int64_t slot, int64_t snapshot, Rows weights,
                  int64_t begin, const float* x, float* out) {
  const int64_t taps = weights.count, stride = kept.stride[3];
  for_vectors(weights.width, [&](int64_t i, int n) OSLO_INLINE {
    const int64_t channel = begin + i;
    const auto place = [&](int64_t of, int64_t tap) OSLO_INLINE { return kept.at<T>(0, of, tap) + channel * stride; };
    Vec total = recurrence.conv_bias ? load_parameter(recurrence.conv_bias, channel, n) : Vec{};
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Vec v = tap + 1 < taps ? load_strided(place(slot, tap + 1), stride, n) : load(x + channel, n);
      total += v * load(weights[tap] + i, n);
      store_strided(place(slot, tap), stride, n, v);
      if (snapshot) store_strided(place(snapshot, tap), stride, n, v);
    }
    store(out + channel, n, recurrence.rule == Recurrence::kConvolution ? total : Silu::at(total).value);
  });
}

Rows convolve(Pass& pass, const Recurrence& recurrence, const View& kept, Rows sections) {
  const View& conv = recurrence.conv;
  const Rows out = pass.shared_rows(sections.count, conv.rows);
  const auto own = pass.worker.part_of(conv.rows, kFloatsInLine);
  const int64_t begin = std::min(own.first, own.second);
  const Rows weights = pass.worker.own_rows(conv.cols, own.second - begin);
  with_type(conv, [&](auto type) {
    for (int64_t tap = 0; tap < weights.count; ++tap) {
      for_vectors(weights.width, [&](int64_t i, int n) OSLO_INLINE {
        store(weights[tap] + i, n, load_strided(conv.row<decltype(type)>(begin + i) + tap, conv.pitch, n));
      });
    }
  });
  with_type(kept, [&](auto type) {
    for (int64_t row = 0; row < out.count; ++row) {
      convolve_row<decltype(type)>(recurrence, kept, slot_of(pass.call, row), snapshot_of(pass.call, row), weights,
                                   begin, sections[row], out[row]);
    }
  });
  pass.worker.wait();
  return out;
}

// The two neighbouring sections that go by group, side by side. Ranks that share a group exchange their parts of it.
Rows by_group(Pass& pass, const Recurrence& recurrence, Rows convolved) {
  const size_t first = recurrence.rule == Recurrence::kDeltaRule ? 0 : 1;
  const int64_t size = recurrence.sizes[first], width = recurrence.group_dim;
  const Rows own = convolved.columns(recurrence.start_of(first), 2 * size);
  if (!recurrence.shared_group) return own;
  const SharedGroup& shared = *recurrence.shared_group;
  const Rows all = pass.shared_rows(own.count, shared.groups * 2 * width);
  const Rows whole = all.columns(shared.group * 2 * width, 2 * width);
  for (auto [row, end] = pass.worker.part_of(own.count); row < end; ++row) {
    std::fill_n(all[row], all.pitch, 0.f);
    for (const int section : {0, 1})
      std::copy_n(own[row] + section * size, size, whole[row] + section * width + shared.first_feature);
  }
  pass.worker.wait();
  pass.sum_over_ranks(all);
  return whole;
}

// One row, as one head sees it.
struct Token {
  int64_t head;
  const float* values;             // (head_dim): v or x
  const float *first, *second;     // (group_dim): q and k, or B and C
  const float* after_convolution;  // the sections that follow the convolved ones, for all the heads
  bool is_answer;
  float* out;  // (head_dim)
};

float dot(const float* a, const float* b, int64_t size) {
  return sum_over(size, [&](int64_t i, int n) OSLO_INLINE { return load(a + i, n) * load(b + i, n); });
}

// One for each row of the head's state.
void find_decays(const Recurrence& recurrence, const Token& token, float* decays) {
  const int64_t count = recurrence.sizes[3] / recurrence.heads;
  const float rate = std::exp(number_at(recurrence.log_rate, token.head)), lowest = recurrence.lowest_log_decay;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t place = token.head * count + i;
    const float a = token.after_convolution[place] + number_at(recurrence.bias, place);
    decays[i] = std::exp(lowest ? lowest * sigmoid(rate * a) : -rate * softplus(a));
  }
  std::fill(decays + count, decays + recurrence.group_dim, decays[0]);
}

// As in oslo/kernels/recurrent/delta_rule.py. state: (group_dim, head_dim). `spare` has room for one of each.
template <class T>
void delta_rule(const Recurrence& recurrence, const Token& token, T* state, float* spare) {
  const int64_t key_dim = recurrence.group_dim, value_dim = recurrence.head_dim;
  const float *query = token.first, *key = token.second;
  const auto to_unit = [&](const float* x) { return 1 / std::sqrt(dot(x, x, key_dim) + 1e-6f); };
  const float query_scale = to_unit(query) / std::sqrt(float(key_dim)), key_scale = to_unit(key);
  const float beta = recurrence.most_beta * sigmoid(token.after_convolution[recurrence.sizes[3] + token.head]);
  float *errors = spare, *decays = spare + value_dim;
  find_decays(recurrence, token, decays);

  std::copy_n(token.values, value_dim, errors);
  for (int64_t line = 0; line < key_dim; ++line) {
    const T* values = state + line * value_dim;
    const float factor = -key[line] * key_scale * decays[line];
    for_vectors(value_dim, [&](int64_t i, int n) OSLO_INLINE { add_to(errors, i, n, fetch(values + i, n) * factor); });
  }
  std::fill_n(token.out, value_dim, 0.f);
  for (int64_t line = 0; line < key_dim; ++line) {
    T* values = state + line * value_dim;
    const float decay = decays[line], gain = key[line] * key_scale * beta, weight = query[line] * query_scale;
    for_vectors(value_dim, [&](int64_t i, int n) OSLO_INLINE {
      const Vec v = load(values + i, n) * decay + load(errors + i, n) * gain;
      store(values + i, n, v);
      add_to(token.out, i, n, v * weight);
    });
  }
}

// As in oslo/kernels/recurrent/selective_scan.py. state: (head_dim, group_dim).
template <class T>
void selective_scan(const Recurrence& recurrence, const Token& token, T* state) {
  const int64_t state_dim = recurrence.group_dim;
  float step = softplus(token.after_convolution[token.head] + number_at(recurrence.bias, token.head));
  if (!token.is_answer) step = std::min(std::max(step, recurrence.least_step), recurrence.most_step);
  const float decay = std::exp(-step * std::exp(number_at(recurrence.log_rate, token.head)));
  const float skip = number_at(recurrence.skip, token.head);
  for (int64_t line = 0; line < recurrence.head_dim; ++line) {
    T* values = state + line * state_dim;
    const float gain = step * token.values[line];
    Vec totals{};
    for_vectors(state_dim, [&](int64_t i, int n) OSLO_INLINE {
      const Vec v = fetch(values + i, n) * decay + load(token.first + i, n) * gain;
      store(values + i, n, v);
      totals += v * load(token.second + i, n);
    });
    token.out[line] = sum(totals) + skip * token.values[line];
  }
}

Rows recur(Pass& pass, const Recurrence& recurrence, const View& states, Rows sections, Rows convolved) {
  Worker& worker = pass.worker;
  const Call& call = pass.call;
  const int64_t rows = sections.count, heads = recurrence.heads, head_dim = recurrence.head_dim;
  const bool is_delta_rule = recurrence.rule == Recurrence::kDeltaRule;
  const Rows grouped = by_group(pass, recurrence, convolved);
  const Rows values = convolved.columns(recurrence.start_of(is_delta_rule ? 2 : 0), heads * head_dim);
  const Rows out = pass.shared_rows(rows, heads * head_dim);
  const auto token_at = [&](int64_t row, int64_t head) -> Token {
    const float* group = grouped[row] + head / (heads / recurrence.groups) * recurrence.group_dim;
    const bool is_answer = !call.flat || FlatRows::at(call.flat->is_answer, row);
    return {head,      values[row] + head * head_dim, group, group + grouped.width / 2, sections[row] + convolved.width,
            is_answer, out[row] + head * head_dim};
  };

  int64_t *starts = worker.own<int64_t>(rows + 1), requests = 0;
  for (int64_t row = 0; row < rows; ++row)
    if (row == 0 || slot_of(call, row) != slot_of(call, row - 1)) starts[requests++] = row;
  starts[requests] = rows;
  float* spare = worker.own<float>(head_dim + recurrence.group_dim);
  with_type(states, [&](auto type) {
    using T = decltype(type);
    worker.divide(requests * heads, [&](int64_t first, int64_t last) {
      for (int64_t task = first; task < last; ++task) {
        const int64_t request = task / heads, head = task % heads;
        T* state = states.at<T>(slot_of(call, starts[request]), head, 0);
        for (int64_t row = starts[request]; row < starts[request + 1]; ++row) {
          if (is_delta_rule) delta_rule(recurrence, token_at(row, head), state, spare);
          else selective_scan(recurrence, token_at(row, head), state);
          if (const int64_t snapshot = snapshot_of(call, row))
            std::copy_n(state, head_dim * recurrence.group_dim, states.at<T>(snapshot, head, 0));
        }
      }
    });
  });
  return out;
}

void apply_gate(Recurrence::Gate kind, const float* gate, const float* x, int64_t width, float* out) {
  for_vectors(width, [&](int64_t i, int n) OSLO_INLINE {
    const Vec g = load(gate + i, n), v = load(x + i, n);
    const Vec product = kind == Recurrence::kSigmoid ? v : v * g;
    store(out + i, n, kind == Recurrence::kNothing ? product : times_sigmoid(product, g, Vec{}).value);
  });
}

// For a norm whose groups are divided among the ranks: each row's sum of squares in this rank's group.
Rows squares_over_ranks(Pass& pass, const Recurrence& recurrence, Rows y, Rows gates) {
  const Rows squares = pass.shared_rows(y.count, recurrence.norm_groups);
  float* gated = pass.worker.own<float>(y.width);
  for (auto [row, end] = pass.worker.part_of(y.count); row < end; ++row) {
    if (recurrence.gates_first) apply_gate(recurrence.gate, gates[row], y[row], y.width, gated);
    const float* x = recurrence.gates_first ? gated : y[row];
    std::fill_n(squares[row], squares.pitch, 0.f);
    squares[row][recurrence.norm_group] = dot(x, x, y.width);
  }
  pass.worker.wait();
  pass.sum_over_ranks(squares);
  return squares.columns(recurrence.norm_group, 1);
}

Rows gated_norm(Pass& pass, const Recurrence& recurrence, Rows y, Rows gates) {
  const Rows squares = recurrence.norm_groups ? squares_over_ranks(pass, recurrence, y, gates) : Rows{};
  return pass.by_row(y.count, y.width, [&](int64_t row, float* out) {
    const bool gates_first = recurrence.gates_first || !recurrence.norm;
    if (gates_first) apply_gate(recurrence.gate, gates[row], y[row], y.width, out);
    if (!recurrence.norm) return;
    const Norm& norm = *recurrence.norm;
    const float* x = gates_first ? out : y[row];
    if (recurrence.norm_groups) {
      const float factor = 1 / std::sqrt(squares[row][0] / recurrence.norm_size + norm.eps);
      for_vectors(y.width, [&](int64_t i, int n) OSLO_INLINE {
        store(out + i, n, load(x + i, n) * factor * load_parameter(norm.weight, i, n));
      });
    } else {
      normalize_parts(norm, x, y.width, recurrence.norm_size, out);
    }
    if (!gates_first) apply_gate(recurrence.gate, gates[row], out, y.width, out);
  });
}

}  // namespace

Rows run_body(Pass& pass, const Recurrence& recurrence, Input input) {
  const StateContext& context = *pass.next_states++;
  const Rows sections = sections_of(pass, recurrence, input);
  Rows y = convolve(pass, recurrence, context.inputs, sections);
  if (recurrence.rule != Recurrence::kConvolution) y = recur(pass, recurrence, context.recurrent, sections, y);
  const Rows gates = sections.columns(sections.width - y.width, y.width);
  return pass.multiply(&recurrence.out, 1, {gated_norm(pass, recurrence, y, gates), input.adapters});
}

}  // namespace oslo::decode
