// Runs the first ops of a segment, by the program that Python has made for ops like them.
#pragma once

#include "host_stream.h"
#include "plan.h"
#include "queue.h"

namespace eagerbackend {

constexpr int64_t kMostPlannedOps = 1 << 17, kLeastWeight = 16;
inline auto& programs = *new Cache<std::shared_ptr<Program>>(kMostPlannedOps);

// Why a task is left to `_runtime/executor.py`. If that is empty, Python knows why.
using Obstacle = const char*;

// It is planned first and claimed later. In between, anything may happen to the segment.
class Run {
 public:
  struct Step {
    std::shared_ptr<Plan> plan;  // null for a library call
    size_t first_output;
    bool is_loaded = false, is_ready = false;
  };

  // The segment has to be free.
  Run(Segment& segment, size_t count)
      : segment(segment),
        device(*segment.device),
        count(std::min(count, segment.ops.size())),
        threads(openmp.has_teams() ? integer(own(PyObject_CallNoArgs(package.thread_count.ptr())))
                                   : 1),
        alive(segment.alive(this->count)),
        seen_ops_(segment.ops.size()) {
    alive.push_back(reinterpret_cast<int64_t>(&device));
    if (const auto* found = programs.find(key())) program = *found, is_planned = find_plans();
  }

  // Each of `planned` is a plan with its formula's outputs, or None.
  void follow(py::handle tasks, py::handle planned) {
    if (!segment.is_free()) return;
    if (!program) {
      program = std::make_shared<Program>(tasks, alive.size());
      programs.add(key(), program, std::max<int64_t>(count, kLeastWeight));
    }
    if ((is_planned = find_plans())) return;
    // A formula may overflow here and not in Python, or its plan may have been evicted since.
    steps.clear(), outputs.resize(0), is_planned = true;
    for (py::handle pair : planned) {
      steps.push_back(
          {pair.is_none() ? nullptr : std::make_shared<Plan>(pair[py::int_(0)]), outputs.size()});
      for (py::handle output : pair.is_none() ? py::tuple() : py::tuple(pair[py::int_(1)])) {
        outputs.push_back(number_of(output).whole);
      }
    }
  }

  // Notes which tasks are known to need Python, and tells whether there is none.
  bool is_ready() {
    if (!is_planned || !segment.is_free()) return false;
    bool all = true;
    for (size_t number = 0; number < steps.size(); ++number) {
      Step& step = steps[number];
      step.is_ready = step.plan ? step.plan->is_ready() : can_call(program->tasks[number].ops[0]);
      step.is_loaded =
          step.is_ready || (step.plan && !get(step.plan->object, NAME("launchers")).is_none());
      all = all && step.is_ready;
    }
    return all;
  }

  // From here on it has to be finished.
  bool claim() {
    if (!is_planned || !segment.is_free()) return false;
    // Ops that have joined since may need its inputs.
    if (segment.ops.size() != seen_ops_) std::ranges::copy(segment.alive(count), alive.begin());
    plan_memory();
    // Nothing more can reach a dead cell, so it can be let go without the GIL.
    for (size_t slot = 0; slot + 1 < alive.size(); ++slot) {
      if (!alive[slot]) segment.forget(*segment.cells[slot].get());
    }
    return segment.is_running = true;
  }

  // Runs tasks until there is none left, or one meets an obstacle; that one has written nothing.
  // With a `supervisor`, Python starts each launch and each library call.
  Obstacle advance(py::handle supervisor) {
    if (supervisor.is_none()) supervisor = {};
    py::gil_scoped_release unlocked;
    for (; position < steps.size(); skip()) {
      const Step& step = steps[position];
      const Task& task = program->tasks[position];
      if (!step.plan) {
        if (supervisor || !call(task.ops[0])) return "";
        called_.push_back(segment.ops[task.ops[0]].recipe);
      } else if (!(supervisor ? step.is_loaded : step.is_ready)) {
        return "";
      } else if (const Obstacle met = launch(task, step, supervisor)) {
        return met;
      }
    }
    return submit(), nullptr;
  }

