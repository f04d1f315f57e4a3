// Checks an index whose values are on the host. `recording/known_indices.py` takes the rest.
#pragma once

#include <array>

#include "operands.h"

namespace eagerbackend {

constexpr int64_t kFewestIndicesKept = 1 << 14;
constexpr int64_t kMostIndicesSeen = 1 << 20;  // torch's threads are faster for more

struct Bound {
  static constexpr int kBlock = 128;
  int64_t start, stop, ignored;

  bool operator==(const Bound&) const = default;

  template <typename Index>
  bool holds(const void* memory, int64_t offset, int64_t count) const {
    const Index* first = static_cast<const Index*>(memory) + offset;
    const auto is_valid = [this](int64_t i) { return (start <= i && i < stop) || i == ignored; };
    for (; count >= kBlock; first += kBlock, count -= kBlock) {
      if (!is_inside(first) && !std::all_of(first, first + kBlock, is_valid)) return false;
    }
    return std::all_of(first, first + count, is_valid);
  }

  // Of a block. With no comparison, the compiler makes vectors of it on any processor.
  template <typename Index>
  bool is_inside(const Index* block) const {
    const uint64_t least = start, most = stop - 1;
    uint64_t signs = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; ++i) signs |= (block[i] - least) | (most - block[i]);
    return signs >> 63 == 0;
  }
};

// The last long indices that were met. A loop over a graph meets the same ones on each pass.
class RecentChecks {
 public:
  struct Check {
    const Cell* cell;  // it may be gone, and another in its place
    int64_t offset, span, itemsize;
    Bound bound;

    bool operator==(const Check&) const = default;
  };
  enum class Outcome { kNew, kMet, kPassed };

  Outcome meet(const Check& check) {
    if (!check.cell->is_as_checked || check.cell->attached) {
      for (Entry& entry : entries_) entry.has_passed &= entry.check.cell != check.cell;
    }
    const Entry* entry = find(check);
    if (entry) return entry->has_passed ? Outcome::kPassed : Outcome::kMet;
    entries_[next_++ % entries_.size()] = {check};
    return Outcome::kNew;
  }

  // Nobody can write to a detached storage unseen.
  void pass(const Check& check, const Operand& one) {
    detach(*one.tensor, *one.cell);
    one.cell->is_as_checked = find(check)->has_passed = true;
  }

 private:
  struct Entry {
    Check check;
    bool has_passed = false;
  };

  Entry* find(const Check& check) {
    const auto found = std::ranges::find(entries_, check, &Entry::check);
    return found == entries_.end() ? nullptr : &*found;
  }

  std::array<Entry, 16> entries_{};
  size_t next_ = 0;
};
inline RecentChecks recent_checks;

// It also looks at whatever lies between the elements, so false does not mean that one is bad.
inline bool is_seen_in(const Operand& one, const Bound& bound) {
  const at::Tensor& index = *one.tensor;
  const Cell* cell = one.cell;
  if (cell && (cell->error || cell->writer.segment)) return false;
  const bool is_on_host = !cell || cell->attached;
  if (!is_on_host && !(cell->device->is_host && cell->buffer)) return false;
  const void* memory = is_on_host ? index.storage().data() : cell->buffer->address;
  const int64_t nbytes = is_on_host ? index.storage().nbytes() : cell->nbytes;
  const int64_t offset = index.storage_offset(), span = span_of(index.sizes(), index.strides());
  if ((offset + span) * index.element_size() > nbytes) return false;

  using Outcome = RecentChecks::Outcome;
  const RecentChecks::Check check{cell, offset, span, index.element_size(), bound};
  const bool is_kept = span >= kFewestIndicesKept && !one.is_foreign() && cell->device->is_host &&
                       cell->buffer && cell->pins == 0;
  const auto outcome = is_kept ? recent_checks.meet(check) : Outcome::kNew;
  if (outcome == Outcome::kPassed) return true;
  if (outcome == Outcome::kNew && span > kMostIndicesSeen) return false;
  const bool holds = index.scalar_type() == c10::kInt ? bound.holds<int32_t>(memory, offset, span)
                                                      : bound.holds<int64_t>(memory, offset, span);
  if (holds && outcome == Outcome::kMet) recent_checks.pass(check, one);
  return holds;
}

}  // namespace eagerbackend
