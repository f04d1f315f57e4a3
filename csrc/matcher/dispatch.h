// Takes calls at torch's Python dispatch key, by the routes of `_frontend/routes.py`. A call that
// is new or unusual goes on to `__torch_dispatch__`, as it would without this module.
#pragma once

#include <ATen/core/PythonFallbackKernel.h>

#include "attention.h"
#include "draws.h"
#include "masks.h"
#include "record.h"
#include "views.h"

namespace eagerbackend {

using torch::jit::Stack;

// The same as `Kind` in `_frontend/matcher.py`.
// clang-format off
enum class Kind {
  kView, kComposed, kAllocation, kComputed, kFresh, kPassed, kDrawn, kCounting, kIndexed,
  kConverted, kAttending
};
// clang-format on

struct Route {
  c10::SafeKernelFunction python;
  Kind kind;
  c10::DispatchKey composite;  // the key of torch's own code for a composed op
  py::object schema, name;
  bool has_outs;                           // which a native kernel may have to resize
  py::object reason_on_host;               // why host devices run it natively, or None
  std::vector<int64_t> written;            // positions of arguments
  std::optional<std::vector<Role>> roles;  // if it is recorded
  std::optional<c10::OperatorHandle> keyed;
  size_t most_pieces = SIZE_MAX, most_changes = SIZE_MAX;  // as in `composed/joining.py`
};

constexpr int64_t kMostSignatures = 4096;
inline auto& routes = *new ska::flat_hash_map<const c10::FunctionSchema*, Route*>;
inline auto& signatures = *new Cache<py::object>(kMostSignatures);

// The call that this thread has handed to Python, which then names the table for its key.
class Miss {
 public:
  Miss(const Route& route, const Words& key) : route_(route), key_(key), outer_(current_) {
    current_ = this;
  }
  Miss(const Miss&) = delete;
  ~Miss() { current_ = outer_; }

  static void resolve(py::handle schema, py::object variants) {
    if (current_ == nullptr || current_->key_.empty() || !current_->route_.schema.is(schema))
      return;
    signatures.add({{}, current_->key_}, std::move(variants), 1);
    current_ = nullptr;
  }

