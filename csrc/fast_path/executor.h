// Runs segments on the CPU or on CUDA, by the programs that Python has made for them.
#pragma once

#include "launch.h"
#include "queue.h"

namespace eagerbackend {

// As in `_runtime/programs.py`.
struct Task {
  explicit Task(py::handle task)
      : ops(integers(task.attr("ops"))),
        slots(integers(task.attr("slots"))),
        released(integers(task.attr("released"))),
        aten_calls(integer(task.attr("aten_calls"))),
        plans(task.attr("plans")) {}

  std::vector<int64_t> ops, slots, released;
  int64_t aten_calls;
  py::object plans;
};
using Program = std::vector<Task>;

constexpr int64_t kMostPlannedOps = 1 << 17, kLeastWeight = 16;
inline auto& programs = *new Cache<std::shared_ptr<Program>>(kMostPlannedOps);

inline Key key_of(const Segment& segment, size_t count, std::vector<int64_t>& alive) {
  alive.push_back(reinterpret_cast<int64_t>(segment.device));
  const Segment::Op& last = segment.ops[count - 1];
  return {{segment.wiring.data(), last.wiring}, alive, last.hash};
}

inline void remember(Segment& segment, size_t count, py::handle is_alive, py::handle tasks) {
  std::vector<int64_t> alive = integers(is_alive);
  const Key key = key_of(segment, count, alive);
  if (!segment.device->connect() || programs.find(key)) return;
  const auto program = std::make_shared<Program>();
  for (py::handle task : tasks) program->emplace_back(task);
  programs.add(key, program, std::max<int64_t>(count, kLeastWeight));
}

class Run {
 public:
  Run(Segment& segment, size_t count)
      : segment_(segment), count_(count), threads_(thread_count()), alive_(segment.alive(count)) {}

  // False if Python has to plan or load something first.
  bool prepare() {
    const auto* found = programs.find(key_of(segment_, count_, alive_));
    if (found == nullptr) return false;
    program_ = *found;
    c10::SmallVector<int64_t, 512> inputs;
    for (const Task& task : *program_) {
      auto& [plan, first_output] = plans_.emplace_back(nullptr, outputs_.size());
      if (task.plans.is_none()) continue;
      inputs.assign(1, threads_);
      for (int64_t op : task.ops) {
        const auto own = segment_.inputs_of(op);
        inputs.append(own.begin(), own.end());
      }
      plan = Variants<Plan>::find(task.plans, inputs.data(), outputs_);
      if (!plan || !plan->is_ready()) return false;
    }
    return true;
  }

  // What an obstacle keeps from running is queued again, for Python.
  void execute(py::handle reason) {
    segment_.is_running = true;
    // Nothing more can reach a dead cell, so it can be let go without the GIL.
    for (size_t slot = 0; slot + 1 < alive_.size(); ++slot) {
      if (!alive_[slot]) segment_.forget(*segment_.cells[slot].get());
    }
    size_t done = 0;
    {
      py::gil_scoped_release unlocked;
      c10::impl::ForceDispatchKeyGuard native(package.native_included, package.native_excluded);
      CudaDriver::Current current(segment_.device->cuda);
      while (done < program_->size() && run_task(done)) ++done;
    }
    count(done, reason);
    std::vector<int64_t> rest;
    for (const Task& task : std::span(*program_).subspan(done)) {
      rest.insert(rest.end(), task.ops.begin(), task.ops.end());
    }
    for (size_t op = count_; op < segment_.ops.size(); ++op) rest.push_back(op);
    queue.retire(segment_, rest, done < program_->size());
  }

 private:
  bool run_task(size_t number) try {
    const Task& task = (*program_)[number];
    const auto& [plan, first_output] = plans_[number];
    if (!(plan ? launch(task, *plan, outputs_.data() + first_output) : call(task.ops[0]))) {
      return false;
    }
    for (int64_t slot : task.released) segment_.cells[slot] = {};
    return true;
  } catch (const std::exception&) {
    return false;
  }

