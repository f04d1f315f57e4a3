// Adds ops to the package's queue, and retires them. The twin of `Queue` in `_graph/pending.py`.
#pragma once

#include "package.h"

namespace eagerbackend {

inline bool has_key(py::handle dict, py::handle key) {
  return !dict.is_none() && PyDict_Contains(dict.ptr(), key.ptr()) > 0;
}

inline void add_key(py::handle dict, py::handle key) {
  if (PyDict_SetItem(dict.ptr(), key.ptr(), Py_None) < 0) throw py::error_already_set();
}

inline bool remove_key(py::handle dict, py::handle key) {
  return has_key(dict, key) && PyDict_DelItem(dict.ptr(), key.ptr()) == 0;
}

// A `PendingOp`.
struct Op {
  explicit Op(py::handle op) : Op(items(op)) {}
  explicit Op(std::span<PyObject*> op)
      : recipe(op[0]), cells(items(op[1])), offsets(op[2]), scalars(items(op[3])) {}

  py::handle recipe;
  std::span<PyObject*> cells;
  py::handle offsets;
  std::span<PyObject*> scalars;
};

namespace queue {

inline py::object merge(py::object a, py::object b) {
  if (a.is_none() || a.is(b)) return b;
  if (items(get(a, NAME("ops"))).size() < items(get(b, NAME("ops"))).size()) std::swap(a, b);
  const py::object into = get(a, NAME("ops")), moving = get(b, NAME("ops"));
  for (py::handle op : items(moving)) {
    for (py::handle cell : Op(op).cells) {
      if (get(cell, NAME("writer")).is(b)) set(cell, NAME("writer"), a);
      if (py::object readers = get(cell, NAME("readers")); remove_key(readers, b)) {
        add_key(readers, a);
      }
    }
    append(into, op);
  }
  remove_key(get(package.queue, NAME("segments")), b);
  return a;
}

inline py::object another_reader(py::handle cell, py::handle segment) {
  const py::object readers = get(cell, NAME("readers"));
  PyObject* reader;
  for (Py_ssize_t i = 0; !readers.is_none() && PyDict_Next(readers.ptr(), &i, &reader, nullptr);) {
    if (reader != segment.ptr()) return py::reinterpret_borrow<py::object>(reader);
  }
  return {};
}

inline void note_reader(py::handle cell, py::handle segment) {
  py::object readers = get(cell, NAME("readers"));
  if (has_key(readers, segment)) return;
  if (readers.is_none()) set(cell, NAME("readers"), readers = py::dict());
  add_key(readers, segment);
  add_to(package.queue, NAME("newly_held"), integer(get(cell, NAME("nbytes"))));
}

// Runs no Python code, so Ctrl-C cannot leave the queue half changed.
inline py::object add(py::handle device, py::handle pending) {
  const Op op(pending);
  const py::object mutated = get(op.recipe, NAME("mutated"));
  py::object segment = py::none();
  for (py::handle cell : op.cells) {
    if (py::object writer = get(cell, NAME("writer")); !writer.is_none()) {
      segment = merge(segment, writer);
    }
  }
  for (py::handle operand : items(mutated)) {
    while (py::object other = another_reader(op.cells[integer(operand)], segment)) {
      segment = merge(segment, other);
    }
  }
  if (segment.is_none()) {
    segment = blank(package.segment_type);
    set(segment, NAME("device"), device);
    set(segment, NAME("ops"), py::list());
    add_key(get(package.queue, NAME("segments")), segment);
  }
  const size_t created = PyDict_GET_SIZE(get(op.recipe, NAME("created")).ptr());
  for (py::handle cell : op.cells.last(created)) set(cell, NAME("writer"), segment);
  for (py::handle cell : op.cells) {
    if (get(cell, NAME("writer")).is_none()) note_reader(cell, segment);
  }
  for (py::handle operand : items(mutated))
    set(op.cells[integer(operand)], NAME("writer"), segment);
  append(get(segment, NAME("ops")), pending);
  add_to(package.queue, NAME("op_count"), 1);
  return segment;
}

// Forgets the first `count` of the segment's `ops`, and queues the rest anew.
inline void retire(py::handle segment, py::handle ops, std::span<PyObject*> cells, size_t count) {
  for (py::handle cell : cells) {
    if (get(cell, NAME("writer")).is(segment)) set(cell, NAME("writer"), py::none());
    remove_key(get(cell, NAME("readers")), segment);
  }
  remove_key(get(package.queue, NAME("segments")), segment);
  add_to(package.queue, NAME("op_count"), -static_cast<int64_t>(items(ops).size()));
  set(segment, NAME("ops"), py::list());
  const py::object device = get(segment, NAME("device"));
  for (py::handle op : items(ops).subspan(count)) add(device, op);
}

inline bool is_over_budget(py::handle segment) {
  return std::ssize(items(get(segment, NAME("ops")))) >= package.segment_ops ||
         integer(get(package.queue, NAME("op_count"))) > package.total_ops ||
         integer(get(package.queue, NAME("newly_held"))) > package.dead_bytes;
}

}  // namespace queue
}  // namespace eagerbackend
