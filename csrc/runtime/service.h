// The runtime's side of `shared/interface.h`.
#pragma once

#include "run.h"

namespace eagerbackend {

class Service final : public Runtime {
  static bool attempt(const auto& work) try { return work(), true; } catch (const std::exception&) {
    return false;
  }

  static auto or_python_error(const auto& work) -> decltype(work()) try {
    return work();
  } catch (py::error_already_set& error) {
    return error.restore(), nullptr;
  } catch (const std::exception&) {
    return PyErr_NoMemory(), nullptr;
  }

  void end(Buffer* buffer) noexcept override {
    if (buffer->free == nullptr) return buffer->arena->give_back(buffer);
    if (buffer->arena) buffer->arena->give_back(buffer);
    if (buffer->owner) buffer->free(buffer->owner);
    delete buffer;
  }

  void end(Cell* cell) noexcept override {
    release_anywhere(cell->loans), release_anywhere(cell->error);
    cell->die(), kept_copies.forget(*cell);
    delete cell;
  }

  bool allocate(Cell& cell) noexcept override {
    Stream* stream = cell.device->stream;
    return cell.buffer ||
           (stream && attempt([&] { cell.buffer = stream->arena().allocate(cell.nbytes); }));
  }

  bool fill(Cell& cell, const void* values) noexcept override {
    if (!allocate(cell)) return false;
    if (cell.nbytes == 0) return true;
    return attempt([&] { cell.device->stream->upload(cell.buffer->address, values, cell.nbytes); });
  }

  bool read(const Cell& cell, int64_t offset, void* target, int64_t nbytes) noexcept override {
    Stream* stream = cell.device->stream;
    return nbytes == 0 ||
           attempt([&] { stream->download(target, cell.buffer->address + offset, nbytes); });
  }

  void adopt(Cell& cell, void* address, int64_t nbytes, void* owner,
             void (*free)(void*)) noexcept override {
    cell.buffer =
        cell.device->stream->arena().adopt(static_cast<char*>(address), nbytes, owner, free);
  }

  void connect(Matcher* matcher) noexcept override { package.matcher = matcher; }

  Cell* new_cell(Device* device, int64_t nbytes, bool is_alive) noexcept override {
    Cell* cell = new Cell{device, nbytes, is_alive};
    cell->first_device = device, cell->first_bytes = is_alive ? Queue::counted_bytes(*cell) : 0;
    return device->live += cell->first_bytes, cell;
  }

  bool is_running(const Segment& segment) noexcept override { return segment.is_running; }

  Segment* append(Device* device, const Recipe& recipe, const Arguments& given) noexcept override {
    Segment& segment = queue.append(device, recipe, given);
    return queue.is_over_budget(segment) ? &segment : nullptr;
  }

  bool run_known(Segment& segment, PyObject* reason) noexcept override {
    bool has_run = false;
    return attempt([&] { has_run = eagerbackend::run_known(segment, SIZE_MAX, reason); }) &&
           has_run;
  }

  const Recipe* recipe_of(PyObject* recipe) noexcept override {
    return or_python_error([&] { return &Recipe::of(recipe); });
  }

  PyObject* object_of(Segment& segment) noexcept override {
    return or_python_error([&] { return py::cast(segment.shared_from_this()).release().ptr(); });
  }
};

}  // namespace eagerbackend
