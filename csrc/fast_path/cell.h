// Cells, and the storages and tensors that they belong to. `_runtime/storage.py` has the rules.
#pragma once

#include "cuda.h"
#include "host_arena.h"

namespace eagerbackend {

// As in `_runtime/queue.py`.
struct Account {
  int64_t promised = 0, credit = 0;
};

// Never freed, like the package's devices.
struct Device {
  explicit Device(py::handle device)
      : object(borrow(device).release()), is_host(flag(device.attr("target"), NAME("is_host"))) {
    if (is_host) {
      take_over_pool<HostArena>();
    } else {
      largest_buffer = integer(device.attr("target").attr("largest_buffer"));
    }
  }
  static Device* of(py::handle device) {
    return device.is_none() ? nullptr : &native_form<Device>(device, NAME("_native"));
  }

  // Whether the module can run its kernels. Python has to start a GPU first.
  bool connect() {
    if (arena != nullptr) return true;
    const py::object addresses = object.attr("_driver_addresses")();
    if (addresses.is_none()) return false;
    return take_over_pool<CudaArena>(*(cuda = CudaDriver::from(addresses))), true;
  }

  const py::handle object;
  const bool is_host;
  Account account;
  Arena* arena = nullptr;
  CudaDriver* cuda = nullptr;
  int64_t largest_buffer = INT64_MAX;

 private:
  template <typename Kind>
  void take_over_pool(const auto&... more) {
    arena = new Kind(integer(object.attr("_pool").attr("limit")), more...);
    object.attr("_pool").attr("arena") = py::cast(arena, py::return_value_policy::reference);
  }
};

struct Segment;

// A segment that uses a cell, and the cell's number there.
struct Use {
  Segment* segment = nullptr;
  int64_t slot = 0;
};

// Its fields are those of `Cell` in `_runtime/queue.py`.
struct Cell {
  Cell(Device* device, int64_t nbytes, bool is_alive)
      : is_alive(is_alive), device(device), nbytes(nbytes) {}
  ~Cell() { release_anywhere(loans), release_anywhere(error); }
  void end() { delete this; }
  // No memory has more, and sums of many must not overflow.
  int64_t counted_bytes() const { return std::min(nbytes, int64_t{1} << 46); }
  bool is_on_loan() const { return loans != nullptr && PyList_GET_SIZE(loans) > 0; }

  std::atomic<int> references = 0;
  std::atomic<bool> is_alive;
  bool attached = false, is_counted = false;
  int pins = 0;
  Device* device;
  int64_t nbytes;
  Ref<Buffer> buffer;
  Use writer;
  c10::SmallVector<Use, 1> readers;
  PyObject *loans = nullptr, *error = nullptr;
};

// Keeps a cell alive for as long as its storage.
struct Owner {
  explicit Owner(Ref<Cell> cell) : cell(std::move(cell)) {}
  Owner(const Owner&) = delete;
  ~Owner() { cell->is_alive = false; }
  Ref<Cell> cell;
};
inline PyTypeObject* owner_type;

// A storage that the module made. Any other has its `Owner` in the Python attribute `_cell`.
struct CellStorage final : c10::StorageImpl {
  CellStorage(Ref<Cell> cell, void* address)
      : StorageImpl(use_byte_size_t(), cell->nbytes, {address, c10::kCPU}, nullptr, false),
        owner(std::move(cell)) {
    if (address == nullptr) set_throw_on_mutable_data_ptr();
  }
  Owner owner;
};

// Null if there is none, and a Python cell if it was made before the module took over.
inline py::handle cell_attribute(c10::StorageImpl& storage) {
  PyObject* object = storage.pyobj_slot()->load_pyobj();
  PyObject* found = object ? PyObject_GetAttr(object, NAME("_cell").text) : nullptr;
  if (found == nullptr) return PyErr_Clear(), nullptr;
  return Py_DECREF(found), found;
}

inline Cell* cell_of(c10::StorageImpl& storage) {
  if (&typeid(storage) == &typeid(CellStorage)) return ((CellStorage&)storage).owner.cell.get();
  const py::handle found = cell_attribute(storage);
  if (!found || Py_TYPE(found.ptr()) != owner_type) return nullptr;
  auto* instance = reinterpret_cast<py::detail::instance*>(found.ptr());
  return instance->get_value_and_holder().value_ptr<Owner>()->cell.get();
}

inline c10::StorageImpl& storage_of(const at::TensorBase& tensor) {
  return *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// Points a storage at memory that its cell keeps alive, or at none.
template <typename Storage>
void point_at(Storage& storage, void* address, size_t nbytes) {
  Storage other(typename Storage::use_byte_size_t(), nbytes, {address, c10::kCPU}, nullptr, false);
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
  if (std::exchange(cell.attached, false)) point_at(storage_of(tensor), nullptr, cell.nbytes);
}

inline bool is_ordinary(const at::TensorBase& tensor) {
  constexpr c10::DispatchKeySet unusual({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                         c10::DispatchKey::ZeroTensor,
                                         c10::DispatchKey::Functionalize});
  const c10::DispatchKeySet keys = tensor.key_set();
  return keys.has(c10::DispatchKey::CPU) && !keys.has_any(unusual) && tensor.is_cpu();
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
      : TensorImpl(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype) {}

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

// Whether nothing else can reach the memory of a tensor that a native kernel has just made.
inline bool is_new(const at::Tensor& tensor) {
  return is_ordinary(tensor) && tensor.storage().use_count() == 1 &&
         tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() == nullptr;
}

// A backend tensor that takes the place and the memory of a new one.
inline at::Tensor adopted(const at::Tensor& fresh, Device* device) {
  Ref<Cell> cell(new Cell(device, fresh.storage().nbytes(), true));
  cell->buffer = device->arena->adopt(fresh.storage());
  cell->attached = true;
  auto storage = c10::make_intrusive<CellStorage>(cell, cell->buffer->address);
  if (cell->nbytes == 0) point_at<c10::StorageImpl>(*storage, cell.get(), 0);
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

}  // namespace eagerbackend
