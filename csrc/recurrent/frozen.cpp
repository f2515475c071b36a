// A frozen stack of layers: its weights, packed once, and the whole of a call to it.
//
// One step of a small layer is a microsecond or two of arithmetic, so the checks, the results and
// the loop over layers are here and not in Python. A call that fails a check gives None.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/arena.h"
#include "core/new_tensor.h"
#include "recurrent/layer.h"

// nanobind knows a class by its name, and a process may load several builds.
namespace padless::recurrent::PADLESS_BUILD {
namespace {

// Fewer multiplications than this take less time than another thread would keep the GIL for.
constexpr int64_t kWorkToReleaseGil = 1 << 19;

struct WeightsFields {
  nb::object input, hidden, projection;
  Array input_bias, hidden_bias, peephole;
  PADLESS_FIELDS(input, hidden, projection, input_bias, hidden_bias, peephole)
};

// `Stack` in ops/recurrent/frozen.py.
struct StackFields {
  std::string_view cell;
  int64_t inputs, hidden, proj_size, directions;
  float cell_clip, forget_bias;
  std::vector<WeightsFields> weights, maxima;
  std::vector<std::pair<nb::dict, nb::object>> sources;
  PADLESS_FIELDS(cell, inputs, hidden, proj_size, directions, cell_clip, forget_bias, weights,
                 maxima, sources)
};

// Its callers catch this, and Python finds what to say.
void require(bool condition) {
  if (!condition) throw std::invalid_argument("a frozen layer cannot take these tensors.");
}

template <class T>
const T* exactly(const Array& array, std::span<const int64_t> shape) {
  require(array.ndim() == std::ssize(shape));
  for (int axis = 0; axis < array.ndim(); ++axis) require(array.size(axis) == shape[axis]);
  return array.data<T>("", {array.numel()});
}

nb::handle parameter_type, requires_grad_name;  // set when the module loads

bool requires_grad(nb::handle tensor) {
  return nb::getattr(tensor, requires_grad_name).is(nb::handle(Py_True));
}

// A subclass of Tensor may change what any operation means. Parameter does not.
Array plain_input(nb::handle tensor, bool grad_enabled) {
  require(Py_TYPE(tensor.ptr()) == tensor_type || tensor.type().is(parameter_type));
  require(!grad_enabled || !requires_grad(tensor));
  return nb::cast<Array>(tensor);
}

// A tensor that the weights were made from, and how many times it had then been written to.
struct Source {
  nb::dict owner;
  nb::object name, tensor, version;  // the last is null for a tensor that does not count them
};

class FrozenStack {
 public:
  FrozenStack(const StackFields& stack, nb::object version_of)
      : cell_(find_cell(stack.cell)),
        inputs_(stack.inputs),
        hidden_(stack.hidden),
        proj_size_(stack.proj_size),
        h_size_(proj_size_ ? proj_size_ : hidden_),
        directions_(stack.directions),
        cell_clip_(stack.cell_clip),
        forget_bias_(stack.forget_bias),
        version_of_(version_of) {
    require(directions_ == 1 || directions_ == 2);
    require(inputs_ > 0 && hidden_ > 0 && proj_size_ >= 0 && proj_size_ < hidden_);
    require(!stack.weights.empty() && stack.weights.size() % directions_ == 0);
    require(!proj_size_ || cell_.traits.has_c);
    Arena sizes;
    pack(stack, sizes);
    Arena arena(memory_.emplace(sizes.used() * sizeof(float), true).as<float>());
    pack(stack, arena);
    for (const auto& [owner, name] : stack.sources) {
      const nb::object tensor = owner[name];
      const bool counts = !nb::cast<bool>(tensor.attr("is_inference")());
      sources_.push_back({owner, name, tensor, counts ? version_of_(tensor) : nb::object()});
    }
  }

  bool is_current() const {
    return std::ranges::all_of(sources_, [&](const Source& source) {
      return PyDict_GetItem(source.owner.ptr(), source.name.ptr()) == source.tensor.ptr() &&
             (!source.version.is_valid() || version_of_(source.tensor).equal(source.version));
    });
  }