  // False if torch's kernel is not at hand, or has failed.
  bool call(int64_t op) {
    bool has_run = false;
    segment.with_arguments(op, [&](const Recipe& recipe, const Arguments& given) {
      const auto has_values = [](Cell* cell) { return !cell->error && runtime->allocate(*cell); };
      has_run =
          steps[position].is_ready &&
          std::ranges::all_of(given.cells.first(given.cells.size() - recipe.created), has_values) &&
          recipe.library_call->run(given);
    });
    return has_run;
  }

  void release(int64_t slot) {
    if (!alive[slot]) segment.cells[slot] = {};
  }

  void skip() {
    for (int64_t slot : program->tasks[position++].released) release(slot);
  }

  // What has not run is queued again, for Python.
  void finish(py::handle reason) {
    add_to_counters(reason);
    const auto unfinished = std::span(program->tasks).subspan(position);
    if (std::ranges::any_of(unfinished, &Task::has_turned_cells)) restore_layouts();
    Words rest;
    for (const Task& task : unfinished) rest.append(task.ops);
    for (size_t op = count; op < segment.ops.size(); ++op) rest.push_back(op);
    block_ = {};
    queue.retire(segment, rest, position < steps.size());
    // A loop that leaves a result unread would hold on to its inputs, and shift later addresses.
    queue.drop_unwanted(kSegmentsTidied);
  }

  Segment& segment;
  Device& device;
  const size_t count;
  const int threads;
  std::vector<int64_t> alive;  // for each cell, whether it is needed afterwards; then the device
  std::shared_ptr<Program> program;
  bool is_planned = false;
  std::vector<Step> steps;
  SmallVector<int64_t, 512> outputs;
  size_t position = 0;
  bool has_spare_memory = true;  // for optional copies

 private:
  static constexpr int64_t kFreshBytesOnGpu = 1 << 20, kSegmentsTidied = 8;

  Key key() const {
    const Segment::Op& last = segment.ops[count - 1];
    return {{segment.wiring.data(), last.wiring}, alive, last.hash};
  }

  bool find_plans() {
    steps.clear(), steps.reserve(program->tasks.size()), outputs.resize(0);
    SmallVector<int64_t, 512> inputs;
    for (const Task& task : program->tasks) {
      Step& step = steps.emplace_back(nullptr, outputs.size());
      if (task.plans.is_none()) continue;
      inputs.resize(0), inputs.push_back(threads);
      for (int64_t op : task.sized_ops) inputs.append(segment.inputs_of(op));
      if (!(step.plan = Variants<Plan>::find(task.plans, inputs.data(), outputs))) return false;
    }
    return true;
  }

  // The run has to end even if a signal's handler raises meanwhile.
  void restore_layouts() try {
    package.restore_layouts(segment.shared_from_this(), program->object, position);
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable(__func__);
  }

  bool can_call(int64_t op) const {
    if (!package.matcher || !flag(package.options, NAME("fast_path"))) return false;
    const Recipe& recipe = *segment.ops[op].recipe;
    if (!recipe.library_call)
      recipe.library_call.reset(package.matcher->new_library_call(recipe.object.ptr()));
    return recipe.library_call != nullptr;
  }

