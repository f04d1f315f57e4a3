// The fast path: takes the common calls at torch's Python dispatch key, before they are converted
// to Python objects. It decides nothing itself. Python chooses each op's route and binds each
// signature; any other call goes on to `__torch_dispatch__`, as it would without this module.
#include "fallback.h"
#include "flush.h"
#include "indexing.h"
#include "item.h"
#include "record.h"

namespace eagerbackend {
namespace {

using torch::jit::Stack;

// The same as `Kind` in `_dispatch/fast_path.py`.
enum class Kind { kView, kComposed, kAllocation, kComputed, kFresh, kPassed, kDrawn };

struct Route {
  c10::SafeKernelFunction python;
  Kind kind;
  c10::DispatchKey composite;  // the key of torch's own code for a composed op
  py::object schema, name;
  py::object reason_on_host;                        // why host devices run it natively, or None
  std::vector<int64_t> written;                     // positions of arguments
  std::optional<std::vector<Constants>> constants;  // if it has a rule
};

// What Python made of a signature: a binding, or else the reason why it runs natively.
struct Verdict {
  std::optional<Binding> binding;
  py::object reason;
};

constexpr size_t kMostSignatures = 8192;
// Both are guarded by the GIL, and never freed.
auto& routes = *new std::unordered_map<const c10::FunctionSchema*, Route>;
auto& verdicts = *new Cache<Verdict>;

// The call that this thread has handed to Python, in the hope of learning its binding.
struct Lesson {
  const Route* route = nullptr;
  Key key;
};
thread_local Lesson* lesson = nullptr;

class Listening {
 public:
  explicit Listening(Lesson& inner) : outer_(std::exchange(lesson, &inner)) {}
  Listening(const Listening&) = delete;
  ~Listening() { lesson = outer_; }

 private:
  Lesson* outer_;
};

class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack, const Route& route)
      : op_(op),
        keys_(keys),
        stack_(stack),
        route_(route),
        arguments_(torch::jit::last(*stack, op.schema().arguments().size())) {}

  // False if Python has to take the call, which is then untouched.
  bool run(Lesson& to_learn) {
    py::object default_device = mode_device();
    if (!default_device || !flag(package.options, NAME("fast_path"))) return false;
    if (route_.kind == Kind::kPassed) return run_natively(op_, keys_, stack_), true;
    if (route_.kind == Kind::kView) return view();
    if (!operands_.collect(arguments_, default_device)) return false;
    if (route_.kind == Kind::kComposed) return operands_.device.is(default_device) && compose();
    if (route_.kind == Kind::kFresh) return !default_device.is_none() && is_on_host() && lift();
    if (route_.kind == Kind::kAllocation) return is_on_host() && allocate();
    if (!route_.reason_on_host.is_none() && is_on_host()) return fall_back(route_.reason_on_host);
    return route_.constants && record(to_learn);
  }

 private:
  bool is_on_host() const { return flag(operands_.device, NAME("_is_host")); }
  size_t result_count() const { return op_.schema().returns().size(); }

  bool view() {
    const at::Tensor& base = arguments_[0].toTensor();
    const bool ours = is_ours(base);
    if (!ours && has_python_dispatch(base)) return false;
    run_natively(op_, keys_, stack_);
    if (!ours) return true;
    for_each_tensor(torch::jit::last(*stack_, result_count()), [](const at::Tensor& result) {
      if (!has_python_dispatch(result)) make_ours(result);
    });
    return true;
  }

  bool compose() {
    py::gil_scoped_release unlocked;
    c10::impl::ForceDispatchKeyGuard keys(c10::impl::tls_local_dispatch_key_set().included_,
                                          package.excluded_but_python);
    std::vector<c10::IValue> written;
    for (int64_t position : route_.written) written.push_back(arguments_[position]);
    op_.callBoxedForDispatchKey(route_.composite, *stack_);
    for_each_tensor(written, [](const at::Tensor& tensor) {
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    });
    return true;
  }

  bool lift() {
    const at::Tensor& fresh = arguments_[0].toTensor();
    const c10::Storage& storage = fresh.storage();
    if (!storage.resizable() || storage.use_count() > 1 || has_python_dispatch(fresh)) return false;
    at::Tensor twin = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), fresh.dtype());
    twin.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(),
                                                      fresh.storage_offset());
    adopt(storage, operands_.device);
    make_ours(twin);
    stack_->back() = std::move(twin);
    return true;
  }

  bool allocate() {
    const auto is_pinning = [](const c10::IValue& value) {
      return value.isBool() && value.toBool();
    };
    if (std::any_of(arguments_.begin(), arguments_.end(), is_pinning)) return false;
    InsideDispatch state;
    run_natively(op_, keys_, stack_);
    adopt_results(stack_, result_count(), operands_);
    return true;
  }

  bool fall_back(py::handle reason) {
    if (flag(package.options, NAME("strict"))) return false;
    InsideDispatch state;
    if (route_.kind == Kind::kDrawn) call(package.wait_for_turn);
    for (int64_t position : route_.written) operands_.mark_written(arguments_[position]);
    {
      Attached attached(operands_);
      py::gil_scoped_release unlocked;
      run_natively(op_, keys_, stack_);
    }
    count_fallback(route_.name, reason);
    adopt_results(stack_, result_count(), operands_);
    return true;
  }

  bool record(Lesson& to_learn) {
    Signature signature;
    if (!signature.describe(op_.schema(), *route_.constants, arguments_, operands_.device)) {
      return false;
    }
    const std::shared_ptr<Verdict> known = verdicts.find(signature.key);
    if (!known) return to_learn = {&route_, signature.key}, false;
    return known->binding ? known->binding->record(operands_, arguments_, stack_)
                          : fall_back(known->reason);
  }

  const c10::OperatorHandle& op_;
  c10::DispatchKeySet keys_;
  Stack* stack_;
  const Route& route_;
  Arguments arguments_;
  Operands operands_;
};

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  py::gil_scoped_acquire gil;
  const Route& route = routes.at(&op.schema());
  Lesson to_learn;
  Listening listening(to_learn);
  if (!Call(op, keys, stack, route).run(to_learn)) route.python.callBoxed(op, keys, stack);
}

