// The fast path: a queue, a matcher and an executor that work on C++ structs. It decides nothing.
// Python chooses each op's route, binds each signature and plans each program, and writes those
// decisions down as tables that this module reads.
#include <pthread.h>

#include "methods.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, eagerbackend::Ref<T>, true)

namespace eagerbackend {
namespace {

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
  // clang-format off
  package = {
      KEEP(tensor_type), KEEP(mode_type), KEEP(binding_type), KEEP(slot_type), KEEP(options),
      KEEP(counters), KEEP(native_is_fast), KEEP(flush), KEEP(enforce_budgets), KEEP(wrap),
      KEEP(count_fallback), KEEP(wait_for_turn), KEEP(take_cell), KEEP(listeners), KEEP(new_span),
      KEEP(has_room), NUMBER(snapshot_bytes), NUMBER(segment_ops), NUMBER(total_ops), NUMBER(segments),
      NUMBER(head_start_ops), NUMBER(dead_bytes), NUMBER(fewest_true), NUMBER(sparsest),
      NUMBER(sample_side), NUMBER(tile_bytes), NUMBER(kept_bytes), NUMBER(share_of_a_limit),
      KEYS(native_included), KEYS(native_excluded), KEYS(excluded_but_python),
      .lock_depth = reinterpret_cast<const int*>(number("lock_depth"))};
  // clang-format on
  auto* tensor_type = reinterpret_cast<PyTypeObject*>(package.tensor_type.ptr());
  tensor_type->tp_getattr = &attribute_by_text;
  indexing::take_over(tensor_type), methods::take_over();
  const auto unlock = [] { Arena::mutex.unlock(); };
  pthread_atfork([] { Arena::mutex.lock(); }, unlock, unlock);
}

void use_threads(int64_t start, int64_t number) {
  start_team = reinterpret_cast<decltype(start_team)>(start);
  thread_number = reinterpret_cast<decltype(thread_number)>(number);
}

// A buffer that Python made is passed back as it came.
py::object buffer_of(const Cell& cell) {
  if (!cell.buffer) return py::none();
  const bool is_pythons = cell.buffer->python_owner() && cell.buffer->arena == nullptr;
  return is_pythons ? borrow(cell.buffer->python_owner()) : py::cast(cell.buffer);
}

char* address_of(py::handle buffer) {
  return reinterpret_cast<char*>(integer(buffer.attr("address")));
}

void set_buffer(Cell& cell, py::object buffer) {
  if (buffer.is_none()) {
    cell.buffer = {};
  } else if (py::isinstance<Buffer>(buffer)) {
    cell.buffer = buffer.cast<Buffer*>();
  } else {
    cell.buffer =
        new Buffer{0, address_of(buffer), 0, nullptr, buffer.release().ptr(), &release_anywhere};
  }
}

void define_memory(py::module_& module) {
  py::class_<Buffer, Ref<Buffer>>(module, "Buffer")
      .def_property_readonly("address",
                             [](Buffer& self) { return reinterpret_cast<int64_t>(self.address); })
      .def_property_readonly("block", [](Buffer& self) -> py::object {
        return self.python_owner() ? py::object(self.python_owner().attr("block")) : py::none();
      });
  py::class_<Arena>(module, "Arena")
      .def("allocate",
           [](Arena& self, py::handle nbytes) { return self.allocate(integer(nbytes)); })
      .def("adopt",
           [](Arena& self, py::object buffer, int64_t nbytes) {
             char* address = address_of(buffer);
             return self.adopt(address, nbytes, buffer.release().ptr(), &release_anywhere);
           })
      .def("usage", &Arena::usage)
      .def("reset_peak", &Arena::reset_peak)
      .def("free_idle", &Arena::free_idle);
}

py::object segment_of(const Use& use) {
  return use.segment ? py::cast(use.segment->shared_from_this()) : py::none();
}

void define_cell(py::module_& module) {
  owner_type = reinterpret_cast<PyTypeObject*>(py::class_<Owner>(module, "Owner").ptr());
  py::class_<Cell, Ref<Cell>> cell(module, "Cell");
  cell.def_readwrite("nbytes", &Cell::nbytes)
      .def_readwrite("attached", &Cell::attached)
      .def_readwrite("is_counted", &Cell::is_counted)
      .def_readwrite("pins", &Cell::pins)
      .def_property("buffer", &buffer_of, &set_buffer)
      .def_property(
          "device", [](Cell& self) { return self.device->object; },
          [](Cell& self, py::handle device) { self.device = Device::of(device); })
      .def_property_readonly("is_alive", [](Cell& self) { return self.is_alive.load(); })
      .def_property_readonly("writer", [](Cell& self) { return segment_of(self.writer); })
      .def_property_readonly("readers", [](Cell& self) {
        WithoutCollection quiet;
        return tuple_of(self.readers, segment_of);
      });
  for (auto [name, field] : {std::pair("loans", &Cell::loans), std::pair("error", &Cell::error)}) {
    cell.def_property(
        name, [field](Cell& self) { return py::handle(self.*field ? self.*field : Py_None); },
        [field](Cell& self, py::object value) {
          release_anywhere(
              std::exchange(self.*field, value.is_none() ? nullptr : value.release().ptr()));
        });
  }
}

py::object cast_cell(const Ref<Cell>& cell) { return py::cast(cell); }
py::object cast_integer(int64_t value) { return py::int_(value); }

py::list ops_of(const Segment& segment, size_t start, size_t stop, auto cast_slot) {
  py::list ops;
  for (size_t op = start; op < stop; ++op) {
    ops.append(py::make_tuple(segment.ops[op].keep_recipe,
                              tuple_of(segment.slots_of(op), cast_slot),
                              tuple_of(segment.inputs_of(op), cast_integer),
                              tuple_of(segment.scalars_of(op), std::mem_fn(&Number::to_python))));
  }
  return ops;
}

py::list last_ops(const Segment& segment, size_t count) {
  const size_t stop = segment.ops.size();
  return ops_of(segment, stop - std::min(count, stop), stop,
                [&](int64_t slot) { return cast_cell(segment.cells[slot]); });
}

py::tuple batch(const Segment& segment, size_t count) {
  count = std::min(count, segment.ops.size());
  const py::list ops = ops_of(segment, 0, count, cast_integer);
  const std::vector<int64_t> alive = segment.alive(count);
  return py::make_tuple(ops, tuple_of(std::span(segment.cells).first(alive.size()), cast_cell),
                        tuple_of(alive, [](int64_t flag) { return py::bool_(flag != 0); }));
}

c10::StorageImpl& unpack_storage(py::handle storage) {
  return *reinterpret_cast<c10::StorageImpl*>(integer(get(storage, NAME("_cdata"))));
}

Ref<Cell> find_cell(Queue&, py::handle storage) {
  c10::StorageImpl& own = unpack_storage(storage);
  if (cell_of(own) == nullptr && cell_attribute(own)) package.take_cell(storage);
  return cell_of(own);
}

Ref<Cell> give_cell(Queue&, py::handle storage, py::handle device) {
  Ref<Cell> cell(new Cell(Device::of(device), unpack_storage(storage).nbytes(), true));
  storage.attr("_cell") = std::make_unique<Owner>(cell);
  return cell;
}

std::shared_ptr<Segment> append(Queue& self, py::handle device, py::handle recipe, py::handle given,
                                py::handle inputs, py::handle numbers, py::handle into) {
  std::vector<Cell*> cells;
  std::vector<Number> scalars;
  for (py::handle cell : given) cells.push_back(cell.cast<Cell*>());
  for (py::handle number : numbers) scalars.push_back(Number::of(number));
  Segment* segment = into.is_none() ? nullptr : into.cast<Segment*>();
  const std::vector<int64_t> sizes = integers(inputs);
  const Arguments op{cells, sizes, scalars};
  return *self.append(Device::of(device), Recipe::of(recipe), op, segment).place;
}

// Python calls these under its lock, which also holds collections back.
void define_queue(py::module_& module) {
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def_readonly("is_queued", &Segment::is_queued)
      .def_readwrite("thread", &Segment::thread)
      .def_readwrite("is_running", &Segment::is_running)
      .def_property_readonly("device", [](Segment& self) { return self.device->object; })
      .def_property_readonly("op_count", [](Segment& self) { return self.ops.size(); })
      .def("recipes",
           [](Segment& self) { return tuple_of(self.ops, std::mem_fn(&Segment::Op::keep_recipe)); })
      .def("cells", [](Segment& self) { return tuple_of(self.cells, cast_cell); })
      .def("last_ops", &last_ops)
      .def("batch", &batch);
  py::class_<Account>(module, "Account")
      .def_readonly("promised", &Account::promised)
      .def_readwrite("credit", &Account::credit);
  py::class_<Queue>(module, "Queue")
      .def(
          "account", [](Queue&, py::handle device) { return &Device::of(device)->account; },
          py::return_value_policy::reference)
      .def_readonly("op_count", &Queue::op_count)
      .def_readwrite("new_bytes", &Queue::new_bytes)
      .def_property_readonly("segment_count", [](Queue& self) { return self.segments.size(); })
      .def("segments",
           [](Queue& self) {
             WithoutCollection quiet;
             return tuple_of(self.segments, [](auto& segment) { return py::cast(segment); });
           })
      .def("cell_of", &find_cell)
      .def("give_cell", &give_cell)
      .def("new_cell",
           [](Queue&, py::handle device, int64_t nbytes, bool is_alive) {
             return Ref<Cell>(new Cell(Device::of(device), nbytes, is_alive));
           })
      .def("append", &append, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg("into") = py::none())
      .def("join_own", &Queue::join_own)
      .def("retire",
           [](Queue& self, Segment& segment, size_t count) {
             std::vector<int64_t> rest(segment.ops.size() - count);
             std::iota(rest.begin(), rest.end(), count);
             self.retire(segment, rest);
           })
      .def("run_known", [](Queue&, Segment& segment, size_t count,
                           py::handle reason) { return run_known(segment, count, reason); })
      .def("remember", [](Queue&, Segment& segment, size_t count, py::handle alive,
                          py::handle program) { remember(segment, count, alive, program); });
  module.attr("queue") = py::cast(&queue, py::return_value_policy::reference);
}

}  // namespace
}  // namespace eagerbackend

PYBIND11_MODULE(eagerbackend_fast_path, module) {
  using namespace eagerbackend;
  define_memory(module), define_cell(module), define_queue(module);
  module.def("connect", &eagerbackend::connect);
  module.def("use_threads", &use_threads);
  module.def("take_over", &take_over);
  module.def("remember_signature", &Miss::resolve);
  module.def("peek", &peek);
}
