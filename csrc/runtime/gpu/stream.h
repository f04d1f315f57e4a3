// What the streams of Vulkan and CUDA share: when work goes to the GPU, and in which batches.
#pragma once

#include "batch.h"
#include "driver.h"

namespace eagerbackend {

// The host runs ahead, and only a read waits. The host's data passes through the two halves of the
// staging memory in turn. Where a batch ends never depends on timing, so a step repeats its
// batches.
class GpuStream : public Stream, protected ChunkSource {
 public:
  static constexpr int64_t kHalfBytes = 8 << 20;

  Arena& arena() override { return arena_; }

  void upload(char* target, const void* source, int64_t nbytes) override {
    for (int64_t done = 0; done < nbytes; done += kHalfBytes) {
      const int64_t count = std::min(kHalfBytes, nbytes - done);
      exclusively([&] {
        end_batch();
        copy_in(target + done, stage(static_cast<const char*>(source) + done, count), count);
      });
    }
  }

  void download(void* target, const char* source, int64_t nbytes) override {
    for (int64_t done = 0; done < nbytes; done += kHalfBytes) {
      const int64_t count = std::min(kHalfBytes, nbytes - done);
      exclusively([&] {
        end_batch();
        char* place = reserve(count);
        copy_out(place, source + done, count), drain();
        std::memcpy(static_cast<char*>(target) + done, place, count);
      });
    }
  }

  // The block starts with the schedule of `_schedule/sizing.py`.
  void launch(const std::shared_ptr<Code>& code, std::span<int64_t> block,
              std::span<const Extent> buffers) override {
    const int64_t total = block[1], most = block[3], work = block[4];
    exclusively([&] {
      set_apart(keeps_moving(code.get(), total, buffers));
      for (int64_t first = 0; first < total; first += most) {
        const int64_t groups = std::min(most, total - first);
        const bool is_full = batch_.launches.size() == kBatchLaunches ||
                             batch_.parameters.size() + block.size_bytes() > kParameterBytes;
        if (is_full || held_work_ + groups * work > most_work_) end_batch(), send_held();
        block[0] = first, block[1] = first + groups;
        batch_.add(code, groups, block, buffers);
        batch_.work += groups * work, held_work_ += groups * work, ++held_launches_;
      }
    });
  }

  // Work that a GPU does in a moment is held back, to go with more.
  void submit() override {
    if (!process_.is_current()) return;
    exclusively([&] {
      cuts_ = 0;
      if (batch_.work < kEnoughWork && batch_.launches.size() < least_batch_) return;
      end_batch();
      if (held_work_ >= kEnoughWork || held_launches_ >= kEnoughLaunches) send_held();
    });
  }

  void wait() override {
    if (process_.is_current()) exclusively([&] { end_batch(), drain(); });
  }

 protected:
  static constexpr size_t kParameterBytes = 256 << 10;  // of a batch

  // `most_work` bounds what is sent at once. A batch of light work goes on into the next program
  // while it has fewer launches than `least_batch`.
  GpuStream(std::string name, int64_t most_work, size_t least_batch)
      : name_(std::move(name)), most_work_(most_work), least_batch_(least_batch) {}

  // These take effect in order, once they are sent.
  virtual void copy_in(char* target, const char* staged, int64_t nbytes) = 0;
  virtual void copy_out(char* staged, const char* source, int64_t nbytes) = 0;
  virtual void run(const Batch& batch, Replay& replay) = 0;
  virtual void send() {}
  // `mark` sends, and `await` returns when all before that half's mark has run.
  virtual void mark(int half) = 0;
  virtual void await(int half) = 0;
  virtual char* allocate(int64_t nbytes) = 0;
  virtual void free(char* address) = 0;

  void check_process() const {
    if (process_.is_current()) return;
    throw DeviceError(name_ +
                      " cannot be used in a forked process. Keep the tensors that workers "
                      "need on the host, or start them with \"spawn\".");
  }

