// The tensors of a call, and ways to get at their values on the host.
#pragma once

#include <ATen/EmptyTensor.h>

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
  Device* device = nullptr;       // theirs, or else the mode's
  c10::Device place = c10::kCPU;  // where torch is told that the results are
  bool asks_for_cpu = false;

  // False for other subclasses, unusual tensors and other or mixed devices, which Python sorts out.
  bool collect(Values arguments, py::handle mode) {
    bool usual = std::ranges::all_of(arguments, [&](const c10::IValue& value) {
      return !value.isDevice() || ask_for(value.toDevice());
    });
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      usual = usual && (is_number(tensor) || add(tensor));
    });
    if (device == nullptr && !mode.is_none()) device = device_of(get(mode, NAME("device")));
    return usual && device != nullptr;
  }

  bool ask_for(c10::Device asked) {
    if (asked.is_cpu()) return asks_for_cpu = true;
    if (asked.type() != named.type) return false;
    if (!asked.has_index()) asked.set_index(integer(get(named.thread, NAME("index"))));
    if (asked.index() >= PyList_GET_SIZE(named.devices.ptr())) return false;
    device = device_of(PyList_GET_ITEM(named.devices.ptr(), asked.index()));
    return place = asked, true;
  }

  bool add(const at::Tensor& tensor) {
    if (!is_ordinary(tensor)) return false;
    Operand& operand = all.emplace_back(Operand{&tensor});
    if (!has_python_dispatch(tensor)) return tensor.is_cpu();
    if (!tensor.is_cpu()) place = tensor.device();
    if (!is_ours(tensor) || !(operand.cell = cell_of(storage_of(tensor)))) return false;
    if (device == nullptr) device = operand.cell->device;
    return device == operand.cell->device;
  }

  // Runs what is pending on them, and attaches them. False if that is for Python to do, as it is
  // for a download.
  bool bring_to_host(py::handle reason) const {
    const auto has_values = [&](const Operand& one) {
      const Cell* cell = one.cell;
      if (cell == nullptr) return true;
      const bool is_near = cell->attached || (device->is_host && cell->buffer);
      return is_near && !cell->error && cell->device == device;
    };
    if (!device->is_host && !std::ranges::all_of(all, has_values)) return false;
    while (Segment* segment = obstacle()) flush(*segment, reason);
    if (!may_act() || !std::ranges::all_of(all, has_values)) return false;
    for (const Operand& one : all) {
      if (one.cell) attach(*one.tensor, *one.cell);
      if (one.cell && one.is_written && !device->is_host) one.cell->buffer = {};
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

// Waits for a GPU's copy of a small tensor, unless the host has one.
inline at::Tensor copy_from_gpu(const at::Tensor& tensor, const Cell& cell, int64_t nbytes) {
  const at::Tensor copy =
      at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  if (cell.attached) return std::memcpy(copy.data_ptr(), tensor.const_data_ptr(), nbytes), copy;
  if (!cell.buffer || is_watched()) return {};
  const Cell held{.device = cell.device, .buffer = cell.buffer};  // from other threads
  {
    py::gil_scoped_release unlocked;
    const int64_t offset = tensor.storage_offset() * tensor.element_size();
    if (!runtime->read(held, offset, copy.data_ptr(), nbytes)) return {};
  }
  return count_in(package.counters, NAME("bytes_to_host").text, nbytes), copy;
}

// As in `_runtime/storage.py`. It is undefined where that has to do the work.
inline at::Tensor peek(const at::Tensor& tensor) {
  Operands operands;
  if (!may_act() || !operands.add(tensor) || operands.device == nullptr) return {};
  const Cell& cell = *operands.all[0].cell;
  const int64_t nbytes = extent_of(tensor);
  if (nbytes <= 0 || is_on_loan(cell)) return {};
  if (!cell.device->is_host) {
    if (nbytes > package.small_bytes || (!cell.attached && py::len(package.deferred))) return {};
    while (Segment* segment = cell.writer.segment) flush(*segment, NAME("read").text);
    return may_act() && !cell.error ? copy_from_gpu(tensor, cell, nbytes) : at::Tensor();
  }
  if (!operands.bring_to_host(NAME("read").text) || !cell.buffer || is_on_loan(cell)) return {};
  count_in(package.counters, NAME("bytes_to_host").text, tensor.nbytes());
  c10::DataPtr memory(
      cell.buffer->address, new Ref<Buffer>(cell.buffer),
      [](void* kept) { delete static_cast<Ref<Buffer>*>(kept); }, c10::kCPU);
  return plain_tensor(std::move(memory), cell.nbytes, tensor.scalar_type(), tensor.sizes(),
                      tensor.strides(), tensor.storage_offset());
}

}  // namespace eagerbackend