  // Temporaries are scratch buffers, and the cells that a kernel makes and that die in this run.
  void plan_memory() {
    SmallVector<Temporary, 64> temporaries;
    places_.resize(alive.size());
    std::ranges::fill(places_, kUnseen);
    for (int number = 0; number < std::ssize(steps); ++number) {
      Step& step = steps[number];
      const Task& task = program->tasks[number];
      scratch_places_.push_back(temporaries.size());
      if (!step.plan) {
        for (int64_t slot : task.slots) places_[slot] = std::max(places_[slot], kNone);
        continue;
      }
      for (int64_t i = 0; i < step.plan->scratch_count; ++i) {
        temporaries.push_back({outputs[step.first_output + i], number, number});
      }
      for (int64_t stored : step.plan->stored_cells) {
        const int64_t slot = task.slots[stored];
        if (places_[slot] != kUnseen) continue;
        const Cell& cell = *segment.cells[slot].get();
        const bool is_temporary = program->ends[slot] >= 0 && !alive[slot] && !cell.buffer &&
                                  cell.writer.segment == &segment;
        places_[slot] = is_temporary ? temporaries.size() : kNone;
        if (is_temporary) temporaries.push_back({cell.nbytes, number, program->ends[slot]});
      }
    }
    if (temporaries.size() < 2) return;
    if (!program->memory || !std::ranges::equal(temporaries, program->memory->temporaries)) {
      program->memory =
          std::make_shared<MemoryPlan>(temporaries, device.is_host ? 0 : kFreshBytesOnGpu);
    }
    memory_ = program->memory;
  }

  Ref<Buffer> take(int place, int64_t nbytes) {
    Arena& arena = device.stream->arena();
    if (!memory_ || place < 0 || memory_->offsets[place] == MemoryPlan::kUnplanned) {
      return arena.allocate(nbytes);
    }
    try {
      if (!block_) block_ = arena.allocate(memory_->nbytes);
    } catch (const std::bad_alloc&) {
      return memory_.reset(), arena.allocate(nbytes);
    }
    return part_of(block_, memory_->offsets[place], nbytes);
  }

  // All memory is taken before the first launch, so that a lack of it leaves nothing half done.
  Obstacle launch(const Task& task, const Step& step, py::handle supervisor) {
    const Plan& plan = *step.plan;
    const int64_t* own_outputs = outputs.data() + step.first_output;
    const auto extent = [](const Ref<Buffer>& buffer, int64_t nbytes) {
      return Extent{buffer->address, round_up(nbytes + !nbytes, 64)};
    };
    SmallVector<Extent, 64> extents;
    std::vector<Ref<Buffer>> scratch;
    extents.resize(task.slots.size());
    std::vector<std::tuple<Cell*, KeptCopies::Key, Ref<Buffer>>> to_keep;
    Words skipped;
    try {
      device.stream->prepare(threads);
      for (int64_t stored : plan.stored_cells) {
        Cell& cell = *segment.cells[task.slots[stored]].get();
        if (cell.error) return "an earlier op failed";
        if (!cell.buffer) cell.buffer = take(places_[task.slots[stored]], cell.nbytes);
        extents[stored] = extent(cell.buffer, cell.nbytes);
      }
      for (int64_t i = 0; i < plan.scratch_count; ++i) {
        scratch.push_back(take(scratch_places_[position] + i, own_outputs[i]));
        extents.push_back(extent(scratch.back(), own_outputs[i]));
      }
      for (const Prepared& one : plan.prepared) {
        Cell& source = *segment.cells[task.slots[one.source]].get();
        const int64_t nbytes = own_outputs[scratch.size()];
        const KeptCopies::Key key = plan.key_of(one, own_outputs);
        const auto [kept, is_worth_keeping] = kept_copies.find(source, key, nbytes);
        const bool is_made = !kept && (!one.is_optional || (is_worth_keeping && has_spare_memory));
        scratch.push_back(is_made ? take(kNone, nbytes) : kept);
        extents.push_back(scratch.back() ? extent(scratch.back(), nbytes) : Extent{});
        if (!is_made) skipped.append(one.launches);
        if (is_made && is_worth_keeping) to_keep.emplace_back(&source, key, scratch.back());
      }
    } catch (const std::bad_alloc&) {
      scratch.clear(), to_keep.clear();
      const bool may_fit = kept_copies.clear() | std::exchange(has_spare_memory, false);
      return may_fit ? launch(task, step, supervisor) : "memory ran short";
    }
    SmallVector<Number, 32> numbers;
    for (int64_t op : task.ops) numbers.append(segment.scalars_of(op));
    numbers.append(plan.constants);
    for (size_t number = 0; number < plan.launches.size(); ++number) {
      if (std::ranges::count(skipped, number)) continue;
      Words block;
      SmallVector<Extent, 48> buffers;
      plan.launches[number].fill(block, buffers, own_outputs, extents.data(), numbers);
      if (supervisor) {
        supervised(supervisor, plan, number, block, buffers);
      } else {
        device.stream->launch(plan.launches[number].code, block, buffers);
      }
    }
    for (const auto& [source, key, buffer] : to_keep) kept_copies.keep(*source, key, buffer);
    launches_ += plan.launches.size() - skipped.size(), compiled_ops_ += task.aten_calls;
    return nullptr;
  }

