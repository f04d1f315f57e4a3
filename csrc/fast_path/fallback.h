// Runs a call on native torch, for a host device. The twin of `_dispatch/fallback.py`.
#pragma once

#include "storage.h"

namespace eagerbackend {

inline void run_natively(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  constexpr c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python);
  c10::impl::ForceDispatchKeyGuard native(package.native_included, package.native_excluded);
  op.redispatchBoxed(keys & below, stack);
}

// Attaches the operands, which count as on loan so that another thread's op cannot detach them.
class Attached {
 public:
  explicit Attached(const Operands& operands) : operands_(operands) {
    PackageLock lock;
    for (const Operand& one : operands.all) {
      if (one.cell) attach(one, NAME("fallback").text);
      if (one.cell && one.is_written) flush_readers(one.cell, NAME("fallback").text);
    }
    add_loans(1);
  }
  Attached(const Attached&) = delete;
  ~Attached() {
    add_loans(-1);
    for (const Operand& one : operands_.all) {
      if (one.cell && one.is_written)
        set(one.cell, NAME("nbytes"), integer(one.tensor.storage().nbytes()));
    }
  }

 private:
  void add_loans(int64_t change) const {
    for (const Operand& one : operands_.all) {
      if (one.cell) add_to(one.cell, NAME("loans"), change);
    }
  }

  const Operands& operands_;
};

inline void count_fallback(py::handle op, py::handle reason) {
  PyObject* last = PyDict_GetItem(get(package.counters, NAME("fallback_reasons")).ptr(), op.ptr());
  if (last != nullptr && reason.equal(py::handle(last))) {
    count_in(get(package.counters, NAME("fallback_ops")), op);
  } else {
    call(package.count_fallback, op, reason);
  }
}

// Puts results on the device, unless one is unusual or shares memory: Python's `wrap` takes those.
inline void adopt_results(torch::jit::Stack* stack, size_t count, const Operands& operands) {
  const Arguments results = torch::jit::last(*stack, count);
  if (count == 1 && results[0].isTensor() && !operands.all.empty() &&
      results[0].toTensor().is_same(operands.all[0].tensor)) {
    return;  // it was written in place
  }
  bool all_new = true;
  for_each_tensor(results, [&](const at::Tensor& result) {
    all_new = all_new && is_ordinary(result) && result.use_count() == 1 &&
              result.storage().use_count() == 1;
  });
  if (all_new) {
    return for_each_tensor(results, [&](const at::Tensor& result) {
      adopt(result.storage(), operands.device);
      make_ours(result);
    });
  }
  py::list given, returned;
  for (const Operand& one : operands.all) append(given, own(THPVariable_Wrap(one.tensor)));
  for_each_tensor(results, [&](auto& result) { append(returned, own(THPVariable_Wrap(result))); });
  for (auto result = stack->end() - count; result != stack->end(); ++result) {
    if (!result->isTensor() || !result->toTensor().defined()) continue;
    py::object plain = own(THPVariable_Wrap(result->toTensor()));
    py::object wrapped = call(package.wrap, plain, returned, given, operands.device);
    if (!wrapped.is(plain)) *result = unpack(wrapped);
  }
}

}  // namespace eagerbackend
