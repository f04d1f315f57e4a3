// `torch.Generator("cuda")`. As NVIDIA's, it is a seed and an offset, and its state is their 16
// bytes. `_frontend/random_keys.py` makes keys of them.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>

#include <cstring>

class CudaGenerator final : public c10::GeneratorImpl {
 public:
  // With the CPU's key, a draw on the CPU reaches its own kernel, which refuses the generator.
  explicit CudaGenerator(c10::DeviceIndex index)
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CPU)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t get_offset() const override { return state_.offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state_.offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "RNG state is wrong size");
    State given;
    std::memcpy(&given, bytes.data(), sizeof given);
    set_offset(given.offset);
    state_.seed = given.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state_}, c10::kByte);
    std::memcpy(bytes.data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* clone = new CudaGenerator(device_.index());
    clone->state_ = state_;
    return clone;
  }

  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;
};
