// Views of backend tensors that autograd does not follow, made without its kernels.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TensorUtils.h>
#include <torch/csrc/autograd/variable.h>

#include "operands.h"

namespace eagerbackend {

// Whether this thread has turned on no dispatch key of its own, as tracers and transforms do.
inline bool has_usual_keys() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet usual(
      {Key::BackendSelect, Key::ADInplaceOrView, Key::Python, Key::PythonTLSSnapshot});
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return usual.isSupersetOf(keys.included_) && !keys.excluded_.has(Key::Python);
}

// Whether nothing but the backend watches this thread's calls.
inline bool is_unobserved() {
  return has_usual_keys() && !at::impl::torch_function_mode_enabled() &&
         flag(package.options, NAME("fast_path")) && only_mode();
}

inline bool is_followed(const at::Tensor& tensor) {
  const auto* meta =
      static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (meta == nullptr) return false;
  if (c10::GradMode::is_enabled() && tensor.requires_grad()) return true;
  return (meta->fw_grad_ || meta->is_view_) && tensor._fw_grad(0).defined();
}

// What autograd has to note of a view, in case it is written to later. As for a plain tensor, that
// is only the base, and not the ops that would make the view again.
class Ancestry {
 public:
  explicit Ancestry(const at::Tensor& source)
      : source_(source), meta_(torch::autograd::impl::get_view_autograd_meta(source)) {}

  bool is_simple() const {
    if (c10::AutogradState::get_tls_state().get_view_replay_enabled()) return false;
    if (meta_ && !meta_->shared_view_info()) return false;
    // A later view of the view is replayed on a gradient, which starts at offset 0.
    return is_ordinary(base()) && base().dtype() == source_.dtype() && base().storage_offset() == 0;
  }

  void give_to(const at::Tensor& view) const {
    using namespace torch::autograd;
    if (source_.is_inference()) return;
    if (c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) return;
    CreationMeta made = c10::InferenceMode::is_enabled() ? CreationMeta::INFERENCE_MODE
                        : c10::GradMode::is_enabled()    ? CreationMeta::DEFAULT
                                                         : CreationMeta::NO_GRAD_MODE;
    if (meta_) made = propagate_creation_meta(meta_->get_creation_meta(), made);
    c10::TensorImpl* own = view.unsafeGetTensorImpl();
    own->set_autograd_meta(std::make_unique<DifferentiableViewMeta>(
        own, ViewInfo(base(), nullptr, nullptr), std::nullopt, true, made));
  }

 private:
  const at::Tensor& base() const { return meta_ ? meta_->get_backward_view().base_ : source_; }

  const at::Tensor& source_;
  const torch::autograd::DifferentiableViewMeta* meta_;
};

// Each way of finding it is false if its arguments are unusual or invalid, or select nothing.
class View {
 public:
  using Integers = c10::IntArrayRef;

  explicit View(const at::Tensor& source) : source_(source), ancestry_(source) {}

  bool is_possible() const { return rank() > 0 && source_.numel() > 0 && ancestry_.is_simple(); }

  // For a key of integers, slices, None and an ellipsis.
  bool select(PyObject* key) {
    const auto parts = PyTuple_CheckExact(key)
                           ? std::span(PySequence_Fast_ITEMS(key), PyTuple_GET_SIZE(key))
                           : std::span(&key, 1);
    const auto count = [&](PyObject* part) { return std::count(parts.begin(), parts.end(), part); };
    const int64_t unnamed = rank() - std::ssize(parts) + count(Py_None) + count(Py_Ellipsis);
    if (unnamed < 0 || count(Py_Ellipsis) > 1) return false;
    for (PyObject* part : parts) {
      if (!apply(part, unnamed)) return false;
    }
    return keep(rank() - dim_), true;
  }

  bool reshape(Integers shape) {
    int64_t known = 1;
    for (int64_t size : shape) {
      if (size != -1 && (size < 1 || __builtin_mul_overflow(known, size, &known))) return false;
    }
    const int64_t open = std::ranges::count(shape, -1), rest = source_.numel() / known;
    if (shape.empty() || shape.size() > kMostDims || open > 1) return false;
    if (known * (open ? rest : 1) != source_.numel()) return false;
    for (int64_t size : shape) sizes_.push_back(size == -1 ? rest : size);
    auto strides = at::detail::computeStride(source_.sizes(), source_.strides(), sizes_);
    return strides && (strides_ = std::move(*strides), true);
  }

