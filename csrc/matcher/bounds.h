// Checks an index whose values are on the host. `recording/known_indices.py` takes the rest.
#pragma once

#include "operands.h"

namespace eagerbackend {

constexpr int64_t kMostIndicesSeen = 1 << 20;  // torch's threads are faster for more

struct Bound {
  static constexpr int kBlock = 128;
  int64_t start, stop, ignored;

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
  if (span > kMostIndicesSeen || (offset + span) * index.element_size() > nbytes) return false;
  return index.scalar_type() == c10::kInt ? bound.holds<int32_t>(memory, offset, span)
                                          : bound.holds<int64_t>(memory, offset, span);
}

}  // namespace eagerbackend
