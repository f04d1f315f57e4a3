// Runs a segment whose program Python has planned, loaded and run before, on the CPU.
// The twin of `bind` in `_graph/plan.py` and of the usual case in `_engine/flush.py`.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <cmath>

#include "key.h"
#include "queue.h"

namespace at {
int get_num_threads();
}

namespace eagerbackend {

// The first `count` ops of a segment, with their cells numbered in order of use.
struct Run {
  Run(py::handle segment, size_t count)
      : segment(segment),
        device(get(segment, NAME("device"))),
        ops(get(segment, NAME("ops"))),
        count(count) {
    key.add(reinterpret_cast<int64_t>(device.ptr()));
    for (py::handle op : items(ops).first(count)) bind(Op(op));
    std::vector<bool> is_needed_later(cells.size());
    for (py::handle op : items(ops).subspan(count)) {
      for (PyObject* cell : Op(op).cells) {
        if (size_t number = number_of(cell, 0); number < is_needed_later.size()) {
          is_needed_later[number] = true;
        }
      }
    }
    for (size_t i = 0; i < is_needed_later.size(); ++i) {
      key.add(is_needed_later[i] || !call(get(cells[i], NAME("owner"))).is_none());
    }
  }

  py::handle segment;
  py::object device, ops;
  size_t count;
  Key key;
  std::vector<PyObject*> cells, scalars;
  std::vector<int64_t> bases;

 private:
  void bind(const Op& op) {
    key.add(reinterpret_cast<int64_t>(op.recipe.ptr()));
    scalars.insert(scalars.end(), op.scalars.begin(), op.scalars.end());
    for (size_t i = 0; i < op.cells.size(); ++i) {
      const int64_t offset = op.offsets.is_none() ? 0 : integer(items(op.offsets)[i]);
      const size_t number = number_of(op.cells[i], offset & -8);
      key.add(number, offset - bases[number]);
    }
  }

  size_t number_of(PyObject* cell, int64_t base) {
    const auto [entry, is_new] = numbers_.emplace(cell, cells.size());
    if (is_new) cells.push_back(cell), bases.push_back(base);
    return entry->second;
  }

  ska::flat_hash_map<PyObject*, size_t> numbers_;
};

// From a `DirectLaunch`: a function, and a parameter block that lacks its bases and scalars.
class Launch {
 public:
  Launch(py::handle launch, py::handle direct)
      : label_("iree::" + std::string(py::str(launch.attr("label")))),
        operands_(integers(launch.attr("operands"))),
        slots_(integers(launch.attr("scalars"))),
        words_(integers(direct.attr("words"))),
        function_(reinterpret_cast<Function>(integer(direct.attr("function")))),
        team_(reinterpret_cast<Team>(integer(direct.attr("team")))) {
    for (py::handle dtype : launch.attr("kernel").attr("scalars"))
      dtypes_.push_back(py::str(dtype));
  }

  size_t size() const { return words_.size() + operands_.size() + slots_.size(); }

  // False if a scalar needs Python's conversion.
  bool write(int64_t* block, std::span<int64_t> addresses, std::span<PyObject*> scalars) const {
    block = std::copy(words_.begin(), words_.end(), block);
    for (int64_t operand : operands_) *block++ = addresses[operand];
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (!convert(scalars[slots_[i]], dtypes_[i], *block++)) return false;
    }
    return true;
  }

  void start(int64_t* block) const {
    RECORD_FUNCTION(label_, c10::ArrayRef<const c10::IValue>());
    team_ ? team_(function_, block, at::get_num_threads(), 0) : function_(block);
  }

 private:
  using Function = void (*)(void*);
  using Team = void (*)(Function, void*, unsigned, unsigned);

