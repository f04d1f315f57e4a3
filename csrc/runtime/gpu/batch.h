// Launches that go to a GPU together, and what is kept of them to run them again.
#pragma once

#include <list>
#include <string_view>
#include <unordered_map>

#include "../stream.h"
#include "arena.h"

namespace eagerbackend {

struct Dispatch {
  static constexpr int64_t kGridWidth = 32768;  // as in `_core/kernel.py`
  unsigned width() const { return std::min(groups, kGridWidth); }
  unsigned height() const { return (groups + kGridWidth - 1) / kGridWidth; }

  std::shared_ptr<Code> code;
  int64_t groups;
  size_t offset, nbytes;         // of its block among the batch's parameters
  size_t first_buffer, buffers;  // among the batch's
};

struct Batch {
  // All that a recording of the launch depends on: not the values of its parameters.
  static void describe(Words& key, const Code* code, int64_t groups,
                       std::span<const Extent> buffers) {
    key.push_back(reinterpret_cast<int64_t>(code)), key.push_back(groups);
    for (const Extent& buffer : buffers) {
      key.push_back(reinterpret_cast<int64_t>(buffer.address));
      key.push_back(buffer.is_written ? -buffer.nbytes : buffer.nbytes);
    }
  }

  void add(const std::shared_ptr<Code>& code, int64_t groups, std::span<const int64_t> block,
           std::span<const Extent> own) {
    const size_t offset = parameters.size();
    describe(key, code.get(), groups, own);
    launches.push_back({code, groups, offset, block.size_bytes(), buffers.size(), own.size()});
    buffers.append(own);
    parameters.resize(offset + round_up(block.size_bytes(), kGpuAlignment));
    std::memcpy(&parameters[offset], block.data(), block.size_bytes());
  }

  void clear() {
    launches.clear(), buffers.resize(0), parameters.resize(0), key.resize(0), work = 0;
  }

  std::span<const Extent> buffers_of(const Dispatch& launch) const {
    return {&buffers[launch.first_buffer], launch.buffers};
  }

  // For each launch, the earlier ones that it has to wait for. Memory is handed out again in other
  // pieces, so it is followed in the stretches between the ends of all buffers.
  std::vector<std::set<int>> dependencies() const {
    struct Stretch {
      int writer = -1;
      std::vector<int> readers;
    };
    std::vector<char*> ends;
    for (const Extent& one : buffers)
      ends.insert(ends.end(), {one.address, one.address + one.nbytes});
    std::ranges::sort(ends);
    ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
    std::vector<Stretch> stretches(ends.size());
    std::vector<std::set<int>> all(launches.size());
    for (int n = 0; n < std::ssize(launches); ++n) {
      for (const auto& [address, nbytes, is_written] : buffers_of(launches[n])) {
        for (auto at = std::ranges::lower_bound(ends, address); *at < address + nbytes; ++at) {
          Stretch& stretch = stretches[at - ends.begin()];
          all[n].insert(stretch.writer);
          stretch.readers.push_back(n);
          if (!is_written) continue;
          all[n].insert(stretch.readers.begin(), stretch.readers.end());
          stretch = {n};
        }
      }
      all[n].erase(-1), all[n].erase(n);
    }
    return all;
  }

  std::vector<Dispatch> launches;
  SmallVector<Extent, 1> buffers;
  SmallVector<char, 1> parameters;
  Words key;
  int64_t work = 0;
};

inline std::string_view bytes_of(const Words& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

// A command buffer or a graph.
struct Recording {
  virtual ~Recording() = default;
};

struct Replay {
  std::string key;
  std::vector<Dispatch> launches;  // which keep their code loaded
  int64_t runs = 0;
  std::unique_ptr<Recording> recording;
};

// The batches that ran last.
class Replays {
 public:
  // Those that make way for a new one go to `retired`, since the GPU may still be running them.
  Replay& find(const Batch& batch, std::list<Replay>& retired) {
    if (const auto found = places_.find(bytes_of(batch.key)); found != places_.end()) {
      recent_.splice(recent_.begin(), recent_, found->second);
      return recent_.front();
    }
    Replay& added = recent_.emplace_front(std::string(bytes_of(batch.key)), batch.launches);
    places_[added.key] = recent_.begin(), launches_ += added.launches.size();
    while (launches_ > kMostLaunches || recent_.size() > kMostBatches) {
      places_.erase(recent_.back().key), launches_ -= recent_.back().launches.size();
      retired.splice(retired.end(), recent_, std::prev(recent_.end()));
    }
    return added;
  }

  void clear() { places_.clear(), recent_.clear(), launches_ = 0; }

 private:
  static constexpr size_t kMostLaunches = 1 << 15, kMostBatches = 1024;
  std::list<Replay> recent_;
  std::unordered_map<std::string_view, std::list<Replay>::iterator> places_;
  size_t launches_ = 0;
};

}  // namespace eagerbackend
