// The tensors of a call, and ways to get at their values on the host.
#pragma once

#include "cell.h"

namespace eagerbackend {

using Values = c10::ArrayRef<c10::IValue>;

inline bool is_number(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

template <typename Visit>
void for_each_tensor(Values values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) visit(value.toTensor());
    } else if (value.isList()) {
      for_each_tensor(value.toListRef(), visit);
    }
  }
}

// Afterwards, anything may have changed.
inline void flush(Segment& segment, py::handle reason) {
  if (runtime->run_known(segment, reason.ptr())) return;
  const py::object object = own(runtime->object_of(segment));
  InsideDispatch state;
  package.flush(object, reason);
}

// A plain tensor has no cell.
struct Operand {
  const at::Tensor* tensor;
  Cell* cell = nullptr;
  bool is_written = false;

  bool is_foreign() const { return cell == nullptr || is_on_loan(*cell); }
};

struct Operands {
  c10::SmallVector<Operand, 8> all;
  Device* device = nullptr;  // theirs, or else the mode's

  // False for other subclasses, unusual tensors and other or mixed devices, which Python sorts out.
  bool collect(Values arguments, py::handle mode) {
    bool usual = std::ranges::none_of(arguments, [](const c10::IValue& value) {
      return value.isDevice() && !value.toDevice().is_cpu();
    });
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      usual = usual && (is_number(tensor) || add(tensor));
    });
    if (device == nullptr && !mode.is_none()) device = device_of(get(mode, NAME("device")));
    return usual && device != nullptr;
  }

  bool add(const at::Tensor& tensor) {
    if (!is_ordinary(tensor)) return false;
    Operand& operand = all.emplace_back(Operand{&tensor});
    if (!has_python_dispatch(tensor)) return true;
    if (!is_ours(tensor) || !(operand.cell = cell_of(storage_of(tensor)))) return false;
    if (device == nullptr) device = operand.cell->device;
    return device == operand.cell->device;
  }

  // Runs what is pending on them, and attaches them. False if that is for Python to do.
  bool bring_to_host(py::handle reason) const {
    if (!device->is_host) return false;
    while (Segment* segment = obstacle()) flush(*segment, reason);
    const auto has_values = [&](const Operand& one) {
      const Cell* cell = one.cell;
      return !cell || (!cell->error && cell->device == device && (cell->attached || cell->buffer));
    };
    if (!may_act() || !std::ranges::all_of(all, has_values)) return false;
    for (const Operand& one : all) {
      if (one.cell) attach(*one.tensor, *one.cell);
    }
    return true;
  }

 private:
  Segment* obstacle() const {
    for (const Operand& one : all) {
      if (one.cell == nullptr) continue;
      if (one.cell->writer.segment) return one.cell->writer.segment;
      if (one.is_written && !one.cell->readers.empty()) return one.cell->readers[0].segment;
    }
    return nullptr;
  }
};

// The cell of a backend tensor whose values can be read on the host now, or else null.
inline Cell* readable(const at::Tensor& tensor) {
  Operands operands;
  if (!may_act() || !operands.add(tensor) || operands.device == nullptr) return nullptr;
  Cell* cell = operands.all[0].cell;
  const int64_t end = tensor.storage_offset() + span_of(tensor.sizes(), tensor.strides());
  if (!operands.bring_to_host(NAME("read").text)) return nullptr;
  return std::cmp_less_equal(end * tensor.element_size(), storage_of(tensor).nbytes()) ? cell
                                                                                       : nullptr;
}

// Returns None where `_runtime/storage.py` has to do the work.
inline py::object peek(py::handle object) {
  const at::Tensor& tensor = unpack(object);
  const Cell* cell = readable(tensor);
  if (cell == nullptr || !cell->buffer || is_on_loan(*cell)) return py::none();
  count_in(package.counters, NAME("bytes_to_host").text, tensor.nbytes());
  c10::DataPtr memory(
      cell->buffer->address, new Ref<Buffer>(cell->buffer),
      [](void* kept) { delete static_cast<Ref<Buffer>*>(kept); }, c10::kCPU);
  return own(
      THPVariable_Wrap(plain_tensor(std::move(memory), cell->nbytes, tensor.scalar_type(),
                                    tensor.sizes(), tensor.strides(), tensor.storage_offset())));
}

}  // namespace eagerbackend