  // Python may start other code in its place, with other first words, and more than once.
  void supervised(py::handle supervisor, const Plan& plan, size_t number, const Words& block,
                  std::span<const Extent> buffers) {
    py::gil_scoped_acquire locked;
    const py::cpp_function start([&](const std::shared_ptr<Code>& code, py::handle first_words) {
      Words changed{std::span<const int64_t>(block)};
      std::ranges::copy(integers(first_words), changed.begin());
      py::gil_scoped_release unlocked;
      device.stream->launch(code, changed, buffers);
    });
    supervisor(plan.object, number, tuple_of(block, [](int64_t word) { return word; }), start);
  }

  // A stream that fails stays so, and says why at the next read.
  void submit() try {
    if (launches_ > 0) device.stream->submit();
  } catch (const std::exception&) {
  }

  void add_to_counters(py::handle reason) const {
    const auto table = [](Name& name) { return PyDict_GetItem(package.counters.ptr(), name.text); };
    for (const Recipe* recipe : called_) count_in(table(NAME("library_calls")), recipe->name, 1);
    count_in(package.counters, NAME("launches").text, launches_);
    count_in(package.counters, NAME("cache_hits").text, launches_);
    count_in(package.counters, NAME("compiled_ops").text, compiled_ops_);
    if (std::ranges::any_of(std::span(program->tasks).first(position), &Task::aten_calls)) {
      count_in(table(NAME("flush_reasons")), reason, 1);
    }
  }

  static constexpr int kUnseen = -2, kNone = -1;
  const size_t seen_ops_;
  SmallVector<int, 64> places_, scratch_places_;  // in the memory plan: of cells, and by task
  std::shared_ptr<const MemoryPlan> memory_;
  Ref<Buffer> block_;
  SmallVector<const Recipe*, 16> called_;
  int64_t launches_ = 0, compiled_ops_ = 0;
};

inline bool is_observed() {
  return PyList_GET_SIZE(package.listeners.ptr()) > 0 ||
         own(PyObject_CallNoArgs(package.is_profiling.ptr())).ptr() == Py_True;
}

// Runs the first `count` ops of a segment, unless that is known to take Python.
inline bool run_known(Segment& segment, size_t count, py::handle reason) {
  // Python may be halfway through a change while it holds its lock.
  if (!segment.is_free() || segment.needs_python || *package.lock_depth || is_observed())
    return false;
  Run run(segment, count);
  if (!run.is_ready() || !run.claim()) return false;
  try {
    run.advance(Py_None);
  } catch (const std::exception&) {  // the stream stays failed, so Python will meet this again
  }
  while (*package.lock_depth) {  // another thread has taken the lock meanwhile
    py::gil_scoped_release unlocked;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return run.finish(reason), true;
}

// Runs the oldest segments until half of the queue's budgets are left. Gives one that takes Python.
inline std::shared_ptr<Segment> run_oldest(py::handle reason) {
  while (queue.is_full(2)) {
    if (!run_known(*queue.segments.front(), SIZE_MAX, reason)) return queue.segments.front();
  }
  return nullptr;
}

}  // namespace eagerbackend
