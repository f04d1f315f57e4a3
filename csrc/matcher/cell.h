// Cells, and the storages and tensors that they belong to. `_runtime/storage.py` has the rules.
#pragma once

#include "package.h"

namespace eagerbackend {

inline bool is_on_loan(const Cell& cell) { return cell.loans && PyList_GET_SIZE(cell.loans) > 0; }

// A storage that the matcher made. Any other has its cell in the Python attribute `_cell`.
struct CellStorage final : c10::StorageImpl {
  CellStorage(Ref<Cell> own, c10::DataPtr memory)
      : StorageImpl(use_byte_size_t(), own->nbytes, std::move(memory), nullptr, false),
        cell(std::move(own)) {
    if (!cell->attached) set_throw_on_mutable_data_ptr();
  }
  ~CellStorage() override { cell->die(); }
  const Ref<Cell> cell;
};

inline Cell* cell_of(c10::StorageImpl& storage) {
  if (&typeid(storage) == &typeid(CellStorage)) return ((CellStorage&)storage).cell.get();
  PyObject* object = storage.pyobj_slot()->load_pyobj();
  return object ? cell_attribute(object) : nullptr;
}

// The cell takes over memory that torch allocated.
inline void adopt(Cell& cell, const c10::Storage& storage) {
  c10::DataPtr& memory = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  const auto free = memory.get_deleter();
  runtime->adopt(cell, memory.get(), storage.nbytes(), memory.release_context(), free);
}

inline c10::StorageImpl& storage_of(const at::TensorBase& tensor) {
  return *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// Points a storage at memory that its cell keeps alive, or at none.
template <typename Storage>
void point_at(Storage& storage, void* address, size_t nbytes) {
  Storage other(typename Storage::use_byte_size_t(), nbytes, {address, storage.device()}, nullptr,
                false);
  if (address == nullptr) other.set_throw_on_mutable_data_ptr();
  if constexpr (requires { storage.swap_data_ptr(other); }) {
    storage.swap_data_ptr(other);
  } else {  // as `_swap_fields` does, which has checked this layout
    std::swap_ranges((char*)&storage + 16, (char*)&storage + 72, (char*)&other + 16);
  }
}

inline void attach(const at::TensorBase& tensor, Cell& cell) {
  if (std::exchange(cell.attached, true)) return;
  point_at(storage_of(tensor), cell.buffer->address, cell.nbytes);
}

inline void detach(const at::TensorBase& tensor, Cell& cell) {
  if (!std::exchange(cell.attached, false)) return;
  cell.is_unchanged = cell.is_as_checked = false;
  point_at(storage_of(tensor), nullptr, cell.nbytes);
  PyObject* object = tensor.is_cpu() ? nullptr : storage_of(tensor).pyobj_slot()->load_pyobj();
  if (object && PyObject_DelAttr(object, NAME("_alias").text) < 0) PyErr_Clear();
}

inline bool is_ordinary(const at::TensorBase& tensor) {
  constexpr c10::DispatchKeySet unusual({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                         c10::DispatchKey::ZeroTensor,
                                         c10::DispatchKey::Functionalize});
  const c10::DispatchKeySet keys = tensor.key_set();
  const bool is_dense = keys.has(tensor.is_cpu() ? c10::DispatchKey::CPU : named.key);
  return is_dense && !keys.has_any(unusual);
}

inline bool has_python_dispatch(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

inline bool is_ours(const c10::TensorImpl& tensor) {
  PyObject* object = tensor.pyobj_slot()->load_pyobj();
  return object != nullptr && package.tensor_type.is(py::type::handle_of(object));
}

inline bool is_ours(const at::TensorBase& tensor) { return is_ours(*tensor.unsafeGetTensorImpl()); }

// Gives a tensor that Python has not seen yet the backend's class. This may run finalizers.
inline py::object make_ours(const at::TensorBase& tensor) {
  tensor.unsafeGetTensorImpl()->set_python_dispatch(true);
  return own(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(package.tensor_type.ptr())));
}

// Autograd makes two shallow copies of each result that it saves. Under a mode, torch's own way of
// making them calls `__torch_dispatch__`, past the dispatcher.
struct ResultTensor final : c10::TensorImpl {
  using Copy = c10::intrusive_ptr<c10::TensorImpl>;

  ResultTensor(c10::Storage&& storage, caffe2::TypeMeta dtype)
      : TensorImpl(std::move(storage), keys_for(storage), dtype) {}

  static c10::DispatchKeySet keys_for(const c10::Storage& storage) {
    return c10::DispatchKeySet(storage.device().is_cpu() ? c10::DispatchKey::CPU : named.key);
  }

  static at::Tensor like(const TensorImpl& model, const c10::VariableVersion& version,
                         bool may_change) {
    auto copy =
        c10::make_intrusive<ResultTensor>(c10::Storage(model.unsafe_storage()), model.dtype());
    copy_tensor_metadata(&model, copy.get(), version, may_change);
    copy->refresh_numel(), copy->refresh_contiguous();
    at::Tensor tensor(std::move(copy));
    return make_ours(tensor), tensor;
  }

  Copy shallow_copy_and_detach(const c10::VariableVersion& version,
                               bool may_change) const override {
    if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python)) {
      Gil gil;
      if (only_mode() && is_ours(*this)) {
        return like(*this, version, may_change).unsafeReleaseIntrusivePtr();
      }
    }
    return TensorImpl::shallow_copy_and_detach(version, may_change);
  }