void teach(py::handle schema, py::object verdict) {
  if (lesson == nullptr || lesson->route == nullptr || !lesson->route->schema.is(schema)) return;
  lesson->route = nullptr;
  const auto known = std::make_shared<Verdict>();
  if (PyUnicode_Check(verdict.ptr())) {
    known->reason = verdict;
  } else {
    known->binding.emplace(verdict);
  }
  verdicts.add(lesson->key, known, kMostSignatures);
}

std::vector<Constants> constants_from(py::handle arguments) {
  std::vector<Constants> all;
  for (py::handle values : arguments) {
    Constants& constants = all.emplace_back();
    if (values.is_none()) continue;
    constants.emplace();
    for (py::handle value : values) constants->push_back(PyFloat_AsDouble(value.ptr()));
  }
  return all;
}

c10::DispatchKey composite_key(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  for (Key key : {Key::CompositeImplicitAutograd, Key::CompositeExplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) return key;
  }
  return Key::CompositeExplicitAutogradNonFunctional;
}

void take_over(py::handle schema, const char* name, const char* overload, int kind,
               py::handle reason_on_host, py::handle written, py::handle constants) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const c10::OperatorHandle op = dispatcher.findSchemaOrThrow(name, overload);
  Route route{op.getComputedKernelForDispatchKey(c10::DispatchKey::Python),
              Kind(kind),
              composite_key(op),
              py::reinterpret_borrow<py::object>(schema),
              schema.attr("name"),
              py::reinterpret_borrow<py::object>(reason_on_host),
              integers(written)};
  if (!constants.is_none()) route.constants = constants_from(constants);
  if (!routes.emplace(&op.schema(), std::move(route)).second) return;
  // A plain function, like the kernel it replaces: a thread that is dispatching sees either one.
  new auto(dispatcher.registerImpl(op.operator_name(), c10::DispatchKey::Python,
                                   c10::KernelFunction::makeFromBoxedFunction<&intercept>(),
                                   std::nullopt, nullptr, "eagerbackend"));
}

// Torch asks each operand of a subclass for `__torch_function__`, and would intern that name anew.
PyObject* attribute_by_text(PyObject* self, char* text) {
  const bool is_known = std::strcmp(text, "__torch_function__") == 0;
  PyObject* name =
      is_known ? Py_NewRef(NAME("__torch_function__").text) : PyUnicode_FromString(text);
  return name ? PyObject_GetAttr(self, py::reinterpret_steal<py::object>(name).ptr()) : nullptr;
}

void connect(py::dict given) {
  const auto keep = [&](const char* name) { return py::object(given[name]).release(); };
  const auto number = [&](const char* name) { return integer(given[name]); };
#define KEEP(name) .name = keep(#name)
#define NUMBER(name) .name = number(#name)
#define KEYS(name) .name = c10::DispatchKeySet(c10::DispatchKeySet::RAW, number(#name))
#define FUNCTION(name) .name = reinterpret_cast<decltype(Package::name)>(number(#name))
  // clang-format off
  package = {
      KEEP(tensor_type), KEEP(mode_type), KEEP(cell_type), KEEP(segment_type),
      KEEP(buffer_type), KEEP(adopted_buffer_type), KEEP(no_kernel),
      KEEP(options), KEEP(counters), KEEP(queue), KEEP(acquire), KEEP(release),
      KEEP(prepare), KEEP(submit), KEEP(enforce_budgets), KEEP(flush), KEEP(attach),
      KEEP(swap_memory), KEEP(wrap), KEEP(count_fallback), KEEP(flush_now), KEEP(wait_for_turn),
      NUMBER(segment_ops), NUMBER(total_ops), NUMBER(dead_bytes), NUMBER(small_bytes),
      KEYS(native_included), KEYS(native_excluded), KEYS(excluded_but_python),
      FUNCTION(parallel), FUNCTION(thread_number)};
  // clang-format on
  auto* tensor_type = reinterpret_cast<PyTypeObject*>(package.tensor_type.ptr());
  tensor_type->tp_getattr = &attribute_by_text;
  indexing::take_over(tensor_type);
}

}  // namespace
}  // namespace eagerbackend

PYBIND11_MODULE(eagerbackend_fast_path, module) {
  module.def("connect", &eagerbackend::connect);
  module.def("take_over", &eagerbackend::take_over);
  module.def("teach", &eagerbackend::teach);
  module.def("run_known", &eagerbackend::run_known);
  module.def("learn_program", &eagerbackend::learn_program);
  module.def("item", &eagerbackend::item);
  module.def("forget_programs", [] { eagerbackend::programs.clear(); });
}
