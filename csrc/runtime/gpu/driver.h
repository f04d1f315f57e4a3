// Calls into a GPU's driver, whose functions Python has found.
#pragma once

#include <functional>
#include <string>

#include "../stream.h"
#include "../../shared/system.h"

namespace eagerbackend {

using Handle = void*;
using Lookup = std::function<uintptr_t(const char* name)>;

// One that gives a status, and throws unless that is zero.
template <typename... Parameters>
struct Checked {
  Checked(const Lookup& find, const char* name)
      : name(name), unchecked(reinterpret_cast<decltype(unchecked)>(find(name))) {}

  void operator()(Parameters... arguments) const { check(unchecked(arguments...)); }
  void check(int status) const {
    if (status == 0) return;
    throw DeviceError(std::string("the driver's ") + name + " returned error " +
                      std::to_string(status));
  }

  const char* name;
  int (*unchecked)(Parameters...);
};

// One that gives no status, or one that nothing could be done about.
template <typename... Parameters>
struct Unchecked {
  Unchecked(const Lookup& find, const char* name)
      : function(reinterpret_cast<decltype(function)>(find(name))) {}
  void operator()(Parameters... arguments) const { function(arguments...); }

  void (*function)(Parameters...);
};

// The process in which it was made. A forked child must not touch its parent's driver.
class Process {
 public:
  bool is_current() const { return forks_before_ == forks_; }

 private:
  static inline int forks_ = 0;
  static inline const int watching_ = os::around_fork(nullptr, nullptr, [] { ++forks_; });
  const int forks_before_ = forks_;
};

}  // namespace eagerbackend
