// Runs a segment whose program Python has planned, loaded and run before, on the CPU.
// The twin of `bind` in `_graph/plan.py` and of the usual case in `_engine/flush.py`.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "key.h"
#include "launch.h"
#include "pool.h"
#include "queue.h"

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
    is_alive.resize(cells.size());
    for (py::handle op : items(ops).subspan(count)) {
      for (PyObject* cell : Op(op).cells) {
        if (size_t number = number_of(cell, 0); number < is_alive.size()) is_alive[number] = true;
      }
    }
    for (size_t i = 0; i < is_alive.size(); ++i) {
      is_alive[i] = is_alive[i] || !call(get(cells[i], NAME("owner"))).is_none();
    }
    key.add_all(is_alive);
  }

  py::handle segment;
  py::object device, ops;
  size_t count;
  Key key;
  c10::SmallVector<PyObject*, 32> cells, scalars;  // `cells` ends in those of later ops alone
  Words bases, is_alive;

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
    const size_t number = cells.size() < kFewCells
                              ? std::find(cells.begin(), cells.end(), cell) - cells.begin()
                              : number_among_many(cell);
    if (number == cells.size()) cells.push_back(cell), bases.push_back(base);
    return number;
  }

  size_t number_among_many(PyObject* cell) {
    while (numbers_.size() < cells.size())
      numbers_.emplace(cells[numbers_.size()], numbers_.size());
    const auto found = numbers_.find(cell);
    return found == numbers_.end() ? cells.size() : found->second;
  }

  static constexpr size_t kFewCells = 32;  // a search of so many beats a hash table
  ska::flat_hash_map<PyObject*, size_t> numbers_;
};

class Program {
 public:
  Program(const Run& run, py::handle program, py::handle directs)
      : scratch_(program.attr("plan").attr("scratch")),
        sizes_(program.attr("plan").attr("sizes")),
        stored_(integers(program.attr("plan").attr("stored_cells"))),
        aten_calls_(integer(program.attr("aten_calls"))) {
    append(kept_, program);
    for (py::handle op : items(run.ops).first(run.count)) append(kept_, Op(op).recipe);
    const py::object launches = program.attr("plan").attr("launches");
    for (size_t i = 0; i < items(launches).size(); ++i) {
      words_ += launches_.emplace_back(items(launches)[i], items(directs)[i]).size();
    }
  }

  // False, with nothing computed, if there is an obstacle for Python to deal with.
  bool execute(Run& run, py::handle reason) const {
    py::list scratch;
    Words addresses, blocks(words_);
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
  bool allocate(const Run& run, py::handle scratch, Words& addresses) const try {
    const py::object pool = get(run.device, NAME("_pool"));
    addresses.resize(run.is_alive.size());
    for (int64_t number : stored_) {
      const py::handle cell = run.cells[number];
      py::object buffer = get(cell, NAME("buffer"));
      if (buffer.is_none()) {
        if (!get(cell, NAME("error")).is_none()) return false;
        set(cell, NAME("buffer"), buffer = pool::allocate(pool, get(cell, NAME("nbytes"))));
      }
      addresses[number] = integer(get(buffer, NAME("address"))) + run.bases[number];
    }
    for (py::handle nbytes : items(scratch_)) {
      const py::object buffer = pool::allocate(pool, nbytes);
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
    if (aten_calls_ > 0) count_in(get(package.counters, NAME("flush_reasons")), reason);
  }

  py::object scratch_, sizes_;
  py::list kept_;  // the code, and the recipes whose addresses are in the key
  std::vector<int64_t> stored_;
  std::vector<Launch> launches_;
  int64_t aten_calls_;
  size_t words_ = 0;
};

constexpr size_t kMostPrograms = 1024;
inline auto& programs = *new Cache<Program>;  // guarded by the GIL, and never freed

// Runs the first `count` ops of a segment, if their program is known.
inline bool run_known(py::handle segment, size_t count, py::handle reason) {
  Run run(segment, count);
  const std::shared_ptr<Program> program = programs.find(run.key);
  return program && program->execute(run, reason);
}

// `is_alive` is what `program` was planned for: a tensor may have died since.
inline void learn_program(py::handle segment, size_t count, py::handle is_alive, py::handle program,
                          py::handle directs) {
  const Run run(segment, count);
  if (!c10::IntArrayRef(run.is_alive).equals(integers(is_alive))) return;
  programs.add(run.key, std::make_shared<Program>(run, program, directs), kMostPrograms);
}

inline void flush(py::handle segment, py::handle reason) {
  if (run_known(segment, items(get(segment, NAME("ops"))).size(), reason)) return;
  call(package.flush, segment, reason);
}

}  // namespace eagerbackend
