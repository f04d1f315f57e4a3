// Records a call whose signature Python has bound before. The twin of `_dispatch/record.py`.
#pragma once

#include <torch/csrc/Dtype.h>

#include "queue.h"
#include "signature.h"
#include "storage.h"

namespace eagerbackend {

class Binding {
 public:
  explicit Binding(py::handle binding)
      : binding_(py::reinterpret_borrow<py::object>(binding)),
        recipe_(binding.attr("recipe")),
        scalars_(integers(binding.attr("template").attr("scalar_arguments"))),
        mutated_(integers(recipe_.attr("mutated"))),
        returned_(integers(binding.attr("returned"))),
        low_(py::float_(binding.attr("low"))),
        high_(py::float_(binding.attr("high"))),
        takes_infinity_(py::bool_(binding.attr("takes_infinity"))),
        is_guarded_(!binding.attr("guard").is_none()) {
    for (py::handle item : binding.attr("results")) {
      const auto fields = py::reinterpret_borrow<py::tuple>(item);
      const auto dtype = reinterpret_cast<THPDtype*>(fields[0].ptr())->scalar_type;
      results_.push_back({dtype, integers(fields[1]), integers(fields[2]), integer(fields[3])});
    }
  }

  // Replaces the arguments on the stack by the results. False if Python has to take the call.
  bool record(Operands& operands, Arguments arguments, torch::jit::Stack* stack) const {
    py::list scalars;
    if (!read_scalars(arguments, scalars)) return false;
    PackageLock lock;
    if (needs_care(operands)) {
      if (!submit_with_care(operands, scalars)) return false;
    } else {
      submit(operands, scalars);
    }
    torch::jit::drop(*stack, arguments.size());
    for (int64_t i : returned_) stack->emplace_back(i < 0 ? at::Tensor() : operands.all[i].tensor);
    return true;
  }

 private:
  static constexpr size_t kMostDistances = 16;

  struct Result {
    c10::ScalarType dtype;
    std::vector<int64_t> sizes, strides;
    int64_t nbytes;

    // What `_make_wrapper_subclass` makes: a storage that has a size and no memory.
    Operand make(py::handle device) const {
      c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes, at::DataPtr(nullptr, c10::kCPU),
                           c10::GetAllocator(c10::kMeta), true);
      storage.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
      py::object owner = own(THPStorage_Wrap(storage));
      py::object cell = give_cell(owner, device, nbytes, false);
      at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
          std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
          c10::scalarTypeToTypeMeta(dtype));
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
      return {std::move(tensor), std::move(owner), std::move(cell)};
    }
  };

  void submit(Operands& operands, py::handle scalars) const {
    move_to_device(operands);
    for (const Result& result : results_) {
      make_ours(operands.all.emplace_back(result.make(operands.device)).tensor);
    }
    const auto is_shifted = [](const Operand& one) { return one.tensor.storage_offset() != 0; };
    const bool shifted = std::any_of(operands.all.begin(), operands.all.end(), is_shifted);
    const py::object cells = cells_of(operands);
    const py::object offsets = shifted ? offsets_of(operands, 0) : py::none();
    const auto op = own(PyTuple_Pack(4, recipe_.ptr(), cells.ptr(), offsets.ptr(), scalars.ptr()));
    const py::object segment = queue::add(operands.device, op);
    if (!flag(package.options, NAME("fuse"))) {
      InsideDispatch state;
      call(package.flush_now, segment, NAME("fuse is off").text);
    } else if (queue::is_over_budget(segment)) {
      InsideDispatch state;
      call(package.enforce_budgets, segment);
    }
  }

  bool submit_with_care(Operands& operands, py::handle scalars) const {
    InsideDispatch state;
    const py::object cells = cells_of(operands), offsets = offsets_of(operands, results_.size());
    const py::object tensors = list_of(operands.all.size(), [&](size_t i) {
      return own(THPVariable_Wrap(operands.all[i].tensor));
    });
    py::object hurry;
    try {
      hurry = call(package.prepare, binding_, operands.device, tensors, cells, offsets, scalars);
    } catch (py::error_already_set& error) {
      if (error.matches(package.no_kernel)) return false;
      throw;
    }
    if (hurry.is_none() && harmless_.size() < kMostDistances && may_overlap(operands)) {
      harmless_.push_back(distances(operands));
    }
    for (const Result& result : results_) {
      const Operand& made = operands.all.emplace_back(result.make(operands.device));
      append(tensors, make_ours(made.tensor));
      append(cells, made.cell);
    }
    call(package.submit, recipe_, operands.device, tensors, cells, offsets, scalars, hurry);
    return true;
  }

  bool read_scalars(Arguments arguments, py::handle scalars) const {
    for (int64_t position : scalars_) {
      const c10::IValue number = as_number(arguments[position]);
      const double value = as_double(number);
      if (std::isinf(value) ? !takes_infinity_ : !(low_ <= value && value <= high_)) return false;
      append(scalars, number.isInt()      ? integer(number.toInt())
                      : number.isDouble() ? own(PyFloat_FromDouble(number.toDouble()))
                                          : py::object(py::bool_(number.toBool())));
    }
    return true;
  }

  bool needs_care(const Operands& operands) const {
    if (is_guarded_ || flag(package.options, NAME("verify"))) return true;
    if (!flag(operands.device, NAME("_is_host"))) return true;
    for (const Operand& one : operands.all) {
      if (!one.cell || flag(one.cell, NAME("loans"))) return true;
    }
    return may_overlap(operands);
  }

  // Layouts are part of the signature, so only the distances between operands vary.
  bool may_overlap(const Operands& operands) const {
    const std::vector<int64_t> found = distances(operands);
    return !found.empty() &&
           std::find(harmless_.begin(), harmless_.end(), found) == harmless_.end();
  }

  std::vector<int64_t> distances(const Operands& operands) const {
    std::vector<int64_t> found;
    for (int64_t written : mutated_) {
      const Operand& target = operands.all[written];
      for (int64_t i = 0; i < std::ssize(operands.all); ++i) {
        if (i == written || !operands.all[i].cell.is(target.cell)) continue;
        found.insert(found.end(), {written, i, byte_offset(operands.all[i]) - byte_offset(target)});
      }
    }
    return found;
  }

  static int64_t byte_offset(const Operand& one) {
    return one.tensor.storage_offset() * one.tensor.element_size();
  }

  void move_to_device(const Operands& operands) const {
    for (const Operand& one : operands.all) {
      if (flag(one.cell, NAME("attached")) && get(one.cell, NAME("buffer")).is_none()) {
        to_device(one.tensor.storage(), one.cell);
      }
    }
    for (int64_t written : mutated_) {
      if (flag(operands.all[written].cell, NAME("attached"))) detach(operands.all[written]);
    }
  }

  static py::object cells_of(const Operands& operands) {
    return list_of(operands.all.size(), [&](size_t i) {
      return operands.all[i].cell ? operands.all[i].cell : py::none();
    });
  }

  // In bytes, and then a zero for each of the results `to_come`.
  static py::object offsets_of(const Operands& operands, size_t to_come) {
    return list_of(operands.all.size() + to_come, [&](size_t i) {
      return integer(i < operands.all.size() ? byte_offset(operands.all[i]) : 0);
    });
  }

  py::object binding_, recipe_;
  std::vector<int64_t> scalars_, mutated_, returned_;
  std::vector<Result> results_;
  double low_, high_;
  bool takes_infinity_, is_guarded_;
  mutable std::vector<std::vector<int64_t>> harmless_;  // distances that Python has passed
};

}  // namespace eagerbackend
