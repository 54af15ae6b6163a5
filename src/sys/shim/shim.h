// What the shim's files share. The shim holds what must be C++, and no policy.
#pragma once

#include <c10/util/Exception.h>
#include <torch/version.h>

#include <cstddef>
#include <exception>
#include <string>

#define TORCH_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

// For a struct that Rust mirrors. Its twin asserts the same numbers.
#define ASSERT_OFFSET(type, field, offset) static_assert(offsetof(type, field) == (offset))

// What Rust calls. An adapter exports these functions and nothing else.
#ifndef TA_API
#define TA_API extern "C"
#endif

static_assert(TORCH_SINCE(2, 10), "before 2.10, a dead tensor object could come back to life");
static_assert(_GLIBCXX_USE_CXX11_ABI == 1, "torch's wheels use the C++11 ABI");
static_assert(sizeof(void*) == 8, "the pool reserves more than 32 bits can address");

namespace torcharena {

// The pool's deleter. A storage that has it holds a block of the pool.
void free_block(void* block);

// Null, or the text of what `work` threw, valid until this thread's next failure. The channel is
// our own because tch panics when it finds a stale error in its one.
template <typename Work>
const char* guarded(Work&& work) noexcept {
  const auto report = [](const char* text) {
    thread_local std::string message;
    return (message = text).c_str();
  };
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    return report(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return report(error.what());
  } catch (...) {
    return "unknown C++ exception";
  }
}

}  // namespace torcharena