  // A failure loses work that was taken as done, so nothing can be trusted after it.
  void exclusively(auto&& action) {
    check_process();
    std::lock_guard lock(mutex_);
    try {
      if (failure_.empty()) return action();
    } catch (const std::exception& error) {
      failure_ = name_ + " has failed: " + error.what();
    }
    throw DeviceError(failure_);
  }

  char* stage(const char* source, int64_t nbytes) {
    return static_cast<char*>(std::memcpy(reserve(nbytes), source, nbytes));
  }

  const Process process_;
  char* staging_ = nullptr;
  int half_ = 0;

 private:
  static constexpr size_t kBatchLaunches = 256, kMostSightings = 1 << 14;
  static constexpr int64_t kEnoughWork = 1 << 26, kEnoughLaunches = 128, kLeastExtent = 64;
  static constexpr int kMostCuts = 8, kHalfCommands = 512;

  struct Half {
    int commands = 0;  // copies and batches
    int64_t staged = 0;
    std::list<Replay> retired;
  };

  char* new_chunk(int64_t nbytes) override {
    char* address;
    return exclusively([&] { address = allocate(nbytes); }), address;
  }

  void free_chunk(char* address) noexcept override try {
    exclusively([&] { end_batch(), drain(), replays_.clear(), free(address); });
  } catch (const DeviceError&) {  // a forked child, or a GPU that has failed, has nothing to free
  }

  // A script that keeps each step's loss makes scalars move. The few launches that keep finding
  // them in new places get batches of their own, so that the others still repeat. Two places are
  // usual: a step's loss is made while the last one's is alive.
  bool keeps_moving(const Code* code, int64_t groups, std::span<const Extent> buffers) {
    const auto is_scalar = [](const Extent& buffer) { return buffer.nbytes <= kLeastExtent; };
    if (std::ranges::none_of(buffers, is_scalar)) return false;
    if (sightings_.size() > kMostSightings) sightings_.clear();
    const auto count = [&](std::span<const Extent> own) {
      Words key;
      Batch::describe(key, code, groups, own);
      return ++sightings_[std::hash<std::string_view>()(bytes_of(key))];
    };
    if (count(buffers) > 1) return false;
    SmallVector<Extent, 32> anywhere(buffers);
    for (Extent& buffer : anywhere) buffer.address = is_scalar(buffer) ? nullptr : buffer.address;
    return count(anywhere) > 2;
  }

  void set_apart(bool is_apart) {
    if (is_apart != is_apart_ && !batch_.launches.empty() && cuts_++ < kMostCuts) end_batch();
    is_apart_ = is_apart;
  }

  void end_batch() {
    if (batch_.launches.empty()) return;
    reserve(0);
    Replay& replay = replays_.find(batch_, halves_[half_].retired);
    run(batch_, replay), ++replay.runs, batch_.clear();
  }

  void send_held() { send(), held_work_ = held_launches_ = 0; }

  char* reserve(int64_t nbytes) {
    const Half& full = halves_[half_];
    if (full.staged + nbytes > kHalfBytes || full.commands == kHalfCommands) change_halves();
    Half& half = halves_[half_];
    char* place = staging_ + half_ * kHalfBytes + half.staged;
    return ++half.commands, half.staged += round_up(nbytes, kGpuAlignment), place;
  }

  void change_halves() { mark(half_), reclaim(half_ ^= 1); }

  void reclaim(int half) {
    if (halves_[half].commands) await(half), halves_[half] = {};
  }

  void drain() {
    if (halves_[half_].commands) change_halves();
    reclaim(half_ ^ 1), held_work_ = held_launches_ = 0;
  }

  const std::string name_;
  const int64_t most_work_;
  const size_t least_batch_;
  GpuArena& arena_ = *new GpuArena(*this);  // never freed; its lock is taken before ours
  std::mutex mutex_;
  std::string failure_;
  Batch batch_;
  Replays replays_;
  Half halves_[2];
  int64_t held_work_ = 0, held_launches_ = 0;
  std::unordered_map<size_t, int64_t> sightings_;  // of launches that use scalars
  bool is_apart_ = false;
  int cuts_ = 0;  // in this program
};

}  // namespace eagerbackend
