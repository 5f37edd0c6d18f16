// Binds the decoding step. Python gives each struct as a named tuple with the same fields in the same order.
#include "../../common/binding.h"

#include <pybind11/stl.h>

#include "digests.h"
#include "step.h"

namespace oslo::decode {
namespace {

// Reads a tuple's items in order. The items of a braced list are evaluated from left to right.
class Fields {
 public:
  explicit Fields(py::handle tuple) : tuple_(py::reinterpret_borrow<py::object>(tuple)) {}

  py::object next() { return tuple_[index_++]; }
  View view() { return next().cast<View>(); }
  int64_t integer() { return next().cast<int64_t>(); }
  std::vector<int64_t> integers() { return next().cast<std::vector<int64_t>>(); }
  float number() { return next().cast<float>(); }
  bool flag() { return next().cast<bool>(); }

  template <class T>
  T one(T read(Fields)) {
    return read(Fields(next()));
  }

  template <class T>
  std::optional<T> maybe(T read(Fields)) {
    const py::object item = next();
    return item.is_none() ? std::nullopt : std::optional<T>(read(Fields(item)));
  }

  template <class T>
  std::vector<T> many(T read(Fields)) {
    std::vector<T> items;
    for (py::handle item : next()) items.push_back(read(Fields(item)));
    return items;
  }

 private:
  py::tuple tuple_;
  size_t index_ = 0;
};

LowRank low_rank(Fields f) { return {f.view(), f.view(), f.number(), int(f.integer())}; }
Norm norm(Fields f) { return {f.view(), f.view(), f.number(), f.flag(), f.flag()}; }
Rotary rotary(Fields f) { return {f.integer(), f.integer(), f.flag(), f.flag(), f.flag()}; }

Linear linear(Fields f) {
  return {f.view(), f.view(), f.next().cast<const Int8Matrix*>(), f.many(low_rank), f.integer(), f.integer()};
}

Head head(Fields f) { return {f.maybe(norm), f.one(linear), f.number(), f.number(), f.integer(), f.flag()}; }

Attention attention(Fields f) {
  return {f.many(linear), f.one(linear), f.integer(), f.integer(), f.integer(),     f.integers(),
          f.integers(),   f.number(),    f.number(),  f.number(),  f.maybe(norm),   f.maybe(norm),
          f.maybe(norm),  f.maybe(norm), f.flag(),    f.flag(),    f.maybe(rotary), f.view()};
}

LatentAttention latent_attention(Fields f) {
  return {f.many(linear), f.maybe(norm), f.maybe(linear), f.one(norm), f.one(linear),   f.integer(), f.integer(),
          f.integer(),    f.integer(),   f.integer(),     f.number(),  f.maybe(rotary), f.flag()};
}

Columns columns_of_layers(Fields f) { return {f.integer(), f.integer(), f.integer()}; }
SharedGroup shared_group(Fields f) { return {f.integer(), f.integer(), f.integer()}; }

Recurrence recurrence(Fields f) {
  return {Recurrence::Rule(f.integer()), f.number(), f.many(linear), f.many(linear), f.view(),
          f.many(columns_of_layers), f.integers(), f.view(), f.view(), f.integer(), f.integer(), f.integer(),
          f.integer(), f.maybe(shared_group), f.view(), f.view(), f.view(), f.number(), f.number(), f.number(),
          f.number(), Recurrence::Gate(f.integer()), f.maybe(norm), f.integer(), f.flag(), f.integer(), f.integer(),
          f.one(linear)};
}

Gating gating(Fields f) { return {f.flag(), f.number(), f.number(), f.number()}; }

Mlp mlp(Fields f) {
  return {f.many(linear), f.one(linear), int(f.integer()), f.maybe(gating), f.maybe(norm), f.flag()};
}

Router router(Fields f) {
  return {f.one(linear), f.number(), f.view(),         f.view(),         int(f.integer()), f.flag(),   f.flag(),
          f.number(),    f.number(), int(f.integer()), int(f.integer()), int(f.integer()), f.integer()};
}

Mixture mixture(Fields f) {
  return {f.one(router), f.many(mlp), f.maybe(mlp), f.maybe(linear), f.maybe(linear), f.maybe(linear), f.flag()};
}

BranchBody read_body(py::handle tuple) {
  const std::string kind = py::str(py::type::of(tuple).attr("__name__"));
  if (kind == "NativeAttention") return attention(Fields(tuple));
  if (kind == "NativeLatentAttention") return latent_attention(Fields(tuple));
  if (kind == "NativeRecurrence") return recurrence(Fields(tuple));
  if (kind == "NativeMlp") return mlp(Fields(tuple));
  if (kind == "NativeMixture") return mixture(Fields(tuple));
  throw std::invalid_argument("The decoding step cannot take a " + kind + ".");
}

ExpertsBeside beside(Fields f) {
  return {f.one(mixture), f.one(norm), f.one(norm), f.one(norm), f.one(norm), f.flag()};
}

Branch branch(Fields f) {
  return {read_body(f.next()), f.maybe(norm), f.maybe(norm), f.maybe(norm),
          f.number(),          f.flag(),      f.flag(),      f.maybe(beside)};
}

Block block(Fields f) { return {f.many(branch), f.view()}; }

KeyContext keys(Fields f) { return {f.view(), f.view(), f.integer(), f.integer(), f.integer(), f.integer(), f.view()}; }
StateContext states(Fields f) { return {f.view(), f.view()}; }
Contexts contexts(Fields f) { return {f.many(keys), f.many(states)}; }
Tables tables(Fields f) { return {f.view(), f.view()}; }

FlatRows flat_rows(Fields f) {
  return {f.view(), f.view(), f.next().cast<std::vector<View>>(), f.view(), f.view(), f.view()};
}

Call call(Fields f) {
  return {f.view(),           f.many(tables), f.view(),    f.view(),    f.view(),   f.flag(),
          f.maybe(flat_rows), f.view(),       f.integer(), f.integer(), f.integer()};
}

bool needs_channel(const Branch& branch) {
  const Recurrence* body = std::get_if<Recurrence>(&branch.body);
  const Mixture* experts = branch.beside ? &branch.beside->mixture : std::get_if<Mixture>(&branch.body);
  const bool exchanges = (body && (body->shared_group || body->norm_groups)) || (experts && experts->sums_latents);
  return branch.is_partial || exchanges || (branch.beside && branch.beside->is_partial);
}

// It keeps no tensor alive: Python does, for as long as it runs the step.
class Step {
 public:
  Step(py::iterable blocks, py::object last, int64_t hidden_size) : hidden_size_(hidden_size) {
    for (py::handle item : blocks) {
      const std::vector<Branch>& branches = blocks_.emplace_back(block(Fields(item))).branches;
      is_partial_ |= std::any_of(branches.begin(), branches.end(), needs_channel);
    }
    if (!last.is_none()) head_ = head(Fields(last));
    is_partial_ |= head_ && head_->is_partial;
    check_model(blocks_, head_or_null(), hidden_size);
  }

