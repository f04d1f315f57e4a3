// Recipes, and the library calls among them. They are described in `_ir/recipe.py`.
#pragma once

#include <ATen/ops/copy_ops.h>

#include "cell.h"
#include "tables.h"

namespace eagerbackend {

// What a recorded op is called with.
struct Arguments {
  std::span<Cell* const> cells;
  std::span<const int64_t> inputs;
  std::span<const Number> scalars;
};

class LibraryCall {
 public:
  LibraryCall(py::handle call, py::handle layouts)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(
            call.attr("name").cast<std::string>().c_str(),
            call.attr("overload").cast<std::string>().c_str())),
        has_out_(call.attr("has_out").cast<bool>()),
        results_(integers(call.attr("results"))),
        formula_(call.attr("formula")) {
    for (py::handle layout : layouts) {
      operands_.push_back({dtype_of(layout.attr("dtype")), py::len(layout.attr("shape"))});
    }
    for (py::handle argument : call.attr("arguments")) {
      arguments_.push_back(read(argument, op_.schema().arguments()[arguments_.size()]));
    }
  }

  // Needs no GIL. The cells that it reads have buffers.
  void run(const Arguments& given) const {
    Words numbers;
    TORCH_CHECK(formula_.evaluate(given.inputs.data(), numbers));
    const size_t count = operands_.size() - results_.size();
    const int64_t *sizes = numbers.data(), *offsets = &*given.inputs.end() - count;
    c10::SmallVector<at::Tensor, 8> tensors;
    const auto add_tensor = [&](int64_t offset) {
      const auto [dtype, rank] = operands_[tensors.size()];
      Cell& cell = *given.cells[tensors.size()];
      tensors.push_back(plain_tensor({cell.buffer ? cell.buffer->address : nullptr, c10::kCPU},
                                     cell.nbytes, dtype, {sizes, rank}, {sizes + rank, rank},
                                     offset));
      sizes += 2 * rank;
      return tensors.back();
    };
    const auto add_result = [&] {
      Cell& cell = *given.cells[tensors.size()];
      if (!cell.buffer) cell.buffer = cell.device->arena->allocate(cell.nbytes);
      return add_tensor(0);
    };

    torch::jit::Stack stack;
    stack.reserve(arguments_.size() + 1);
    while (tensors.size() < count) add_tensor(offsets[tensors.size()]);
    for (const Argument& argument : arguments_) stack.push_back(filled(argument, tensors, given));
    if (has_out_) stack.emplace_back(add_result());
    op_.callBoxed(&stack);
    for (size_t i = 0; i < results_.size() && !has_out_; ++i) {
      const at::Tensor& result = stack[results_[i]].toTensor();
      Cell& cell = *given.cells[count + i];
      if (can_be_taken(result, sizes, operands_[count + i].second)) {
        cell.buffer = cell.device->arena->adopt(result.storage());
        add_tensor(0);
      } else {
        at::Tensor target = add_result();
        at::_ops::copy_::call(target, result, false);
      }
    }
  }

 private:
  enum Source { kTensor, kInput, kScalar, kConstant };  // as in a `Slot`
  struct Argument {
    Source source;
    std::vector<int64_t> positions;
    bool is_list = false;
    c10::IValue constant;
  };

  static Argument read(py::handle value, const c10::Argument& declared) {
    const auto is_slot = [](py::handle item) { return py::isinstance(item, package.slot_type); };
    const bool is_list = PyList_Check(value.ptr()) && py::len(value) > 0;
    Argument argument{kConstant, {}, is_list};
    for (py::handle item : is_list ? borrow(value) : py::make_tuple(value)) {
      if (!is_slot(item)) {
        argument.constant = torch::jit::toIValue(value, declared.real_type(), declared.N());
        return argument;
      }
      argument.source = Source(integer(item.attr("source")));
      argument.positions.push_back(integer(item.attr("position")));
    }
    return argument;
  }

  static c10::IValue filled(const Argument& argument, c10::ArrayRef<at::Tensor> tensors,
                            const Arguments& given) {
    const auto pick = [&](const auto& values) -> c10::IValue {
      if (!argument.is_list) return values[argument.positions[0]];
      c10::List<std::remove_cvref_t<decltype(values[0])>> list;
      for (int64_t position : argument.positions) list.push_back(values[position]);
      return list;
    };
    if (argument.source == kConstant) return argument.constant;
    if (argument.source == kScalar) return given.scalars[argument.positions[0]].boxed();
    return argument.source == kTensor ? pick(tensors) : pick(given.inputs);
  }

  static bool can_be_taken(const at::Tensor& result, const int64_t* sizes, size_t rank) {
    TORCH_CHECK(result.defined() && result.sizes().equals({sizes, rank}));
    for (size_t dim = 0; dim < rank; ++dim) {
      if (sizes[dim] > 1 && result.strides()[dim] != sizes[rank + dim]) return false;
    }
    return result.use_count() == 1 && is_new(result) && result.storage_offset() == 0;
  }

  c10::OperatorHandle op_;
  bool has_out_;
  std::vector<int64_t> results_;
  Formula formula_;
  std::vector<std::pair<c10::ScalarType, size_t>> operands_;  // with their ranks
  std::vector<Argument> arguments_;
};

// It lives as long as its Python `object`.
struct Recipe {
  explicit Recipe(py::handle recipe)
      : object(recipe),
        name(recipe.attr("name")),
        is_heavy(recipe.attr("is_heavy").cast<bool>()),
        serial(integer(recipe.attr("serial"))),
        mutated(integers(recipe.attr("mutated"))),
        created(py::len(recipe.attr("created"))),
        is_read(py::len(recipe.attr("layouts"))) {
    for (int64_t operand : integers(recipe.attr("read"))) is_read[operand] = true;
    if (py::object call = recipe.attr("library_call"); !call.is_none()) {
      library_call.emplace(call, recipe.attr("layouts"));
    }
  }
  static const Recipe& of(py::handle recipe) { return native_form<Recipe>(recipe, NAME("native")); }
  size_t operand_count() const { return is_read.size(); }

  py::handle object;
  py::object name;
  bool is_heavy;
  int64_t serial;
  std::vector<int64_t> mutated;
  size_t created;
  std::vector<char> is_read;
  std::optional<LibraryCall> library_call;
};

}  // namespace eagerbackend