 private:
  static inline thread_local Miss* current_ = nullptr;
  const Route& route_;
  const Words& key_;
  Miss* outer_;
};

class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack)
      : op_(op),
        keys_(keys),
        stack_(stack),
        route_(*routes.at(&op.schema())),
        arguments_(torch::jit::last(*stack, op.schema().arguments().size())) {}

  void run(const c10::SafeKernelFunction* python = nullptr) {
    if (take()) return;
    Miss miss(route_, signature_.key);
    (python ? *python : route_.python).callBoxed(op_, keys_, stack_);
  }

  // False if Python has to take the call, which is then untouched.
  bool take() {
    return is_watched() ? in_a_span([this] { return follow_route(); }) : follow_route();
  }

  // The same, ahead of autograd's kernels, whose work it does for a call that they do not follow.
  bool take_early() {
    if (!keys_.has(c10::DispatchKey::ADInplaceOrView)) return take();
    if (!op_.schema().arguments()[0].alias_info()) return false;
    const at::Tensor self = arguments_[0].toTensor();
    if (route_.kind != Kind::kView)
      return take() && (self.unsafeGetTensorImpl()->bump_version(), true);
    const Ancestry ancestry(self);
    if (!is_ours(self) || !ancestry.is_simple() || !take()) return false;
    return ancestry.give_to(stack_->back().toTensor()), true;
  }

 private:
  bool follow_route() {
    const py::handle mode = only_mode();
    if (!mode || !may_act()) return false;
    if (route_.kind == Kind::kPassed) return run_natively(), true;
    if (route_.kind == Kind::kView) return view();
    if (!operands_.collect(arguments_, mode)) return false;
    const bool is_host = operands_.device->is_host, is_named = !operands_.place.is_cpu();
    if (is_long_list()) return is_host && !is_named && !route_.has_outs && join();
    if (route_.kind == Kind::kComposed || route_.kind == Kind::kAttending)
      return (is_named || is_on_device_of(mode)) && compose();
    if (is_named && operands_.asks_for_cpu) return route_.kind == Kind::kConverted && download();
    const bool is_first_ours = !operands_.all.empty() && operands_.all[0].cell;
    if (is_named && route_.kind == Kind::kConverted && !is_first_ours) return upload();
    if (route_.kind == Kind::kFresh) return is_first_ours || lift();
    if (route_.kind == Kind::kAllocation) return allocate();
    if (route_.kind == Kind::kDrawn && is_drawn_in_kernels()) return draw();
    if (route_.kind == Kind::kCounting && is_counter()) return fall_back(Py_None);
    if (!route_.reason_on_host.is_none() && (is_host || route_.kind == Kind::kDrawn))
      return fall_back(route_.reason_on_host);
    return route_.roles && record();
  }

  bool is_long_list() const {
    const auto& all = operands_.all;
    if (all.size() <= route_.most_changes) return false;
    size_t changes = 0;
    for (size_t i = 1; i < all.size(); ++i)
      changes += all[i].tensor->sizes() != all[i - 1].tensor->sizes();
    return all.size() > route_.most_pieces || changes > route_.most_changes;
  }

  bool join() {
    const py::handle reason = NAME("long list").text;
    for (const Operand& one : operands_.all) {
      while (one.cell && one.cell->writer.segment) flush(*one.cell->writer.segment, reason);
    }
    return fall_back(package.native_is_fast);
  }

  bool is_on_device_of(py::handle mode) const {
    return !mode.is_none() && get(mode, NAME("device")).ptr() == operands_.device->object;
  }

  bool is_counter() const {
    return std::ranges::all_of(operands_.all, [](const Operand& one) {
      return one.tensor->dim() == 0 &&
             (!one.cell || (one.cell->attached && one.cell->readers.empty()));
    });
  }

  Values results() const { return torch::jit::last(*stack_, op_.schema().returns().size()); }

  void run_natively(c10::DispatchKeySet more = {}) {
    constexpr c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python);
    c10::impl::ForceDispatchKeyGuard native(package.native_included | more,
                                            package.native_excluded);
    const bool is_named = !more.empty() || !operands_.place.is_cpu();
    op_.redispatchBoxed(is_named ? c10::DispatchKeySet(c10::DispatchKey::CPU) : keys_ & below,
                        stack_);
  }

  c10::IValue& argument(size_t position) { return (stack_->end() - arguments_.size())[position]; }
  std::optional<int> device_position() const {
    return op_.schema().argumentIndexWithName("device");
  }

  // Torch's CPU kernel gets aliases of named operands, and makes its results on the CPU.
  void run_for_cpu() {
    if (const auto position = device_position()) argument(*position) = c10::Device(c10::kCPU);
    if (route_.kind != Kind::kCounting) return run_natively();
    const at::Tensor counter = arguments_[0].toTensor();
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (argument(i).isTensor() && !argument(i).toTensor().is_cpu())
        argument(i) = cpu_alias(argument(i).toTensor());
    }
    run_natively(), stack_->back() = counter;
  }

  // Python sees to ops that may resize a named operand, keep it, or make views of it.
  bool can_run_for_cpu() const {
    const auto is_on_cpu = [](const Operand& one) { return one.tensor->is_cpu(); };
    if (route_.kind == Kind::kCounting) return is_counter();
    return device_position() && std::ranges::all_of(operands_.all, is_on_cpu);
  }

  bool view() {
    const at::Tensor& base = arguments_[0].toTensor();
    const bool ours = is_ours(base);
    if (!ours && has_python_dispatch(base)) return false;
    const bool is_conjugate = base.is_cpu() && base.is_conj();
    if (base.device().type() == named.type && !is_ordinary(base) && !is_conjugate) return false;
    run_natively(ours ? keys_for_views_of(base) : c10::DispatchKeySet());
    if (!ours) return true;
    const auto convert = [](const at::Tensor& view) {
      return has_python_dispatch(view) ? view : as_ours(view);
    };
    if (c10::IValue& result = stack_->back(); result.isTensor()) {
      result = convert(result.toTensor());
    } else {
      c10::List<at::Tensor> views = result.toTensorList();
      for (size_t i = 0; i < views.size(); ++i) views.set(i, convert(views.get(i)));
    }
    return true;
  }

  bool compose() {
    c10::impl::ForceDispatchKeyGuard keys(c10::impl::tls_local_dispatch_key_set().included_,
                                          package.excluded_but_python);
    if (route_.kind == Kind::kAttending && !operands_.place.is_cpu())
      return !has_dropout(op_, *stack_) && (attend(op_, stack_), true);
    std::vector<c10::IValue> written;
    for (int64_t position : route_.written) written.push_back(arguments_[position]);
    op_.callBoxedForDispatchKey(route_.composite, *stack_);
    for_each_tensor(written, [](const at::Tensor& tensor) {
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    });
    return true;
  }

  // As in `composed/drawing.py`.
  bool is_drawn_in_kernels() const {
    const py::object wanted = get(package.options, NAME("kernel_random"));
    if (wanted.ptr() == Py_True) return true;
    const auto is_generator = [](const c10::IValue& value) { return value.isGenerator(); };
    return operands_.place.is_cuda() &&
           (wanted.is_none() || std::ranges::any_of(arguments_, is_generator));
  }

  bool draw() {
    const Draw draw(op_.schema(), arguments_, operands_);
    if (!route_.keyed || !draw.is_usual()) return false;
    c10::impl::ForceDispatchKeyGuard keys(c10::impl::tls_local_dispatch_key_set().included_,
                                          package.excluded_but_python);
    Stack call = draw.keyed_arguments();
    route_.keyed->callBoxed(call);
    torch::jit::drop(*stack_, arguments_.size());
    return std::ranges::move(call, std::back_inserter(*stack_)), true;
  }

  // False only if `composed/masks.py` would leave the call to torch, having run the same ops.
  bool may_have_dense_mask() const {
    if (route_.kind != Kind::kIndexed || operands_.all.size() < 2) return false;
    if (!operands_.device->is_host) return true;
    const at::Tensor &x = *operands_.all[0].tensor, &mask = *operands_.all[1].tensor;
    const int64_t length = mask.numel();
    const bool is_whole = mask.scalar_type() == c10::kBool && mask.sizes() == x.sizes();
    if (!is_whole || x.is_complex() || length < package.fewest_true) return false;
    if (!mask.is_non_overlapping_and_dense()) return true;
    const at::Tensor plain = is_ours(mask) ? peek(mask) : mask;
    if (!plain.defined()) return true;
    const bool* values = plain.const_data_ptr<bool>();
    const int64_t runs = package.sample_side, run = package.sample_side;
    int64_t seen = 0;
    for (int64_t i = 0; i < runs; ++i) {
      const bool* first = values + (length - run) * i / (runs - 1);
      seen += std::count(first, first + run, true);
    }
    return seen * length / (runs * run) >= package.fewest_true + length / package.sparsest;
  }

  // Whether a native result can become the device's as it is. A GPU takes a large one at once.
  bool can_adopt(const at::Tensor& tensor) const {
    if (!tensor.is_cpu() || !is_new(tensor)) return false;
    const int64_t nbytes = tensor.storage().nbytes();
    return operands_.device->is_host || nbytes <= package.small_bytes;
  }

  bool lift() {
    const at::Tensor& fresh = arguments_[0].toTensor();
    if (!can_adopt(fresh) || !fresh.storage().resizable()) return false;
    return stack_->back() = adopted(fresh, operands_.device, c10::kCPU), true;
  }

  bool allocate() {
    const auto is_pinning = [](const c10::IValue& value) {
      return value.isBool() && value.toBool();
    };
    if (std::ranges::any_of(arguments_, is_pinning)) return false;
    if (at::globalContext().deterministicAlgorithms()) return false;  // then torch fills it
    run_for_cpu();
    const at::Tensor& made = stack_->back().toTensor();
    const bool is_adopted =
        can_adopt(made) && (operands_.device->is_host || operands_.place.is_cpu());
    if (is_adopted || !is_ordinary(made)) return adopt_results({}), true;
    const at::Tensor result = pending(operands_.device, operands_.place, made.scalar_type(),
                                      made.sizes(), made.strides());
    return make_ours(result), stack_->back() = result, true;
  }

  // These two are `_to_copy` to and from a named device.
  bool upload() {
    return std::cmp_less_equal(arguments_[0].toTensor().nbytes(), package.small_bytes) &&
           fall_back(Py_None);
  }

  bool download() {
    const at::Tensor plain = peek(arguments_[0].toTensor());
    return plain.defined() && (argument(0) = plain, run_natively(), true);
  }

  // With None for a reason, it is not counted.
  bool fall_back(py::handle reason) {
    const bool is_intended = reason.is_none() || reason.equal(package.native_is_fast);
    const bool is_named = !operands_.place.is_cpu();
    if (route_.has_outs || (is_named && !can_run_for_cpu())) return false;
    if (!is_intended && flag(package.options, NAME("strict"))) return false;
    if (!reason.is_none() && is_watched()) return false;
    if (route_.kind == Kind::kDrawn) package.wait_for_turn();
    auto next = operands_.all.begin();  // they are in the order of the arguments
    for (size_t position = 0; position < arguments_.size() && !route_.written.empty(); ++position) {
      const bool is_written = std::ranges::count(route_.written, int64_t(position)) > 0;
      for_each_tensor(arguments_[position], [&](const at::Tensor& tensor) {
        if (!is_number(tensor)) next++->is_written |= is_written;
      });
    }
    if (!operands_.bring_to_host(NAME("fallback").text)) return false;
    std::vector<at::Tensor> given;
    for (const Operand& one : operands_.all) given.push_back(*one.tensor);
    {
      Pins pins(operands_);
      py::gil_scoped_release unlocked;
      if (route_.kind == Kind::kIndexed && !is_named) expand_mask(&argument(0), arguments_.size());
      is_named ? run_for_cpu() : run_natively();
    }
    if (!reason.is_none()) count_native(reason, is_intended);
    return adopt_results(given), true;
  }

  // Another thread's op must not detach the operands meanwhile.
  struct Pins {
    explicit Pins(const Operands& operands) : operands(operands) { change(1); }
    ~Pins() { change(-1); }
    void change(int amount) const {
      for (const Operand& one : operands.all) {
        if (one.cell) one.cell->pins += amount;
      }
    }
    const Operands& operands;
  };

  void count_native(py::handle reason, bool is_intended) const {
    if (is_intended) return count_in(counter(NAME("library_calls")), route_.name, 1);
    PyObject* last = PyDict_GetItem(counter(NAME("fallback_reasons")).ptr(), route_.name.ptr());
    if (last && reason.equal(py::handle(last)))
      return count_in(counter(NAME("fallback_ops")), route_.name, 1);
    package.count_fallback(route_.name, reason);
  }

  // Puts results on the device, unless one is unusual or shares memory: Python's `wrap` takes
  // those.
  void adopt_results(const std::vector<at::Tensor>& given) {
    std::vector<c10::IValue*> made;
    bool all_new = true;
    for (auto result = stack_->end() - results().size(); result != stack_->end(); ++result) {
      if (!result->isTensor() || !result->toTensor().defined()) continue;
      const at::Tensor& tensor = result->toTensor();
      if (std::ranges::any_of(given, [&](auto& one) { return one.is_same(tensor); })) continue;
      made.push_back(&*result);
      all_new = all_new && tensor.use_count() == 1 && can_adopt(tensor);
    }
    if (all_new) {
      for (c10::IValue* result : made)
        *result = adopted(result->toTensor(), operands_.device, operands_.place);
      return;
    }
    InsideDispatch state;
    py::list operands, returned;
    for (const at::Tensor& tensor : given) operands.append(own(THPVariable_Wrap(tensor)));
    for_each_tensor(results(),
                    [&](auto& result) { returned.append(own(THPVariable_Wrap(result))); });
    for (c10::IValue* result : made) {
      const py::object plain = own(THPVariable_Wrap(result->toTensor()));
      *result = unpack(package.wrap(plain, returned, operands, py::handle(operands_.device->object),
                                    own(THPDevice_New(operands_.place))));
    }
  }

  bool record() {
    if (!signature_.describe(op_.schema(), *route_.roles, arguments_, operands_.device)) {
      return signature_.key.resize(0), false;
    }
    const py::object* variants = signatures.find({{}, signature_.key});
    if (variants == nullptr) return false;
    Words layouts;
    const auto binding = Variants<Binding>::find(*variants, signature_.inputs.data(), layouts);
    if (!binding) return false;
    if (!binding->recipe) return !may_have_dense_mask() && fall_back(binding->refusal);
    const int64_t most = binding->is_library_call ? -1 : package.snapshot_bytes;
    const auto is_in_the_way = [&](const Operand& one) {  // as in `is_better_at_once`
      return one.is_foreign() && std::cmp_greater(one.tensor->nbytes(), most);
    };
    if (binding->is_heavy && operands_.device->is_host &&
        std::ranges::any_of(operands_.all, is_in_the_way)) {
      return fall_back(package.native_is_fast);
    }
    return binding->record(operands_, signature_.inputs, layouts.data(), arguments_, stack_);
  }

  const c10::OperatorHandle& op_;
  c10::DispatchKeySet keys_;
  Stack* stack_;
  const Route& route_;
  Values arguments_;
  Operands operands_;
  Signature signature_;
};

