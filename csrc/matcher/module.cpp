// The matcher: it takes calls at torch's dispatcher, and records them into the runtime as Python
// would. It decides nothing. Python chooses each op's route and binds each signature, and writes
// those decisions down as tables that are read here.
#include "library.h"
#include "methods.h"
#include "named.h"

namespace eagerbackend {
namespace {

// Torch asks each operand of a subclass for `__torch_function__`, and would intern that name anew.
PyObject* attribute_by_text(PyObject* self, char* text) {
  const bool is_known = std::strcmp(text, "__torch_function__") == 0;
  PyObject* name =
      is_known ? Py_NewRef(NAME("__torch_function__").text) : PyUnicode_FromString(text);
  return name ? PyObject_GetAttr(self, py::reinterpret_steal<py::object>(name).ptr()) : nullptr;
}

struct Service final : Matcher {
  Cell* cell_in(PyObject* storage) noexcept override try {
    return cell_of(*reinterpret_cast<c10::StorageImpl*>(integer(get(storage, NAME("_cdata")))));
  } catch (const std::exception&) {
    return nullptr;
  }

  LibraryCall* new_library_call(PyObject* object) noexcept override try {
    WithoutCollection quiet;
    const py::handle recipe = object;
    return new TorchCall(recipe.attr("library_call"), recipe.attr("layouts"));
  } catch (const std::exception&) {
    return nullptr;
  }
};

void connect(py::dict given) {
  const auto keep = [&](const char* name) { return py::object(given[name]).release(); };
  const auto number = [&](const char* name) { return integer(given[name]); };
#define KEEP(name) .name = keep(#name)
#define NUMBER(name) .name = number(#name)
#define KEYS(name) .name = c10::DispatchKeySet(c10::DispatchKeySet::RAW, number(#name))
  // clang-format off
  package = {
      KEEP(tensor_type), KEEP(mode_type), KEEP(binding_type), KEEP(slot_type), KEEP(options),
      KEEP(counters), KEEP(native_is_fast), KEEP(flush), KEEP(enforce_budgets), KEEP(wrap),
      KEEP(count_fallback), KEEP(wait_for_turn), KEEP(cuda_key), KEEP(listeners), KEEP(new_span),
      KEEP(has_room), KEEP(deferred), NUMBER(snapshot_bytes), NUMBER(small_bytes),
      NUMBER(fewest_true), NUMBER(sparsest), NUMBER(sample_side),
      KEYS(native_included), KEYS(native_excluded), KEYS(excluded_but_python),
      .lock_depth = reinterpret_cast<const int*>(number("lock_depth"))};
  // clang-format on
  auto* tensor_type = reinterpret_cast<PyTypeObject*>(package.tensor_type.ptr());
  tensor_type->tp_getattr = &attribute_by_text;
  indexing::take_over(tensor_type), methods::take_over();
  runtime = given["runtime"].cast<py::capsule>().get_pointer<Runtime>();
  runtime->connect(new Service);
}

}  // namespace
}  // namespace eagerbackend

PYBIND11_MODULE(eagerbackend_matcher, module) {
  using namespace eagerbackend;
  module.def("connect", &eagerbackend::connect);
  module.def("take_over", &take_over);
  module.def("remember_signature", &Miss::resolve);
  module.def("name_devices", &name_devices);
  module.def("peek", [](py::handle tensor) { return own(THPVariable_Wrap(peek(unpack(tensor)))); });
}
