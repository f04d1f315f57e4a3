// Makes device buffers. The twin of the usual cases in `_runtime/pool.py`.
#pragma once

#include <bit>

#include "package.h"

namespace eagerbackend::pool {

inline int64_t size_class(int64_t nbytes) {
  const int64_t width = std::bit_width(static_cast<uint64_t>(std::max<int64_t>(nbytes - 1, 0)));
  const int64_t step = int64_t{1} << std::max<int64_t>(width - 4, 6);
  return std::max<int64_t>((nbytes + step - 1) / step, 1) * step;
}

inline py::object counted_buffer(py::handle type, py::handle pool, py::handle block,
                                 py::handle address, py::handle capacity) {
  py::object buffer = blank(type);
  set(buffer, NAME("_pool"), pool);
  set(buffer, NAME("block"), block);
  set(buffer, NAME("address"), address);
  set(buffer, NAME("_capacity"), capacity);
  add_to(pool, NAME("allocated"), integer(capacity));
  const py::object allocated = get(pool, NAME("allocated"));
  if (integer(allocated) > integer(get(pool, NAME("peak")))) set(pool, NAME("peak"), allocated);
  return buffer;
}

inline py::object allocate(py::handle pool, py::handle nbytes) {
  const py::object capacity = integer(size_class(integer(nbytes)));
  PyObject* free = PyDict_GetItem(get(pool, NAME("_free")).ptr(), capacity.ptr());
  if (free == nullptr || items(free).empty()) return call(get(pool, NAME("allocate")), nbytes);
  const auto entry = py::reinterpret_borrow<py::object>(items(free).back());
  PySequence_DelItem(free, -1);
  add_to(pool, NAME("cached"), -integer(capacity));
  return counted_buffer(package.buffer_type, pool, items(entry)[0], items(entry)[1], capacity);
}

}  // namespace eagerbackend::pool