  static bool has_memory(Cell& cell) {
    if (cell.error == nullptr && !cell.buffer)
      cell.buffer = cell.device->arena->allocate(cell.nbytes);
    return cell.error == nullptr;
  }

  bool call(int64_t op) {
    const Recipe& recipe = *segment_.ops[op].recipe;
    const auto cells = segment_.cells_of(op);
    for (size_t i = 0; i + recipe.created < cells.size(); ++i) {
      if (!has_memory(*cells[i])) return false;
    }
    recipe.library_call->run({cells, segment_.inputs_of(op), segment_.scalars_of(op)});
    return true;
  }

  // All memory is taken before the first launch, so that a lack of it leaves nothing half done.
  bool launch(const Task& task, const Plan& plan, const int64_t* outputs) {
    char* tiles = segment_.device->is_host ? Tiles::for_team(threads_) : nullptr;
    Words addresses;
    addresses.resize_for_overwrite(task.slots.size());
    for (int64_t number : plan.stored_cells) {
      Cell& cell = *segment_.cells[task.slots[number]].get();
      if (!has_memory(cell)) return false;
      addresses[number] = reinterpret_cast<int64_t>(cell.buffer->address);
    }
    c10::SmallVector<Ref<Buffer>, 8> scratch;
    for (int64_t nbytes : std::span(outputs, plan.scratch_count)) {
      scratch.push_back(segment_.device->arena->allocate(nbytes));
      addresses.push_back(reinterpret_cast<int64_t>(scratch.back()->address));
    }
    c10::SmallVector<Number, 32> numbers;
    for (int64_t op : task.ops) {
      const auto own = segment_.scalars_of(op);
      numbers.append(own.begin(), own.end());
    }
    numbers.append(plan.constants.begin(), plan.constants.end());
    for (const Launch& one : plan.launches) {
      one.start(outputs, addresses, numbers, threads_, tiles, segment_.device->cuda);
    }
    return true;
  }

  void count(size_t done, py::handle reason) const {
    int64_t launches = 0, compiled = 0, calls = 0;
    for (size_t number = 0; number < done; ++number) {
      const Task& task = (*program_)[number];
      calls += task.aten_calls;
      if (const auto& plan = plans_[number].first) {
        launches += plan->launches.size(), compiled += task.aten_calls;
      } else {
        count_in(counter(NAME("library_calls")), segment_.ops[task.ops[0]].recipe->name, 1);
      }
    }
    count_in(package.counters, NAME("launches").text, launches);
    count_in(package.counters, NAME("cache_hits").text, launches);
    count_in(package.counters, NAME("compiled_ops").text, compiled);
    if (calls > 0) count_in(counter(NAME("flush_reasons")), reason, 1);
  }

  Segment& segment_;
  const size_t count_;
  const int threads_;
  std::vector<int64_t> alive_;
  std::shared_ptr<Program> program_;
  c10::SmallVector<std::pair<std::shared_ptr<Plan>, size_t>, 8> plans_;
  c10::SmallVector<int64_t, 256> outputs_;
};

// Runs the first `count` ops of a segment, if all that they need is known.
inline bool run_known(Segment& segment, size_t count, py::handle reason) {
  const bool is_free = segment.is_queued && !segment.is_running && !segment.needs_python;
  const Device& device = *segment.device;
  const bool has_failed = device.cuda && *device.cuda->failure;
  if (!is_free || !device.arena || has_failed || !may_act() || is_watched()) return false;
  Run run(segment, std::min(count, segment.ops.size()));
  return run.prepare() && (run.execute(reason), true);
}

// Afterwards, anything may have changed.
inline void flush(Segment& segment, py::handle reason) {
  if (run_known(segment, SIZE_MAX, reason)) return;
  InsideDispatch state;
  package.flush(segment.shared_from_this(), reason);
}

}  // namespace eagerbackend
