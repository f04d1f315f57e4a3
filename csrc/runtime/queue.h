// Recorded ops that have not run, in segments that are independent of each other.
//
// Ops read and write cells, which stand for storages, so views and in-place ops need no special
// treatment. Two ops share a segment when one writes a cell that the other touches; a read
// therefore runs one segment and leaves the others pending.
#pragma once

#include <list>

#include "kept_copies.h"

namespace eagerbackend {

// It lives as long as its Python `object`, which `_ir/recipe.py` describes.
struct Recipe {
  explicit Recipe(py::handle recipe)
      : object(recipe),
        name(recipe.attr("name")),
        is_heavy(recipe.attr("is_heavy").cast<bool>()),
        serial(integer(recipe.attr("serial"))),
        mutated(integers(recipe.attr("mutated"))),
        created(py::len(recipe.attr("created"))) {}
  static const Recipe& of(py::handle recipe) { return native_form<Recipe>(recipe, NAME("native")); }

  py::handle object;
  py::object name;
  bool is_heavy;
  int64_t serial;
  std::vector<int64_t> mutated;
  size_t created;
  mutable std::unique_ptr<LibraryCall> library_call;  // from the matcher
};

// For a program that times its work: an op runs even if nothing can see its result.
inline bool runs_discarded = false;

// Nothing joins one that `is_running`. Until it is retired, its first ops stay as they are.
//
// Its `wiring` has the serial number of each op's recipe, and the slots of its cells. It is
// hashed as it grows, so that running the segment takes one lookup.
struct Segment : std::enable_shared_from_this<Segment> {
  // Each count is the total up to the end of this op.
  struct Op {
    const Recipe* recipe;
    py::object keep_recipe;
    uint32_t wiring, inputs, scalars, cells;
    uint64_t hash;
  };

  std::span<const int64_t> slots_of(size_t op) const {
    return part(wiring, op, &Op::wiring).subspan(1);
  }
  std::span<const int64_t> inputs_of(size_t op) const { return part(inputs, op, &Op::inputs); }
  std::span<const Number> scalars_of(size_t op) const { return part(scalars, op, &Op::scalars); }

  void with_arguments(size_t op, const auto& use) const {
    SmallVector<Cell*, 16> own;
    for (int64_t slot : slots_of(op)) own.push_back(cells[slot].get());
    use(*ops[op].recipe, Arguments{own, inputs_of(op), scalars_of(op)});
  }

  bool is_free() const { return is_queued && !is_running; }

  // For each cell of the first `count` ops, whether it is needed after them.
  std::vector<int64_t> alive(size_t count) const {
    std::vector<int64_t> flags(ops[count - 1].cells);
    for (size_t slot = 0; slot < flags.size(); ++slot) flags[slot] = cells[slot]->is_alive;
    for (size_t op = count; op < ops.size(); ++op) {
      for (size_t slot : slots_of(op)) {
        if (slot < flags.size()) flags[slot] = true;
      }
    }
    if (runs_discarded) keep_discarded(count, flags);
    return flags;
  }

  void forget(Cell& cell) const {
    if (cell.writer.segment == this) cell.writer = {};
    const auto found = std::ranges::find(cell.readers, this, &Use::segment);
    if (found != cell.readers.end()) cell.readers.erase(found);
  }

  Device* device;
  bool is_queued = true, is_running = false;
  bool needs_python = false;  // it has met an obstacle
  int64_t promised = 0;       // its part of the device's
  unsigned long thread = 0;   // that recorded its last op
  std::vector<Op> ops;
  SmallVector<int64_t, 16> wiring, inputs;
  SmallVector<Number, 2> scalars;
  std::vector<Ref<Cell>> cells;
  std::list<std::shared_ptr<Segment>>::iterator place;

 private:
  void keep_discarded(size_t count, std::vector<int64_t>& flags) const {
    std::vector<int64_t> used = flags;
    for (size_t op = count; op-- > 0;) {
      const auto slots = slots_of(op);
      SmallVector<int64_t, 16> written;
      for (int64_t operand : ops[op].recipe->mutated) written.push_back(slots[operand]);
      written.append(slots.last(ops[op].recipe->created));
      const auto is_used = [&](int64_t slot) { return used[slot]; };
      if (!written.empty() && std::ranges::none_of(written, is_used)) flags[written[0]] = true;
      for (int64_t slot : slots) used[slot] = true;
    }
  }

