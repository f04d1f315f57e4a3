// Ties storages to cells, on host devices. The twin of `_engine/storage.py`, which has the rules.
#pragma once

#include "flush.h"
#include "operands.h"

namespace eagerbackend {

inline py::object give_cell(py::handle storage, py::handle device, int64_t nbytes, bool attached) {
  py::object cell = blank(package.cell_type);
  set(cell, NAME("device"), device);
  set(cell, NAME("nbytes"), integer(nbytes));
  set(cell, NAME("owner"), own(PyWeakref_NewRef(storage.ptr(), nullptr)));
  set(cell, NAME("buffer"), Py_None);
  set(cell, NAME("writer"), Py_None);
  set(cell, NAME("readers"), Py_None);
  set(cell, NAME("attached"), attached ? Py_True : Py_False);
  set(cell, NAME("loans"), integer(int64_t{0}));
  set(cell, NAME("error"), Py_None);
  set(storage, NAME("_cell"), cell);
  return cell;
}

template <typename Storage>
void swap_memory(const Storage& a, const Storage& b) {
  if constexpr (requires { a.unsafeGetStorageImpl()->swap_data_ptr(*b.unsafeGetStorageImpl()); }) {
    a.unsafeGetStorageImpl()->swap_data_ptr(*b.unsafeGetStorageImpl());
  } else {
    call(package.swap_memory, own(THPStorage_Wrap(a)), own(THPStorage_Wrap(b)));
  }
}

// Points a storage at memory that something else keeps alive.
inline void lend_memory(const c10::Storage& storage, void* address, size_t nbytes) {
  swap_memory(storage, c10::Storage(c10::Storage::use_byte_size_t(), nbytes, {address, c10::kCPU}));
}

inline void to_device(const c10::Storage& storage, py::handle cell) {
  void* address = storage.mutable_data();
  const py::object nbytes = integer(storage.nbytes());
  c10::Storage owner(c10::Storage::use_byte_size_t(), storage.nbytes(), {address, c10::kCPU});
  const py::object pool = get(get(cell, NAME("device")), NAME("_pool"));
  const py::object buffer =
      pool::counted_buffer(package.adopted_buffer_type, pool, own(THPStorage_Wrap(owner)),
                           own(PyLong_FromVoidPtr(address)), nbytes);
  set(cell, NAME("nbytes"), nbytes);
  set(cell, NAME("buffer"), buffer);
  swap_memory(storage, owner);
}

inline void adopt(const c10::Storage& storage, py::handle device) {
  const py::object cell = give_cell(own(THPStorage_Wrap(storage)), device, storage.nbytes(), true);
  if (std::cmp_greater(storage.nbytes(), package.small_bytes)) to_device(storage, cell);
}

inline void detach(const Operand& one) {
  set(one.cell, NAME("attached"), Py_False);
  lend_memory(one.tensor.storage(), nullptr, integer(get(one.cell, NAME("nbytes"))));
  one.tensor.storage().unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
}

inline void compute(py::handle cell, py::handle reason) {
  if (py::object writer = get(cell, NAME("writer")); !writer.is_none()) flush(writer, reason);
}

inline void attach(const Operand& one, py::handle reason) {
  if (flag(one.cell, NAME("attached"))) return;
  compute(one.cell, reason);
  const py::object buffer = get(one.cell, NAME("buffer"));
  if (buffer.is_none()) {
    call(package.attach, one.storage, one.cell, reason);
    return;
  }
  void* address = PyLong_AsVoidPtr(get(buffer, NAME("address")).ptr());
  lend_memory(one.tensor.storage(), address, integer(get(one.cell, NAME("nbytes"))));
  set(one.cell, NAME("attached"), Py_True);
}

inline void flush_readers(py::handle cell, py::handle reason) {
  while (py::object reader = queue::another_reader(cell, py::none())) flush(reader, reason);
}

}  // namespace eagerbackend