  // `output, state`, and then the cells if `keep_states`. With the layout "step", only the state.
  nb::object call(std::string_view layout, nb::handle x, nb::handle hx, int threads,
                  bool grad_enabled, const Array& index, int64_t count, const Array& resets,
                  bool keep_states) const try {
    if (!is_current()) return nb::none();
    for (const Source& source : sources_) require(!grad_enabled || !requires_grad(source.tensor));
    const Array input = plain_input(x, grad_enabled);
    const bool step = layout == "step", flat = layout == "ragged" || layout == "packed";
    const int last = input.ndim() - 1, batched_last = step || flat ? 1 : 2;
    const bool unbatched = !flat && last == batched_last - 1;
    require((last == batched_last || unbatched) && input.size(last) == inputs_);
    require(!step || parts_.size() == 1);

    // Steps and unbatched input are time-major rows, with a size of 1 left out.
    int64_t rows[2] = {last ? input.size(0) : 1, last == 2 ? input.size(1) : 1};
    if (step) std::swap(rows[0], rows[1]);
    if (step || unbatched) layout = "time_major";
    if (!flat) count = rows[layout == "time_major"];
    nb::dlpack::dltensor outline;
    outline.ndim = 2, outline.shape = rows;
    const Batch batch(layout, count, Array(outline, nullptr), index);

    int64_t sizes[3], axes = 0;
    auto state_shape = [&](int64_t width) {
      axes = 0;
      if (!step) sizes[axes++] = parts_.size();
      if (!unbatched) sizes[axes++] = count;
      sizes[axes++] = width;
      return std::span<const int64_t>(sizes, axes);
    };
    auto token_shape = [&](int64_t width) {
      for (axes = 0; axes < last; ++axes) sizes[axes] = input.size(axes);
      sizes[axes++] = directions_ * width;
      return std::span<const int64_t>(sizes, axes);
    };

    const bool has_c = cell_.traits.has_c;
    Call call{batch, input.data<float>("", {batch.rows(), inputs_}),
              resets.optional<bool>("", {batch.rows()})};
    nb::object h0 = nb::borrow(hx), c0 = h0;  // held, as another thread may change a list
    if (!hx.is_none()) {
      if (has_c) {
        require((PyTuple_Check(hx.ptr()) || PyList_Check(hx.ptr())) && nb::len(hx) == 2);
        h0 = hx[0], c0 = hx[1];
      }
      call.h0 = exactly<float>(plain_input(h0, grad_enabled), state_shape(h_size_));
      call.state0 =
          has_c ? exactly<float>(plain_input(c0, grad_enabled), state_shape(hidden_)) : call.h0;
    }
    std::vector<PackedWeights> packed;
    packed.reserve(parts_.size());
    for (const Part& part : parts_) packed.push_back(part.borrow());

    const NewTensor h(state_shape(h_size_));
    const NewTensor c = has_c ? NewTensor(state_shape(hidden_)) : NewTensor();
    const NewTensor output = step ? h : NewTensor(token_shape(h_size_));
    const NewTensor states = keep_states ? NewTensor(token_shape(hidden_)) : NewTensor();
    call.output = output.data, call.states = states.data, call.h = h.data, call.c = c.data;
    {
      std::optional<nb::gil_scoped_release> released;
      if (double(batch.tokens()) * weight_count_ >= kWorkToReleaseGil) released.emplace();
      run(call, packed, threads);
    }
    nb::object state = has_c ? nb::make_tuple(h.tensor, c.tensor) : h.tensor;
    if (step) return state;
    return keep_states ? nb::make_tuple(output.tensor, state, states.tensor)
                       : nb::make_tuple(output.tensor, state);
  } catch (const std::invalid_argument&) {
    return nb::none();
  }

 private:
  // int8 weights are the module's own tensors, and not a second copy, so each call borrows them.
  struct Weight {
    PackedWeight packed;
    nb::object blocked;
    int64_t bytes = 0;

    PackedWeight borrow() const {
      PackedWeight now = packed;
      if (bytes) now.int8.values = nb::cast<Array>(blocked).data<uint8_t>("", {bytes});
      return now;
    }
  };

  // One direction of one layer.
  struct Part {
    Weight input, hidden, projection;
    Weights<const float> vectors;

    PackedWeights borrow() const { return {input.borrow(), hidden.borrow(), projection.borrow()}; }
  };

  struct Call {
    const Batch& batch;
    const float* x;
    const bool* resets;
    const float *h0 = nullptr, *state0 = nullptr;
    float *output = nullptr, *states = nullptr, *h = nullptr, *c = nullptr;
  };

  // With an arena that has no buffer, this only checks and measures.
  void pack(const StackFields& stack, Arena& arena) {
    const int gates = cell_.traits.gates;
    auto copy = [&](const Array& given, std::initializer_list<int64_t> shape) -> const float* {
      if (!given) return nullptr;
      const float* from = exactly<float>(given, shape);
      float* to = arena.take(given.numel());
      if (to) std::copy_n(from, given.numel(), to);
      return to;
    };
    parts_.clear();
    weight_count_ = 0;
    for (size_t i = 0; i < stack.weights.size(); ++i) {
      const WeightsFields& w = stack.weights[i];
      auto weight = [&](nb::object WeightsFields::* which, int blocks, int64_t height,
                        int64_t depth) {
        weight_count_ += blocks * height * depth;
        return stack.maxima.empty()
                   ? pack_floats(w.*which, blocks, height, depth, arena)
                   : pack_int8(w.*which, stack.maxima.at(i).*which, blocks, height, depth, arena);
      };
      require(bool(w.input_bias) == bool(w.hidden_bias));
      const int64_t inputs = int64_t(i) < directions_ ? inputs_ : directions_ * h_size_;
      parts_.push_back(
          {weight(&WeightsFields::input, gates, hidden_, inputs),
           weight(&WeightsFields::hidden, gates, hidden_, h_size_),
           proj_size_ ? weight(&WeightsFields::projection, 1, proj_size_, hidden_) : Weight{},
           {nullptr, nullptr, copy(w.input_bias, {gates * hidden_}),
            copy(w.hidden_bias, {gates * hidden_}),
            copy(w.peephole, {cell_.traits.peepholes, hidden_})}});
    }
  }

