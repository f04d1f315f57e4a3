// Torch indexes by a mask through the coordinates of its true elements, and spends most of its time
// on finding those. Given them, it does all else as it would have.
#pragma once

#include <bit>
#include <cstring>

#include "operands.h"

namespace eagerbackend {

// A bit for each of 64 bytes that is not zero.
inline uint64_t bits_of(const unsigned char* bytes) {
  static_assert(std::endian::native == std::endian::little);
  constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f, kGather = 0x0002040810204081;
  uint64_t bits = 0;
  for (int i = 0; i < 8; ++i) {
    uint64_t word;
    std::memcpy(&word, bytes + 8 * i, 8);
    bits |= ((((word & kLow) + kLow) | word) & ~kLow) * kGather >> 56 << 8 * i;
  }
  return bits;
}

// One tensor for each dimension of a contiguous mask.
inline std::vector<at::Tensor> true_coordinates(const at::Tensor& mask) {
  const auto* bytes = static_cast<const unsigned char*>(mask.const_data_ptr());
  const int64_t whole = mask.numel() / 64;
  std::vector<uint64_t> words(whole + 1);
  for (int64_t i = 0; i < whole; ++i) words[i] = bits_of(bytes + 64 * i);
  unsigned char last[64] = {};
  std::memcpy(last, bytes + 64 * whole, mask.numel() % 64);
  words[whole] = bits_of(last);

  int64_t count = 0;
  for (uint64_t word : words) count += std::popcount(word);
  std::vector<at::Tensor> found(mask.dim());
  for (at::Tensor& one : found) one = at::detail::empty_cpu({count}, c10::kLong);
  int64_t *const places = found[0].mutable_data_ptr<int64_t>(), *next = places;
  for (int64_t i = 0; i <= whole; ++i) {
    for (uint64_t word = words[i]; word; word &= word - 1)
      *next++ = 64 * i + std::countr_zero(word);
  }
  for (int64_t dim = mask.dim() - 1; dim > 0; --dim) {
    int64_t* own = found[dim].mutable_data_ptr<int64_t>();
    const uint64_t size = mask.size(dim);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t place = places[i];
      own[i] = place % size, places[i] = place / size;
    }
  }
  return found;
}

// For the arguments of `index` or `index_put_`, whose tensors are attached.
inline void expand_mask(c10::IValue* arguments, size_t count) {
  const at::Tensor& x = arguments[0].toTensor();
  const Values indices = arguments[1].toListRef();
  const auto is_none = [](const c10::IValue& index) {
    return !index.isTensor() || !index.toTensor().defined();
  };
  const int64_t dim = std::ranges::find_if_not(indices, is_none) - indices.begin();
  if (std::cmp_not_equal(dim + 1, indices.size())) return;
  if (count > 2 && arguments[2].toTensor().numel() == 1) return;  // torch fills those in one pass
  const at::Tensor& mask = indices.back().toTensor();
  if (mask.scalar_type() != c10::kBool || mask.numel() < 4096 || !mask.is_contiguous()) return;
  const bool fits = dim + mask.dim() <= x.dim() && x.sizes().slice(dim, mask.dim()) == mask.sizes();
  if (!fits || mask.is_alias_of(x)) return;  // torch has errors for these
  c10::List<std::optional<at::Tensor>> expanded;
  expanded.resize(dim);
  for (at::Tensor& one : true_coordinates(mask)) expanded.push_back(std::move(one));
  arguments[1] = std::move(expanded);
}

}  // namespace eagerbackend