  static bool convert(PyObject* scalar, const std::string& dtype, int64_t& word) {
    if (dtype[0] == 'f') {
      const double value = PyFloat_AsDouble(scalar);
      word = dtype == "f64" ? std::bit_cast<int64_t>(value) : std::bit_cast<uint32_t>(float(value));
    } else if (PyFloat_Check(scalar)) {
      if (!(std::fabs(PyFloat_AS_DOUBLE(scalar)) < 0x1p63)) return false;
      word = static_cast<int64_t>(PyFloat_AS_DOUBLE(scalar));
    } else {
      word = PyLong_AsLongLong(scalar);
    }
    return PyErr_Occurred() == nullptr || (PyErr_Clear(), false);
  }

  std::string label_;
  std::vector<int64_t> operands_, slots_, words_;
  std::vector<std::string> dtypes_;
  Function function_;
  Team team_;
};

class Program {
 public:
  Program(const Run& run, py::handle program, py::handle directs)
      : plan_(program.attr("plan")),
        scratch_(plan_.attr("scratch")),
        sizes_(plan_.attr("sizes")),
        stored_(integers(plan_.attr("stored_cells"))),
        aten_calls_(integer(program.attr("aten_calls"))) {
    append(kept_, program);
    for (py::handle op : items(run.ops).first(run.count)) append(kept_, Op(op).recipe);
    const py::object launches = plan_.attr("launches");
    for (size_t i = 0; i < items(launches).size(); ++i) {
      words_ += launches_.emplace_back(items(launches)[i], items(directs)[i]).size();
    }
  }

  // False, with nothing computed, if there is an obstacle for Python to deal with.
  bool execute(Run& run, py::handle reason) const {
    py::list scratch;
    std::vector<int64_t> addresses, blocks(words_);
    if (!allocate(run, scratch, addresses)) return false;
    for (PyObject* size : items(sizes_)) run.scalars.push_back(size);
    int64_t* block = blocks.data();
    for (const Launch& launch : launches_) {
      if (!launch.write(std::exchange(block, block + launch.size()), addresses, run.scalars)) {
        return false;
      }
    }
    {
      py::gil_scoped_release unlocked;
      block = blocks.data();
      for (const Launch& launch : launches_)
        launch.start(std::exchange(block, block + launch.size()));
    }
    queue::retire(run.segment, run.ops, run.cells, run.count);
    count(reason);
    return true;
  }

 private:
  bool allocate(const Run& run, py::handle scratch, std::vector<int64_t>& addresses) const try {
    const py::object allocate = get(get(run.device, NAME("_pool")), NAME("allocate"));
    addresses.resize(integer(get(plan_, NAME("cell_count"))));
    for (int64_t number : stored_) {
      const py::handle cell = run.cells[number];
      py::object buffer = get(cell, NAME("buffer"));
      if (buffer.is_none()) {
        if (!get(cell, NAME("error")).is_none()) return false;
        set(cell, NAME("buffer"), buffer = call(allocate, get(cell, NAME("nbytes"))));
      }
      addresses[number] = integer(get(buffer, NAME("address"))) + run.bases[number];
    }
    for (py::handle nbytes : items(scratch_)) {
      const py::object buffer = call(allocate, nbytes);
      append(scratch, buffer);
      addresses.push_back(integer(get(buffer, NAME("address"))));
    }
    return true;
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_RuntimeError)) return false;  // out of memory
    throw;
  }

  void count(py::handle reason) const {
    add_to(package.counters, NAME("launches"), launches_.size());
    add_to(package.counters, NAME("cache_hits"), launches_.size());
    add_to(package.counters, NAME("compiled_ops"), aten_calls_);
    if (aten_calls_ == 0) return;
    const py::object reasons = get(package.counters, NAME("flush_reasons"));
    PyObject* before = PyDict_GetItem(reasons.ptr(), reason.ptr());
    reasons[reason] = integer((before ? integer(before) : 0) + 1);
  }

  py::object plan_, scratch_, sizes_;
  py::list kept_;  // the code, and the recipes whose addresses are in the key
  std::vector<int64_t> stored_;
  std::vector<Launch> launches_;
  int64_t aten_calls_;
  size_t words_ = 0;
};

}  // namespace eagerbackend