  static Weight pack_floats(nb::handle tensor, int gates, int64_t height, int64_t depth,
                            Arena& arena) {
    const Matrix<const float> w{exactly<float>(nb::cast<Array>(tensor), {{gates * height, depth}}),
                                depth};
    const int64_t columns = round_up(height, kWidth);
    float* packed = arena.take(packed_size(depth, gates * columns));
    for (int64_t column = 0; packed && column < gates * columns; column += kWidth) {
      const int64_t unit = column % columns;
      pack_transposed(w.from(column / columns * height + unit, 0), height - unit, depth, packed,
                      column);
    }
    return {{packed, {}, depth, columns}, {}};
  }

  static Weight pack_int8(nb::object blocked, nb::handle tensor_of_maxima, int gates,
                          int64_t height, int64_t depth, Arena& arena) {
    require(depth <= int8::kMostDepth);
    const float* maxima = exactly<float>(nb::cast<Array>(tensor_of_maxima), {{gates * height}});
    const int64_t columns = round_up(height, int8::kBlock);
    float* scales = arena.take(gates * columns);
    for (int64_t column = 0; scales && column < gates * columns; ++column) {
      const int64_t unit = column % columns;
      scales[column] = unit < height ? maxima[column / columns * height + unit] / 127 : 0;
    }
    return {{nullptr, {nullptr, scales, depth}, depth, columns},
            blocked,
            gates * columns * round_up(depth, 4)};
  }

  void run(const Call& call, const std::vector<PackedWeights>& packed, int threads) const {
    const Batch& batch = call.batch;
    const int64_t layers = parts_.size() / directions_, width = directions_ * h_size_;
    const int64_t between = round_up(batch.rows() * width, kCacheLine);
    std::optional<Scratch> scratch;
    if (layers > 1) scratch.emplace(std::min<int64_t>(layers - 1, 2) * between * sizeof(float));
    batch.zero_padding(call.output, width, threads);
    batch.zero_padding(call.states, directions_ * hidden_, threads);

    Matrix<const float> x{call.x, inputs_};
    for (int64_t depth = 0; depth < layers; ++depth) {
      const bool top = depth == layers - 1;
      float* output = top ? call.output : scratch->as<float>() + depth % 2 * between;
      for (int64_t d = 0; d < directions_; ++d) {
        const int64_t i = depth * directions_ + d;
        auto per_sequence = [&]<class T>(T* data, int64_t size) {
          return data ? Matrix<T>{data + i * batch.size() * size, size} : Matrix<T>{};
        };
        const Layer layer{cell_.traits,
                          batch,
                          x.stride,
                          hidden_,
                          d == 1,
                          x,
                          parts_[i].vectors,
                          per_sequence(call.h0, h_size_),
                          per_sequence(call.state0, hidden_),
                          {},
                          call.resets,
                          cell_clip_,
                          forget_bias_,
                          &packed[i],
                          proj_size_};
        Outputs outputs{{output + d * h_size_, width},
                        {},
                        {},
                        per_sequence(call.h, h_size_),
                        per_sequence(call.c, hidden_)};
        if (top && call.states) outputs.states = {call.states + d * hidden_, directions_ * hidden_};
        cell_.forward(layer, outputs, threads);
      }
      x = {output, width};
    }
  }

  const CompiledCell& cell_;
  const int64_t inputs_, hidden_, proj_size_, h_size_, directions_;
  const float cell_clip_, forget_bias_;
  const nb::object version_of_;
  int64_t weight_count_ = 0;
  std::optional<Scratch> memory_;
  std::vector<Part> parts_;  // layer by layer
  std::vector<Source> sources_;
};

}  // namespace
}  // namespace padless::recurrent::PADLESS_BUILD

namespace padless {

void bind_frozen_recurrent(nb::module_& m) {
  using namespace recurrent::PADLESS_BUILD;
  parameter_type = nb::object(nb::module_::import_("torch.nn").attr("Parameter")).release();
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  const auto any = nb::arg().none();
  nb::class_<FrozenStack>(m, "FrozenStack")
      .def(nb::init<const StackFields&, nb::object>())
      .def("is_current", &FrozenStack::is_current)
      .def("call", &FrozenStack::call, any, any, any, any, any, any, any, any, any);
}

}  // namespace padless
