// What the shim's files share. The shim holds what must be C++, and no policy.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/Exception.h>
#include <torch/version.h>

#include <cstddef>
#include <exception>
#include <string>

#define TORCH_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

// What Rust calls. An adapter exports these functions and nothing else.
#ifndef TA_API
#define TA_API extern "C"
#endif

static_assert(TORCH_SINCE(2, 10), "before 2.10, a dead tensor object could come back to life");
static_assert(_GLIBCXX_USE_CXX11_ABI == 1, "torch's wheels use the C++11 ABI");
static_assert(sizeof(void*) == 8, "the pool reserves more than 32 bits can address");

namespace torcharena {

// The deleter of the pool's blocks, and of the pager's.
void free_block(void* block);

// Sees to it that Rust is told before this memory is freed, and says whether it will be.
bool hear_of_free(c10::DataPtr& data);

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

// Visits each tensor among an operator's arguments, those in lists included.
void each_tensor(const auto& arguments, auto visit) {
  for (const auto& value : arguments) {
    if (value.isList()) each_tensor(value.toListRef(), visit);
    if (value.isTensor()) visit(value.toTensor());
  }
}

}  // namespace torcharena
