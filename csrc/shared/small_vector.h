// A vector of plain values that needs no allocation while it is short. Its layout is the same for
// every C++ library, so the runtime and the matcher can share one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <span>

namespace eagerbackend {

template <typename T, size_t kRoom>
class SmallVector {
 public:
  using value_type = T;

  SmallVector() {}
  explicit SmallVector(std::span<const T> values) { append(values); }
  SmallVector(const SmallVector&) = delete;
  ~SmallVector() {
    if (data_ != inline_) std::free(data_);
  }

  T* data() const { return data_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](size_t position) const { return data_[position]; }

  // New elements have no values yet.
  void resize(size_t size) {
    if (size > room_) grow(size);
    size_ = size;
  }
  T& push_back(T value) { return resize(size_ + 1), data_[size_ - 1] = value; }
  void append(std::span<const T> values) {
    resize(size_ + values.size());
    for (T* next = end() - values.size(); const T& value : values) *next++ = value;
  }
  void erase(T* position) { std::copy(position + 1, end(), position), --size_; }

 private:
  [[gnu::noinline]] void grow(size_t least) {
    const size_t room = std::max<size_t>(least, 2 * room_);
    void* larger = std::malloc(room * sizeof(T));
    if (larger == nullptr) throw std::bad_alloc();
    std::memcpy(larger, data_, size_ * sizeof(T));
    if (data_ != inline_) std::free(data_);
    data_ = static_cast<T*>(larger), room_ = room;
  }

  T* data_ = inline_;
  uint32_t size_ = 0, room_ = kRoom;
  union {
    T inline_[kRoom];
  };
};

using Words = SmallVector<int64_t, 128>;

}  // namespace eagerbackend