inline void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  Gil gil;
  Call(op, keys, stack).run();
}

// The first stop of a call that is bound for the Python key. Most have no business in between.
inline void enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet usual({Key::CPU, Key::BackendSelect, Key::Python, Key::AutogradCPU,
                                       Key::ADInplaceOrView, Key::PythonTLSSnapshot});
  bool is_direct = usual.isSupersetOf(keys) && has_usual_keys();
  for_each_tensor(torch::jit::last(*stack, op.schema().arguments().size()),
                  [&](const at::Tensor& tensor) { is_direct = is_direct && !is_followed(tensor); });
  if (is_direct) {
    Gil gil;
    if (Call(op, keys, stack).take_early()) return;
  }
  const at::impl::MaybeSetTLSOnEntryGuard snapshot;  // as torch's own kernel for this key does
  op.redispatchBoxed(keys & c10::DispatchKeySet(keys.FULL_AFTER, Key::PythonTLSSnapshot), stack);
}

// Whether autograd, where it follows no operand, only notes a write to the first one, or a view of
// it that strides describe.
inline bool can_enter_early(const c10::FunctionSchema& schema, Kind kind) {
  const auto& formals = schema.arguments();
  const auto is_aliased = [](const c10::Argument& formal) { return formal.alias_info(); };
  const auto is_tensor = [](const c10::Argument& formal) {
    return formal.type()->kind() == c10::TypeKind::TensorType;
  };
  if (formals.empty() || std::any_of(formals.begin() + 1, formals.end(), is_aliased)) return false;
  if (is_aliased(formals[0]) && !is_tensor(formals[0])) return false;
  if (kind == Kind::kView) {
    constexpr std::string_view others[] = {"aten::detach", "aten::_conj", "aten::_neg_view",
                                           "aten::view_as_real", "aten::view_as_complex"};
    return is_tensor(schema.returns()[0]) && !schema.is_mutable() &&
           schema.overload_name() != "dtype" && std::ranges::count(others, schema.name()) == 0;
  }
  const bool is_computed = kind == Kind::kComputed || kind == Kind::kCounting ||
                           kind == Kind::kConverted || kind == Kind::kIndexed;
  return is_computed && (!is_aliased(formals[0]) || formals[0].alias_info()->isWrite());
}

