// The C++ forms of the programs and plans of `_runtime/programs.py`.
#pragma once

#include "memory_plan.h"
#include "package.h"
#include "stream.h"

namespace eagerbackend {

inline Number number_of(py::handle value) {
  if (PyFloat_Check(value.ptr())) return Number::of(PyFloat_AS_DOUBLE(value.ptr()));
  if (PyBool_Check(value.ptr())) return Number::of(value.ptr() == Py_True);
  return Number::of(static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(value.ptr())));
}

struct Launch {
  explicit Launch(py::handle launch)
      : words(integers(launch.attr("words"))),
        operands(integers(launch.attr("operands"))),
        scalars(integers(launch.attr("scalars"))),
        is_written(operands.size()) {
    const py::object kernel = launch.attr("kernel");
    for (py::handle dtype : kernel.attr("scalars")) {
      const auto name = dtype.cast<std::string>();
      float_bits.push_back(name == "f64" ? 64 : name == "f32" ? 32 : 0);
    }
    for (py::handle store : kernel.attr("stores")) {
      is_written[integer(kernel.attr("accesses")[store.attr("access")].attr("buffer"))] = true;
    }
  }

  // `numbers` are the ops' scalars and the plan's constants.
  void fill(Words& block, auto& buffers, const int64_t* outputs, const Extent* extents,
            std::span<const Number> numbers) const {
    block.append({outputs + words[0], outputs + words[1]});
    for (size_t i = 0; i < operands.size(); ++i) {
      Extent& buffer = buffers.push_back(extents[operands[i]]);
      buffer.is_written = is_written[i];
      block.push_back(reinterpret_cast<int64_t>(buffer.address));
    }
    for (size_t i = 0; i < scalars.size(); ++i) {
      const size_t source = scalars[i], count = numbers.size();
      const Number number = source < count ? numbers[source] : Number::of(outputs[source - count]);
      block.push_back(float_bits[i] == 64   ? std::bit_cast<int64_t>(number.real)
                      : float_bits[i] == 32 ? std::bit_cast<uint32_t>(float(number.real))
                                            : number.whole);
    }
  }

  std::vector<int64_t> words, operands, scalars;
  std::vector<char> is_written, float_bits;
  std::shared_ptr<Code> code;
};

// A scratch buffer that some launches fill from one cell alone.
struct Prepared {
  explicit Prepared(py::handle prepared)
      : source(integer(prepared.attr("source"))),
        digest(integer(prepared.attr("digest"))),
        launches(integers(prepared.attr("launches"))),
        is_optional(prepared.attr("is_optional").cast<bool>()) {}

  int64_t source, digest;
  std::vector<int64_t> launches;
  bool is_optional;
};

struct Plan {
  explicit Plan(py::handle plan)
      : object(borrow(plan)),
        stored_cells(integers(plan.attr("stored_cells"))),
        scratch_count(integer(plan.attr("scratch_count"))) {
    for (py::handle constant : plan.attr("constants")) constants.push_back(number_of(constant));
    for (py::handle launch : plan.attr("launches")) launches.emplace_back(launch);
    for (py::handle one : plan.attr("prepared")) prepared.emplace_back(one);
  }

  std::vector<int64_t> key_of(const Prepared& one, const int64_t* outputs) const {
    std::vector<int64_t> key{one.digest};
    for (int64_t number : one.launches) {
      const std::vector<int64_t>& words = launches[number].words;
      key.insert(key.end(), outputs + words[0] + kScheduleWords, outputs + words[1]);
    }
    return key;
  }

  // Whether its kernels are loaded, and each can start without Python.
  bool is_ready() {
    if (is_ready_) return true;
    const py::object launchers = get(object, NAME("launchers"));
    if (launchers.is_none()) return false;
    WithoutCollection quiet;
    auto launch = launches.begin();
    for (py::handle launcher : launchers) {
      const py::object code = py::getattr(launcher, "code", launcher);
      if (code.is_none()) return false;
      launch++->code = code.cast<std::shared_ptr<Code>>();
    }
    return is_ready_ = true;
  }

  py::object object;
  std::vector<int64_t> stored_cells;
  int64_t scratch_count;
  std::vector<Number> constants;
  std::vector<Launch> launches;
  std::vector<Prepared> prepared;  // their buffers follow the other scratch buffers

 private:
  static constexpr int64_t kScheduleWords = 6;
  bool is_ready_ = false;
};

struct Task {
  explicit Task(py::handle task)
      : ops(integers(task.attr("ops"))),
        sized_ops(integers(task.attr("sized_ops"))),
        slots(integers(task.attr("slots"))),
        released(integers(task.attr("released"))),
        aten_calls(integer(task.attr("aten_calls"))),
        has_turned_cells(py::len(task.attr("turned")) > 0),
        plans(task.attr("plans")) {}

  std::vector<int64_t> ops, sized_ops, slots, released;
  int64_t aten_calls;
  bool has_turned_cells;
  py::object plans;  // None for a library call
};

struct Program {
  Program(py::handle program, size_t slot_count) : object(borrow(program)), ends(slot_count, -1) {
    for (py::handle task : program) {
      for (int64_t slot : tasks.emplace_back(task).released) ends[slot] = tasks.size() - 1;
    }
  }

  py::object object;
  std::vector<Task> tasks;
  std::vector<int> ends;                     // for each cell, the task that releases it, or -1
  std::shared_ptr<const MemoryPlan> memory;  // of its last run
};

}  // namespace eagerbackend