  template <typename T, size_t kRoom>
  std::span<const T> part(const SmallVector<T, kRoom>& all, size_t op, uint32_t Op::* end) const {
    return {all.data() + (op ? ops[op - 1].*end : 0), all.data() + ops[op].*end};
  }
};

class Queue {
 public:
  // No segment that the op has to follow may be running.
  Segment& append(Device* device, const Recipe& recipe, const Arguments& given) {
    Segment* segment = nullptr;
    for (Cell* cell : given.cells) {
      if (cell->writer.segment) segment = merge(segment, cell->writer.segment);
    }
    for (int64_t operand : recipe.mutated) {
      while (Segment* other = another_reader(*given.cells[operand], segment)) {
        segment = merge(segment, other);
      }
    }
    for (Cell* cell : given.cells) {  // readers are searched one by one
      if (cell->readers.size() < kMostReaders) continue;
      if (Segment* last = cell->readers.end()[-1].segment; !last->is_running)
        segment = merge(segment, last);
    }
    if (segment == nullptr) segment = open(device);
    ++op_count;
    for (const Cell* cell : given.cells.last(recipe.created)) {
      segment->promised += counted_bytes(*cell), device->promised += counted_bytes(*cell);
    }
    segment->thread = PyThread_get_thread_ident();
    return add(*segment, recipe, given), *segment;
  }

  // Takes a segment out, and queues those of its ops that are in `rest` anew.
  void retire(Segment& segment, std::span<const int64_t> rest, bool needs_python = false) {
    for (const Ref<Cell>& cell : segment.cells) {
      if (!cell) continue;
      if (cell->writer.segment == &segment && cell->buffer) new_bytes += cell->nbytes;
      segment.forget(*cell.get());
    }
    op_count -= segment.ops.size(), segment.device->promised -= segment.promised;
    for (int64_t op : rest) {
      segment.with_arguments(op, [&](const Recipe& recipe, const Arguments& given) {
        append(segment.device, recipe, given).needs_python |= needs_python;
      });
    }
    close(segment);
  }

  // Makes one segment on each device of what this thread has recorded.
  void join_own() {
    if (*package.lock_depth != 0) return;  // another thread may be halfway through a change
    std::unordered_map<Device*, Segment*> joined;
    for (const auto& segment : std::vector(segments.begin(), segments.end())) {
      if (segment->thread != PyThread_get_thread_ident() || segment->is_running) continue;
      Segment*& own = joined[segment->device];
      own = merge(own, segment.get());
    }
  }

  // Of the `count` newest segments, forgets those whose results no tensor can see.
  void drop_unwanted(size_t count) {
    for (auto place = segments.end(); place != segments.begin() && count-- > 0;) {
      Segment& segment = **std::prev(place);
      const auto is_wanted = [&](auto& cell) {
        return cell->is_alive && cell->writer.segment == &segment;
      };
      if (segment.is_running || runs_discarded ||
          std::any_of(segment.cells.rbegin(), segment.cells.rend(), is_wanted)) {
        --place;
      } else {
        retire(segment, {});
      }
    }
  }

  // Those that have memory and that only a segment keeps, with the segment.
  std::vector<std::pair<Ref<Cell>, std::shared_ptr<Segment>>> dead_cells() const {
    std::vector<std::pair<Ref<Cell>, std::shared_ptr<Segment>>> found;
    for (const auto& segment : segments) {
      for (const Ref<Cell>& cell : segment->cells) {
        if (segment->is_running) break;
        if (!cell->is_alive && cell->buffer) found.emplace_back(cell, segment);
      }
    }
    return found;
  }

  // No memory has more, and sums of many must not overflow.
  static int64_t counted_bytes(const Cell& cell) { return std::min(cell.nbytes, int64_t{1} << 46); }

  bool is_full(int share = 1) const {
    return op_count > package.total_ops / share || std::ssize(segments) > package.segments / share;
  }

  bool keeps_gpu_waiting(const Segment& segment) const {
    return !segment.device->is_host && std::ssize(segment.ops) >= package.head_start_ops &&
           segment.ops.back().recipe->is_heavy;
  }