inline c10::OperatorHandle operator_of(py::handle schema) {
  const auto [name, overload] =
      schema.attr("full_name").cast<std::pair<std::string, std::string>>();
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
}

// By a plain function: a thread that is dispatching sees either the old one or the new one.
template <auto kFunction>
void replace_kernel(const c10::OperatorHandle& op, c10::DispatchKey key) {
  new auto(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, c10::KernelFunction::makeFromBoxedFunction<kFunction>(),
      std::nullopt, nullptr, "eagerbackend"));
}

inline c10::DispatchKey composite_key(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  for (Key key : {Key::CompositeImplicitAutograd, Key::CompositeExplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) return key;
  }
  return Key::CompositeExplicitAutogradNonFunctional;
}

inline void take_over(py::object schema, int kind, py::object reason_on_host, py::handle written,
                      py::handle roles, py::handle keyed) {
  const c10::OperatorHandle op = operator_of(schema);
  if (routes.count(&op.schema())) return;
  auto* route = new Route{op.getComputedKernelForDispatchKey(c10::DispatchKey::Python),
                          Kind(kind),
                          composite_key(op),
                          schema,
                          schema.attr("name"),
                          py::len(schema.attr("outs")) > 0,
                          reason_on_host,
                          integers(written)};
  if (!keyed.is_none()) route->keyed = operator_of(keyed);
  if (const py::object limits = schema.attr("list_limits"); !limits.is_none())
    std::tie(route->most_pieces, route->most_changes) = limits.cast<std::pair<size_t, size_t>>();
  if (!roles.is_none()) route->roles.emplace();
  for (py::handle pair : roles.is_none() ? py::tuple() : borrow(roles)) {
    const auto [is_size, constants] = pair.cast<std::pair<bool, py::object>>();
    Role& role = route->roles->emplace_back(Role{is_size, !constants.is_none()});
    for (py::handle value : role.is_scalar ? constants : py::tuple())
      role.constants.push_back(value.cast<double>());
  }
  routes[&op.schema()] = route;
  replace_kernel<&intercept>(op, c10::DispatchKey::Python);
  if (can_enter_early(op.schema(), route->kind) && (route->roles || route->kind == Kind::kView))
    replace_kernel<&enter>(op, c10::DispatchKey::PythonTLSSnapshot);
}

}  // namespace eagerbackend
