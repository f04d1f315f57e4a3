// The C++ forms of the tables in `_core/sizes.py` and `_core/caches.py`, and a cache for them.
#pragma once

#include <bit>
#include <numeric>
#include <unordered_map>

#include "python.h"

namespace eagerbackend {

class Formula {
 public:
  explicit Formula(py::handle formula)
      : constants_(integers(formula.attr("constants"))),
        outputs_(integers(formula.attr("outputs"))),
        input_count_(integer(formula.attr("input_count"))) {
    for (py::handle instruction : formula.attr("code")) {
      const std::vector<int64_t> fields = integers(instruction);
      code_.push_back({Operation(fields[0]), int(fields[1]), int(fields[2])});
    }
  }

  // Appends the outputs, or returns false if a guard fails.
  bool evaluate(const int64_t* inputs, auto& outputs) const {
    SmallVector<int64_t, 1024> registers;
    registers.resize(constants_.size() + input_count_ + code_.size());
    int64_t* next = std::copy(constants_.begin(), constants_.end(), registers.data());
    next = std::copy_n(inputs, input_count_, next);
    for (const Instruction& step : code_) {
      if (!apply(step.operation, registers[step.a], registers[step.b], *next++)) return false;
    }
    outputs.resize(outputs.size() + outputs_.size());
    for (next = outputs.end() - outputs_.size(); int64_t from : outputs_) *next++ = registers[from];
    return true;
  }

 private:
  enum Operation { kAdd, kSub, kMul, kDiv, kMod, kMin, kMax, kEqual, kUnequal, kBelow, kAtMost };
  struct Instruction {
    Operation operation;
    int a, b;
  };

  // Python's integers do not overflow, so that case is left to it.
  static bool apply(Operation operation, int64_t a, int64_t b, int64_t& result) {
    // clang-format off
    switch (operation) {
      case kAdd: return !__builtin_add_overflow(a, b, &result);
      case kSub: return !__builtin_sub_overflow(a, b, &result);
      case kMul: return !__builtin_mul_overflow(a, b, &result);
      case kDiv: return b > 0 && (result = a / b - (a % b < 0), true);
      case kMod: return b > 0 && (result = a % b + (a % b < 0 ? b : 0), true);
      case kMin: return result = std::min(a, b), true;
      case kMax: return result = std::max(a, b), true;
      case kEqual: return a == b;
      case kUnequal: return a != b;
      case kBelow: return a < b;
      default: return a <= b;
    }
    // clang-format on
  }

  std::vector<int64_t> constants_, outputs_;
  size_t input_count_;
  std::vector<Instruction> code_;
};

template <typename Decision>
class Variants {
 public:
  explicit Variants(py::handle) {}

  // The decision that fits, or null. The outputs of its formula are appended.
  static std::shared_ptr<Decision> find(py::handle table, const int64_t* inputs, auto& outputs) {
    Variants& self = native_form<Variants>(table, NAME("native"));
    if (py::object entries = get(table, NAME("entries")); !entries.is(self.source_)) {
      self.read(std::move(entries));
    }
    for (const Entry& entry : self.entries_) {
      if (!entry.formula.evaluate(inputs, outputs)) continue;
      if (!flag(entry.variant, NAME("was_used"))) entry.variant.attr("was_used") = true;
      return entry.decision;
    }
    return nullptr;
  }

 private:
  struct Entry {
    py::handle variant;
    Formula formula;
    std::shared_ptr<Decision> decision;
  };

  void read(py::object source) {
    WithoutCollection quiet;
    std::vector<Entry> entries;
    for (py::handle variant : source) {
      const auto known =
          std::ranges::find(entries_, variant.ptr(), [](auto& e) { return e.variant.ptr(); });
      entries.push_back(known != entries_.end()
                            ? *known
                            : Entry{variant, Formula(variant.attr("formula")),
                                    std::make_shared<Decision>(variant.attr("decision"))});
    }
    entries_.swap(entries);
    std::swap(source_, source);
  }

  py::object source_;
  std::vector<Entry> entries_;
};

inline uint64_t mix(uint64_t hash, int64_t word) {
  return (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
}

// A row of integers in two parts, so that the first can stay where it is, with its hash.
struct Key {
  std::span<const int64_t> head, tail;
  uint64_t head_hash = 0;

  uint64_t hash() const { return std::accumulate(tail.begin(), tail.end(), head_hash, mix); }
};

// Drops the least recently used values once their weights add up to more than the limit.
template <typename Value>
class Cache {
 public:
  explicit Cache(int64_t limit) : limit_(limit) {}

  const Value* find(const Key& key) {
    const auto found = entries_.find(key.hash());
    if (found == entries_.end()) return nullptr;
    Entry& entry = found->second;
    const bool is_same = entry.key.size() == key.head.size() + key.tail.size() &&
                         std::equal(key.head.begin(), key.head.end(), entry.key.begin()) &&
                         std::equal(key.tail.rbegin(), key.tail.rend(), entry.key.rbegin());
    return is_same ? (entry.last_use = ++clock_, &entry.value) : nullptr;
  }

  void add(const Key& key, Value value, int64_t weight) {
    Entry entry{{key.head.begin(), key.head.end()}, std::move(value), weight, ++clock_};
    entry.key.insert(entry.key.end(), key.tail.begin(), key.tail.end());
    std::swap(entries_[key.hash()], entry);
    if ((weight_ += weight - entry.weight) > limit_) evict();
  }

 private:
  struct Entry {
    std::vector<int64_t> key;
    Value value;
    int64_t weight = 0, last_use = 0;
  };

  void evict() {
    std::vector<std::pair<int64_t, uint64_t>> by_age;
    for (const auto& [hash, entry] : entries_) by_age.emplace_back(entry.last_use, hash);
    std::ranges::sort(by_age);
    for (size_t i = 0; i + 1 < by_age.size() && weight_ > limit_ * 7 / 8; ++i) {
      weight_ -= entries_[by_age[i].second].weight;
      entries_.erase(by_age[i].second);
    }
  }

  const int64_t limit_;
  int64_t weight_ = 0, clock_ = 0;
  std::unordered_map<uint64_t, Entry> entries_;
};

}  // namespace eagerbackend
