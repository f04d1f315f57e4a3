// Keys that are rows of integers, and a bounded cache that is looked up by them.
#pragma once

#include <c10/util/SmallVector.h>

#include <bit>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>

namespace eagerbackend {

using Words = c10::SmallVector<int64_t, 64>;

class Key {
 public:
  template <typename... Words>
  void add(Words... words) {
    (words_.push_back(static_cast<int64_t>(words)), ...);
  }

  void add_all(const auto& words) { words_.append(words.begin(), words.end()); }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

 private:
  Words words_;
};

// Needs the GIL. Values are shared, since another thread may empty the cache while one is in use.
template <typename Value>
class Cache {
 public:
  std::shared_ptr<Value> find(const Key& key) const {
    const auto found = entries_.find(key.bytes());
    return found == entries_.end() ? nullptr : found->second;
  }

  void add(const Key& key, std::shared_ptr<Value> value, size_t limit) {
    if (entries_.size() >= limit) clear();
    entries_.emplace(key.bytes(), std::move(value));
  }

  // Finalizers may come back here, so the values die only once the cache is empty.
  void clear() { auto dropped = std::exchange(entries_, {}); }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  std::unordered_map<std::string, std::shared_ptr<Value>, Hash, std::equal_to<>> entries_;
};

}  // namespace eagerbackend