  // `channel` is the address of a `Channel`, which may be another build's, or zero.
  void operator()(const Contexts& contexts, py::handle arguments, uintptr_t channel, View hidden, View logits,
                  View tokens) const {
    if (is_partial_ && !channel) throw std::invalid_argument("The decoding step needs a channel to the other ranks.");
    const Call given = call(Fields(arguments));
    const Outputs outputs{hidden, logits, tokens};
    py::gil_scoped_release unlocked;
    check_call(blocks_, head_or_null(), hidden_size_, contexts, given, outputs);
    run(blocks_, head_or_null(), reinterpret_cast<Channel*>(channel), contexts, given, outputs);
  }

 private:
  const Head* head_or_null() const { return head_ ? &*head_ : nullptr; }

  std::vector<Block> blocks_;
  std::optional<Head> head_;
  int64_t hidden_size_;
  bool is_partial_ = false;
};

// Whether each dict and list holds the very objects of the tuple beside it: a list's items, or a dict's keys and values
// in turn. Python would touch every object to compare it, which takes long once the weights have swept the caches.
bool hold_same_items(const py::list& containers, const py::list& tuples) {
  if (containers.size() != tuples.size()) return false;
  for (size_t index = 0; index < containers.size(); ++index) {
    PyObject *container = PyList_GET_ITEM(containers.ptr(), index), *tuple = PyList_GET_ITEM(tuples.ptr(), index);
    if (!PyTuple_Check(tuple)) return false;
    PyObject** expected = PySequence_Fast_ITEMS(tuple);
    const Py_ssize_t count = PyTuple_GET_SIZE(tuple);
    if (PyList_Check(container)) {
      if (PyList_GET_SIZE(container) != count) return false;
      if (!std::equal(expected, expected + count, PySequence_Fast_ITEMS(container))) return false;
      continue;
    }
    if (!PyDict_Check(container) || 2 * PyDict_GET_SIZE(container) != count) return false;
    PyObject *key, *value;
    for (Py_ssize_t position = 0; count && PyDict_Next(container, &position, &key, &value); expected += 2)
      if (key != expected[0] || value != expected[1]) return false;
  }
  return true;
}

}  // namespace

void bind(py::module_& m) {
  py::class_<Int8Matrix>(m, "Int8Matrix", py::module_local())
      .def(py::init<View>())
      .def("bytes", &Int8Matrix::bytes);
  m.def("int8_matmul", int8_matmul, WithoutGil());
  m.def("int8_rows", int8_rows, WithoutGil());
  py::class_<RowDigests>(m, "RowDigests", py::module_local())
      .def(py::init<View>())
      .def("have_changed", &RowDigests::have_changed);
  m.def("hold_same_items", hold_same_items);

  py::class_<Step> step(m, "DecodeStep", py::module_local());
  py::class_<Contexts>(step, "Contexts", py::module_local());
  step.def(py::init<py::iterable, py::object, int64_t>());
  m.def("decode", &Step::operator());
  step.def_static("contexts", [](py::handle tuple) { return contexts(Fields(tuple)); });

  // Tensors come as their addresses here, since they may have any dtype.
  py::class_<Channel>(m, "Channel", py::module_local())
      .def(py::init<std::string, int, int, double>())
      .def("address", [](Channel& channel) { return reinterpret_cast<uintptr_t>(&channel); })
      .def("all_agree", &Channel::all_agree, WithoutGil())
      .def(
          "all_reduce",
          [](Channel& channel, uintptr_t floats, int64_t count) { channel.all_reduce((float*)floats, count); },
          WithoutGil())
      .def(
          "all_gather",
          [](Channel& channel, uintptr_t own, int64_t bytes, uintptr_t all) {
            channel.all_gather((const void*)own, bytes, (void*)all);
          },
          WithoutGil());
}

}  // namespace oslo::decode
