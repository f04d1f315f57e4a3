// What `_devices/vulkan.py` and `_devices/cuda.py` see of their streams.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda.h"
#include "vulkan.h"

namespace eagerbackend {

inline void define_gpu(pybind11::module_& module) {
  namespace py = pybind11;
  using cuda::CudaStream, vulkan::VulkanStream, vulkan::Choices;
  using Types = std::vector<uint32_t>;
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<Choices>(module, "VulkanChoices")
      .def(py::init<uint32_t, Types, Types, int64_t, int64_t>());
  py::class_<VulkanStream, Stream, std::unique_ptr<VulkanStream, py::nodelete>>(module,
                                                                                "VulkanStream")
      .def(py::init<std::string, int64_t, Lookup, uintptr_t, Choices>())
      .def("load", &VulkanStream::load, without_gil);
  py::class_<CudaStream, Stream, std::unique_ptr<CudaStream, py::nodelete>>(module, "CudaStream")
      .def(py::init<std::string, int64_t, Lookup, uintptr_t>())
      .def("load", &CudaStream::load, without_gil)
      .def("copy", &CudaStream::copy, without_gil);
}

}  // namespace eagerbackend