  Copy shallow_copy_and_detach(c10::VariableVersion&& version, bool may_change) const override {
    return shallow_copy_and_detach(std::as_const(version), may_change);
  }
};

// A backend tensor in place of a view that torch has just made.
inline at::Tensor as_ours(const at::Tensor& view) {
  const c10::TensorImpl& model = *view.unsafeGetTensorImpl();
  return ResultTensor::like(model, model.version_counter(), true);
}

template <typename Impl = ResultTensor>
at::Tensor tensor_on(c10::intrusive_ptr<c10::StorageImpl> memory, c10::ScalarType dtype,
                     c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  c10::Storage storage(std::move(memory));
  const caffe2::TypeMeta type = c10::scalarTypeToTypeMeta(dtype);
  at::Tensor tensor;
  if constexpr (std::is_same_v<Impl, ResultTensor>) {
    tensor = at::detail::make_tensor<Impl>(std::move(storage), type);
  } else {
    tensor = at::detail::make_tensor<Impl>(std::move(storage), c10::DispatchKey::CPU, type);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

inline at::Tensor plain_tensor(c10::DataPtr memory, int64_t nbytes, c10::ScalarType dtype,
                               c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), nbytes,
                                                       std::move(memory), nullptr, false);
  return tensor_on<c10::TensorImpl>(std::move(storage), dtype, sizes, strides, offset);
}

// For an attached tensor, which has to outlive it.
inline at::Tensor cpu_alias(const at::Tensor& tensor) {
  c10::StorageImpl& storage = storage_of(tensor);
  return plain_tensor({const_cast<void*>(storage.data()), c10::kCPU}, storage.nbytes(),
                      tensor.scalar_type(), tensor.sizes(), tensor.strides(),
                      tensor.storage_offset());
}

// Whether nothing else can reach the memory of a tensor that a native kernel has just made.
inline bool is_new(const at::Tensor& tensor) {
  return is_ordinary(tensor) && tensor.storage().use_count() == 1 &&
         tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() == nullptr;
}

// A backend tensor that takes the place and the memory of a new one. A GPU gets a copy later.
inline at::Tensor adopted(const at::Tensor& fresh, Device* device, c10::Device place) {
  Ref<Cell> cell(runtime->new_cell(device, fresh.storage().nbytes(), true));
  cell->attached = true;
  c10::DataPtr memory;
  if (device->is_host) {
    adopt(*cell.get(), fresh.storage());
    memory = {cell->nbytes ? cell->buffer->address : (void*)cell.get(), place};
  } else {
    memory = storage_of(fresh).set_data_ptr({nullptr, c10::kCPU});
    memory.unsafe_set_device(place);
  }
  auto storage = c10::make_intrusive<CellStorage>(cell, std::move(memory));
  at::Tensor tensor = tensor_on(std::move(storage), fresh.scalar_type(), fresh.sizes(),
                                fresh.strides(), fresh.storage_offset());
  return make_ours(tensor), tensor;
}

inline int64_t span_of(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  int64_t elements = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    elements += (sizes[dim] - 1) * strides[dim];
  }
  return elements;
}

// The bytes that a tensor spans, or -1 if it reaches past its storage.
inline int64_t extent_of(const at::Tensor& tensor) {
  const int64_t span = span_of(tensor.sizes(), tensor.strides()), size = tensor.element_size();
  const int64_t end = (tensor.storage_offset() + span) * size;
  return span == 0 || std::cmp_less_equal(end, storage_of(tensor).nbytes()) ? span * size : -1;
}

// A backend tensor that has no values yet.
inline at::Tensor pending(Device* device, c10::Device place, c10::ScalarType dtype,
                          c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  Cell* cell = runtime->new_cell(device, span_of(sizes, strides) * c10::elementSize(dtype), true);
  auto storage = c10::make_intrusive<CellStorage>(cell, c10::DataPtr(nullptr, place));
  return tensor_on(std::move(storage), dtype, sizes, strides, 0);
}

// With these keys, torch makes views of a named tensor as it does of one without data.
inline c10::DispatchKeySet keys_for_views_of(const at::Tensor& tensor) {
  return tensor.is_cpu() ? c10::DispatchKeySet() : c10::DispatchKeySet(c10::DispatchKey::Meta);
}

}  // namespace eagerbackend
