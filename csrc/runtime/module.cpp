// The runtime: cells, the queue, memory, programs and the streams of all devices. It knows nothing
// of torch, and decides nothing: Python plans each program, and writes that down as tables.
#include <pybind11/stl.h>

#include "../shared/interface.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, eagerbackend::Ref<T>, true)

#include "../memory_reporter.cpp"  // for a machine that cannot build it
#include "gpu/bindings.h"
#include "service.h"

namespace eagerbackend {
namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;

char* pointer(int64_t address) { return reinterpret_cast<char*>(address); }

void connect(py::dict given) {
#define KEEP(name) package.name = py::object(given[#name]).release()
#define NUMBER(name) package.name = integer(given[#name])
  KEEP(options), KEEP(counters), KEEP(listeners), KEEP(is_profiling), KEEP(thread_count);
  NUMBER(segment_ops), NUMBER(total_ops), NUMBER(segments), NUMBER(head_start_ops),
      NUMBER(dead_bytes), NUMBER(kept_bytes), NUMBER(spare_kept_bytes);
  package.lock_depth = reinterpret_cast<const int*>(integer(given["lock_depth"]));
}

void define_memory(py::module_& module) {
  py::class_<Buffer, Ref<Buffer>>(module, "Buffer")
      .def(py::init([](py::object owner, int64_t address) {
        return Ref(
            new Buffer{0, pointer(address), 0, nullptr, owner.release().ptr(), &release_anywhere});
      }))
      .def_property_readonly("address",
                             [](Buffer& self) { return reinterpret_cast<int64_t>(self.address); })
      .def_property_readonly("owner", [](Buffer& self) {
        return py::handle(self.free == &release_anywhere ? (PyObject*)self.owner : Py_None);
      });
  py::class_<Arena, std::unique_ptr<Arena, py::nodelete>>(module, "Arena")
      .def("allocate",
           [](Arena& self, py::handle nbytes) { return self.allocate(integer(nbytes)); })
      .def("adopt",
           [](Arena& self, py::object owner, int64_t address, int64_t nbytes) {
             return self.adopt(pointer(address), nbytes, owner.release().ptr(), &release_anywhere);
           })
      .def_readwrite("limit", &Arena::limit)
      .def("usage", &Arena::usage)
      .def("reset_peak", &Arena::reset_peak)
      .def("free_idle", &Arena::free_idle, Unlocked());
  py::class_<KeptCopies>(module, "KeptCopies")
      .def_property_readonly("nbytes", &KeptCopies::nbytes)
      .def("clear", &KeptCopies::clear);
  module.attr("kept_copies") = py::cast(&kept_copies, py::return_value_policy::reference);
  module.def("can_map", [](int64_t nbytes) {
    char* start = os::map(nbytes);
    return start && (os::unmap(start, nbytes), true);
  });
  module.def("discard_pages", [](int64_t address, int64_t nbytes) {
    const os::Pages pages = os::pages_within(pointer(address), pointer(address + nbytes));
    if (pages.nbytes() > 0) os::discard(pages.first, pages.nbytes());
  });
}

void upload(Stream& self, int64_t target, int64_t source, int64_t nbytes) {
  self.upload(pointer(target), pointer(source), nbytes);
}

void download(Stream& self, int64_t target, int64_t source, int64_t nbytes) {
  self.download(pointer(target), pointer(source), nbytes);
}

std::shared_ptr<Code> host_code(int64_t address, std::string_view convention, py::object library) {
  const auto code = std::make_shared<HostCode>();
  code->function = reinterpret_cast<os::KernelFunction>(address);
  code->caller = os::caller_for(convention);
  code->library.reset(static_cast<void*>(library.release().ptr()), &release_anywhere);
  return code;
}

void define_devices(py::module_& module) {
  py::class_<Code, std::shared_ptr<Code>>(module, "Code");
  py::class_<Stream, std::unique_ptr<Stream, py::nodelete>>(module, "Stream")
      .def_property_readonly("arena", &Stream::arena, py::return_value_policy::reference)
      .def("upload", &upload, Unlocked())
      .def("download", &download, Unlocked())
      .def("wait", &Stream::wait, Unlocked());
  py::class_<HostStream, Stream, std::unique_ptr<HostStream, py::nodelete>>(module, "HostStream")
      .def(py::init<int64_t, int64_t, int64_t, int64_t>());
  module.def("host_code", &host_code);
  module.def("use_threads",
             [](std::array<int64_t, 5> entries) { openmp = std::bit_cast<OpenMp>(entries); });
  py::class_<Device, std::unique_ptr<Device, py::nodelete>>(module, "DeviceState")
      .def(py::init([](py::object device, bool is_host, int64_t largest_buffer) {
        return new Device{device.release().ptr(), is_host, largest_buffer};
      }))
      .def_property_readonly("capsule", [](Device& self) { return py::capsule(&self); })
      .def_readwrite("stream", &Device::stream)
      .def_property_readonly("live", [](Device& self) { return self.live.load(); })
      .def_readonly("promised", &Device::promised)
      .def_readwrite("credit", &Device::credit);
}

py::object segment_of(const Use& use) {
  return use.segment ? py::cast(use.segment->shared_from_this()) : py::none();
}

// It is alive for as long as the storage.
Ref<Cell> give_cell(py::handle storage, py::handle device) {
  const int64_t nbytes = integer(get(storage, NAME("nbytes"))());
  Ref<Cell> cell(runtime->new_cell(device_of(device), nbytes, true));
  const py::object owner = own(PyCapsule_New(cell.get(), nullptr, [](PyObject* dying) {
    const Ref<Cell> last(static_cast<Cell*>(PyCapsule_GetPointer(dying, nullptr)));
    last->die(), --last->references;
  }));
  ++cell->references;
  return py::setattr(storage, NAME("_cell").text, owner), cell;
}

void define_cell(py::module_& module) {
  py::class_<Cell, Ref<Cell>> cell(module, "Cell");
  cell.def_readwrite("nbytes", &Cell::nbytes)
      .def_property(
          "attached", [](Cell& self) { return self.attached; },
          [](Cell& self, bool attached) {
            self.is_unchanged = self.is_as_checked = false, self.attached = attached;
          })
      .def_readwrite("pins", &Cell::pins)
      .def_property(
          "buffer", [](Cell& self) { return self.buffer; },
          [](Cell& self, Buffer* buffer) { self.buffer = buffer; })
      .def_property(
          "device", [](Cell& self) { return py::handle(self.device->object); },
          [](Cell& self, py::handle device) { self.device = device_of(device); })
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
  module.def("cell_of", [](py::handle storage) -> Ref<Cell> {
    return package.matcher ? package.matcher->cell_in(storage.ptr())
                           : cell_attribute(storage.ptr());
  });
  module.def("give_cell", &give_cell);
  module.def("new_cell", [](py::handle device, int64_t nbytes, bool is_alive) {
    return Ref(runtime->new_cell(device_of(device), nbytes, is_alive));
  });
}

py::object cast(const auto& value) { return py::cast(value); }

py::object number_to_python(const Number& number) {
  if (number.kind == Number::kFloat) return py::cast(number.real);
  return number.kind == Number::kBool ? py::cast(number.whole != 0) : py::cast(number.whole);
}

std::shared_ptr<Segment> append(Queue& self, py::handle device, py::handle recipe,
                                const std::vector<Cell*>& cells, py::handle inputs,
                                py::handle numbers) {
  std::vector<Number> scalars;
  for (py::handle number : numbers) scalars.push_back(number_of(number));
  return *self.append(device_of(device), Recipe::of(recipe), {cells, integers(inputs), scalars})
              .place;
}

// Python calls these under its lock, which also holds collections back.
void define_queue(py::module_& module) {
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def_readonly("is_queued", &Segment::is_queued)
      .def_readonly("is_running", &Segment::is_running)
      .def_readonly("thread", &Segment::thread)
      .def_property_readonly("is_free", &Segment::is_free)
      .def_property_readonly("device", [](Segment& self) { return borrow(self.device->object); })
      .def_property_readonly("op_count", [](Segment& self) { return self.ops.size(); })
      .def("recipes",
           [](Segment& self) { return tuple_of(self.ops, std::mem_fn(&Segment::Op::keep_recipe)); })
      .def("cell", [](Segment& self, size_t slot) { return self.cells.at(slot); })
      .def("op", [](Segment& self, size_t op) {
        const py::object recipe = self.ops.at(op).keep_recipe;
        return py::make_tuple(recipe, tuple_of(self.slots_of(op), cast<int64_t>),
                              tuple_of(self.inputs_of(op), cast<int64_t>),
                              tuple_of(self.scalars_of(op), number_to_python));
      });
  py::class_<Queue>(module, "Queue")
      .def_readwrite("new_bytes", &Queue::new_bytes)
      .def("is_full", [](Queue& self) { return self.is_full(); })
      .def("keeps_gpu_waiting", &Queue::keeps_gpu_waiting)
      .def("segments",
           [](Queue& self) {
             WithoutCollection quiet;
             return tuple_of(self.segments, cast<std::shared_ptr<Segment>>);
           })
      .def("append", &append)
      .def("is_over_budget", &Queue::is_over_budget)
      .def_readwrite_static("runs_discarded", &runs_discarded)
      .def("join_own", &Queue::join_own)
      .def("drop_unwanted", &Queue::drop_unwanted)
      .def("dead_cells", &Queue::dead_cells);
  module.attr("queue") = py::cast(&queue, py::return_value_policy::reference);
}

py::list plans_of(const Run& run) {
  py::list plans;
  for (const Run::Step& step :
       run.is_planned ? std::span(run.steps) : std::span<const Run::Step>()) {
    plans.append(step.plan ? step.plan->object : py::none());
  }
  return plans;
}

void define_run(py::module_& module) {
  py::class_<Run>(module, "Run")
      .def(py::init<Segment&, size_t>(), py::keep_alive<1, 2>())
      .def_readonly("count", &Run::count)
      .def_readonly("threads", &Run::threads)
      .def_readonly("is_planned", &Run::is_planned)
      .def_readonly("position", &Run::position)
      .def_property_readonly("segment", [](Run& self) { return self.segment.shared_from_this(); })
      .def_property_readonly("device", [](Run& self) { return py::handle(self.device.object); })
      .def_property_readonly(
          "program", [](Run& self) { return self.program ? self.program->object : py::none(); })
      .def("alive",
           [](Run& self) { return std::vector<bool>(self.alive.begin(), self.alive.end() - 1); })
      .def("plans", &plans_of)
      .def("follow", &Run::follow)
      .def("claim", [](Run& self) { return self.is_ready(), self.claim(); })
      .def("advance", &Run::advance)
      .def("call", &Run::call, Unlocked())
      .def("release", &Run::release)
      .def("skip", &Run::skip)
      .def("finish", &Run::finish);
  module.def("restore_layouts_by",
             [](py::object restore) { package.restore_layouts = restore.release(); });
  module.def("run_known", &run_known);
  module.def("run_oldest", &run_oldest);
  module.def("is_observed", &is_observed);
}

}  // namespace
}  // namespace eagerbackend

PYBIND11_MODULE(runtime, module) {
  using namespace eagerbackend;
  runtime = new Service;
  constexpr auto unlock = [] { Arena::unlock_all(), kept_copies.mutex.unlock(); };
  os::around_fork([] { kept_copies.mutex.lock(), Arena::lock_all(); }, unlock, unlock);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const DeviceError& error) {
      py::set_error(py::module_::import("eagerbackend._core.errors").attr("DeviceError"),
                    error.what());
    }
  });
  define_memory(module), define_devices(module), define_cell(module);
  define_queue(module), define_run(module), define_gpu(module);
  module.def("connect", &eagerbackend::connect);
  module.attr("service") = py::capsule(runtime);
  module.attr("memory_reporter") = reinterpret_cast<int64_t>(&eagerbackend_report_memory);
  module.attr("always_true") = reinterpret_cast<int64_t>(+[] { return true; });
}