  bool flatten(Integers given) {
    if (given.size() > 2) return false;
    const int64_t first = given.empty() ? 0 : wrapped(given[0], rank());
    const int64_t last = given.size() < 2 ? rank() - 1 : wrapped(given[1], rank());
    if (first < 0 || last <= first) return false;
    const Integers sizes = source_.sizes();
    at::DimVector shape(sizes.begin(), sizes.begin() + first);
    shape.push_back(-1), shape.append(sizes.begin() + last + 1, sizes.end());
    return reshape(shape);
  }

  bool transpose(Integers dims) {
    if (dims.size() != 2) return false;
    const int64_t a = wrapped(dims[0], rank()), b = wrapped(dims[1], rank());
    if (a < 0 || b < 0) return false;
    return keep(rank()), std::swap(sizes_[a], sizes_[b]), std::swap(strides_[a], strides_[b]), true;
  }

  bool t(Integers none) { return none.empty() && rank() <= 2 && transpose({0, -1}); }

  bool permute(Integers dims) {
    if (std::ssize(dims) != rank() || dims.size() > kMostDims) return false;
    uint64_t seen = 0;
    for (int64_t dim : dims) {
      if ((dim_ = wrapped(dim, rank())) < 0 || (seen >> dim_ & 1)) return false;
      seen |= uint64_t{1} << dim_, add(size(), stride());
    }
    return true;
  }

  bool unsqueeze(Integers dims) {
    const int64_t dim = dims.size() == 1 ? wrapped(dims[0], rank() + 1) : -1;
    return dim >= 0 && (keep(dim), add_unit(), keep(rank() - dim), true);
  }

  bool squeeze(Integers dims) {
    const int64_t dim = dims.size() == 1 ? wrapped(dims[0], rank()) : -1;
    return dim >= 0 && (keep(dim), dim_ += size() == 1, keep(rank() - dim_), true);
  }

  bool has_shape_of(const at::Tensor& other) const { return other.sizes().equals(sizes_); }

  bool is(const at::Tensor& other) const {
    return has_shape_of(other) && other.strides().equals(strides_) &&
           other.storage_offset() == offset_ && other.dtype() == source_.dtype() &&
           other.storage().is_alias_of(source_.storage());
  }

  py::object make() const {
    const at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(source_.storage()), source_.key_set(), source_.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_, offset_);
    return ancestry_.give_to(view), make_ours(view);
  }

 private:
  static constexpr size_t kMostDims = 64;

  // Negative if it is out of range.
  static int64_t wrapped(int64_t dim, int64_t rank) {
    return dim >= rank ? -1 : dim < 0 ? dim + rank : dim;
  }

  bool apply(PyObject* part, int64_t unnamed) {
    if (PySlice_Check(part)) return slice(part);
    if (PyLong_CheckExact(part)) return pick(part);
    if (part == Py_Ellipsis) return keep(unnamed), true;
    return part == Py_None && (add_unit(), true);
  }

  bool slice(PyObject* part) {
    const auto* bounds = reinterpret_cast<PySliceObject*>(part);
    for (PyObject* bound : {bounds->start, bounds->stop, bounds->step}) {
      if (bound != Py_None && !PyLong_CheckExact(bound)) return false;
    }
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(part, &start, &stop, &step) < 0) return PyErr_Clear(), false;
    if (step < 0 || step > size()) return false;
    const int64_t length = PySlice_AdjustIndices(size(), &start, &stop, step);
    offset_ += start * stride();
    add(length, step * stride());
    ++dim_;
    return length > 0;
  }

  bool pick(PyObject* part) {
    int overflowed;
    const int64_t position = PyLong_AsLongLongAndOverflow(part, &overflowed);
    if (overflowed || position < -size() || position >= size()) return false;
    offset_ += (position < 0 ? position + size() : position) * stride();
    ++dim_;
    return true;
  }

  void keep(int64_t dims) {
    for (; dims > 0; --dims, ++dim_) add(size(), stride());
  }

  void add_unit() { add(1, dim_ < rank() ? size() * stride() : 1); }
  void add(int64_t size, int64_t stride) { sizes_.push_back(size), strides_.push_back(stride); }
  int64_t rank() const { return source_.dim(); }
  int64_t size() const { return source_.sizes()[dim_]; }
  int64_t stride() const { return source_.strides()[dim_]; }

  const at::Tensor& source_;
  const Ancestry ancestry_;
  at::DimVector sizes_, strides_;
  int64_t dim_ = 0, offset_ = source_.storage_offset();
};

}  // namespace eagerbackend
