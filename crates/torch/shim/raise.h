// Throws a Python exception that Rust makes, through libtorch, from code that may not hold the GIL.
#pragma once

#include <torch/csrc/Exceptions.h>

namespace torcharena {

// Sets the Python error.
using Raise = void (*)(const void* subject);

[[noreturn]] inline void throw_python_error(Raise raise, const void* subject) {
  pybind11::gil_scoped_acquire gil;
  raise(subject);
  python_error error;
  error.persist();
  throw error;
}

}  // namespace torcharena
