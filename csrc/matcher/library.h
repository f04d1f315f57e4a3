// Calls torch's own kernel on cells, by a `LibraryCall` of `_ir/recipe.py`.
#pragma once

#include "cell.h"
// It needs the declarations above.
#include <ATen/ops/copy_ops.h>

namespace eagerbackend {

class TorchCall final : public LibraryCall {
 public:
  TorchCall(py::handle call, py::handle layouts)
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

  // The cells that it reads have buffers.
  bool run(const Arguments& given) const noexcept override try {
    c10::impl::ForceDispatchKeyGuard native(package.native_included, package.native_excluded);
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
      TORCH_CHECK(runtime->allocate(cell));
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
        adopt(cell, result.storage());
        add_tensor(0);
      } else {
        at::Tensor target = add_result();
        at::_ops::copy_::call(target, result, false);
      }
    }
    return true;
  } catch (const std::exception&) {
    return false;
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

  static c10::IValue boxed(const Number& number) {
    if (number.kind == Number::kFloat) return number.real;
    return number.kind == Number::kBool ? c10::IValue(number.whole != 0) : number.whole;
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
    if (argument.source == kScalar) return boxed(given.scalars[argument.positions[0]]);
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

}  // namespace eagerbackend