  bool is_over_budget(const Segment& segment) const {
    return keeps_gpu_waiting(segment) || std::ssize(segment.ops) >= package.segment_ops ||
           is_full() || new_bytes > package.dead_bytes;
  }

  std::list<std::shared_ptr<Segment>> segments;  // oldest first
  int64_t op_count = 0;
  int64_t new_bytes = 0;  // that it has seen come into use, since Python last reset this

 private:
  static constexpr size_t kMostSpares = 16, kMostReaders = 1024;

  static Segment* another_reader(const Cell& cell, const Segment* segment) {
    for (const Use& use : cell.readers) {
      if (use.segment != segment) return use.segment;
    }
    return nullptr;
  }

  void add(Segment& segment, const Recipe& recipe, const Arguments& given) {
    uint64_t hash = mix(segment.ops.empty() ? 0 : segment.ops.back().hash, recipe.serial);
    segment.wiring.push_back(recipe.serial);
    for (size_t operand = 0; operand < given.cells.size(); ++operand) {
      const auto is_same = [&](int64_t other) {
        return given.cells[other] == given.cells[operand];
      };
      const bool is_written = operand + recipe.created >= given.cells.size() ||
                              std::ranges::any_of(recipe.mutated, is_same);
      const int64_t slot = slot_for(segment, *given.cells[operand], is_written);
      hash = mix(hash, segment.wiring.push_back(slot));
    }
    segment.inputs.append(given.inputs), segment.scalars.append(given.scalars);
    segment.ops.push_back({&recipe, borrow(recipe.object), uint32_t(segment.wiring.size()),
                           uint32_t(segment.inputs.size()), uint32_t(segment.scalars.size()),
                           uint32_t(segment.cells.size()), hash});
  }

  int64_t slot_for(Segment& segment, Cell& cell, bool is_written) {
    if (cell.writer.segment == &segment) return cell.writer.slot;
    auto use = std::ranges::find(cell.readers, &segment, &Use::segment);
    if (use == cell.readers.end()) {
      use = &cell.readers.push_back({&segment, std::ssize(segment.cells)});
      segment.cells.emplace_back(&cell);
      if (!std::exchange(cell.is_counted, true)) {
        segment.device->credit -= counted_bytes(cell);
        if (!is_written) new_bytes += cell.nbytes;
      }
    }
    const int64_t slot = use->slot;
    if (is_written) {
      cell.writer = *use, cell.readers.erase(use);
      kept_copies.forget(cell), cell.is_as_checked = false;
    }
    return slot;
  }

  Segment* merge(Segment* a, Segment* b) {
    if (a == nullptr || a == b) return b;
    if (a->ops.size() < b->ops.size()) std::swap(a, b);
    for (const Ref<Cell>& cell : b->cells) b->forget(*cell.get());
    for (size_t op = 0; op < b->ops.size(); ++op) {
      b->with_arguments(op, [&](auto& recipe, const auto& given) { add(*a, recipe, given); });
    }
    a->needs_python |= b->needs_python, a->promised += b->promised;
    return close(*b), a;
  }

  Segment* open(Device* device) {
    if (spares_.empty()) spares_.push_back(std::make_shared<Segment>());
    segments.splice(segments.end(), spares_, spares_.begin());
    Segment& segment = *segments.back();
    segment.ops.reserve(4), segment.cells.reserve(4);
    segment.place = std::prev(segments.end());
    segment.device = device, segment.is_queued = true, segment.needs_python = false;
    return &segment;
  }

  // What its cells and recipes free has no finalizers of the package's.
  void close(Segment& segment) {
    segment.is_queued = segment.is_running = false, segment.promised = 0;
    std::list<std::shared_ptr<Segment>> closed;
    closed.splice(closed.end(), segments, segment.place);
    segment.wiring.resize(0), segment.inputs.resize(0), segment.scalars.resize(0);
    segment.cells.clear(), segment.ops.clear();
    if (closed.front().use_count() == 1 && spares_.size() < kMostSpares) {
      spares_.splice(spares_.begin(), closed);
    }
  }

  std::list<std::shared_ptr<Segment>> spares_;  // they keep the room that their lists have
};

inline Queue& queue = *new Queue;

}  // namespace eagerbackend
