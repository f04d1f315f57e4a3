// Copies of weights, as kernels want them, that are kept from one run to the next.
//
// A copy is right for as long as its cell `is_unchanged`. Recording a write clears that. So does
// detaching the storage, and nobody else can write to a storage that stays detached.
#pragma once

#include <unordered_map>

#include "package.h"
#include "stream.h"

namespace eagerbackend {

class KeptCopies {
 public:
  // What made the copy: the kernels and their parameters.
  using Key = std::vector<int64_t>;
  struct Found {
    Ref<Buffer> buffer;
    bool is_worth_keeping = false;
  };

  // The first use of a weight only leaves a note, since training changes it before the next.
  Found find(Cell& cell, const Key& key, int64_t nbytes) {
    if (!cell.is_alive || cell.attached || cell.writer.segment) return {};
    std::lock_guard lock(mutex);
    if (!cell.is_unchanged.exchange(true)) erase(cell);
    cell.has_copies = true;
    std::vector<Copy>& copies = copies_[&cell];
    const auto found = std::ranges::find(copies, key, &Copy::key);
    if (found != copies.end()) return {found->buffer, has_room(*cell.device, nbytes)};
    if (copies.size() < kMostCopies) copies.push_back({key});
    return {};
  }

  void keep(Cell& cell, const Key& key, const Ref<Buffer>& buffer) {
    std::lock_guard lock(mutex);
    const auto own = copies_.find(&cell);
    if (own == copies_.end() || !has_room(*cell.device, buffer->capacity)) return;
    const auto found = std::ranges::find(own->second, key, &Copy::key);
    if (found == own->second.end() || found->buffer) return;
    found->buffer = buffer, nbytes_ += buffer->capacity;
  }

  void forget(Cell& cell) {
    if (!cell.has_copies) return;
    std::lock_guard lock(mutex);
    erase(cell), cell.has_copies = false;
  }

  // Tells whether that has freed anything.
  bool clear() {
    std::lock_guard lock(mutex);
    return copies_.clear(), std::exchange(nbytes_, 0) > 0;
  }

  int64_t nbytes() const { return nbytes_; }

  std::mutex mutex;  // taken before an arena's

 private:
  struct Copy {
    Key key;
    Ref<Buffer> buffer;
  };

  bool has_room(const Device& device, int64_t more) const {
    return nbytes_ + more <= std::min(device.live + package.spare_kept_bytes, package.kept_bytes);
  }

  void erase(Cell& cell) {
    const auto found = copies_.find(&cell);
    if (found == copies_.end()) return;
    for (const Copy& copy : found->second) nbytes_ -= copy.buffer ? copy.buffer->capacity : 0;
    copies_.erase(found);
  }

  static constexpr size_t kMostCopies = 256;  // of the views of one storage
  std::unordered_map<Cell*, std::vector<Copy>> copies_;
  int64_t nbytes_ = 0;
};

inline KeptCopies& kept_copies = *new KeptCopies;

}  // namespace eagerbackend
