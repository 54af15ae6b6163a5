// Has libtorch's CPU allocator ask Rust for each block, and serve only what Rust declines.
//
// It is patched and not replaced, because a storage keeps the allocator that made it, and an older
// one may grow inside an arena.
#include <c10/core/CPUAllocator.h>

#include "patch.h"
#include "refusal.h"

namespace torcharena {
namespace {

// Returns a block, or null. With null, a message means a refusal; none means "not ours".
using Allocate = void* (*)(size_t bytes, Refused* refused);
using Free = bool (*)(void* block);

Allocate rust_allocate;
Free rust_free;

// The pool in front of one class of allocator.
template <int Number>
struct Pooled {
  static inline c10::DataPtr (*stock_allocate)(c10::Allocator*, size_t);
  static inline c10::DeleterFnPtr (*stock_raw_deleter)(const c10::Allocator*);
  static inline c10::DeleterFnPtr stock_free;

  static c10::DataPtr allocate(c10::Allocator* self, size_t bytes) {
    Refused refused{};
    if (void* block = rust_allocate(bytes, &refused)) {
      c10::DataPtr data(block, block, &free_block, c10::Device(c10::kCPU));
      c10::profiledCPUMemoryReporter().New(block, bytes);
      return data;
    }
    if (C10_UNLIKELY(refused.message) && !must_not_refuse) {
      c10::profiledCPUMemoryReporter().OutOfMemory(bytes);
      throw LimitError({__func__, __FILE__, __LINE__}, refused);
    }
    return remembering<c10::Error>([&] { return stock_allocate(self, bytes); });
  }

  // oneDNN frees by address alone, and may have had the block from either side.
  static void free_either(void* block) {
    if (rust_free(block)) {
      c10::profiledCPUMemoryReporter().Delete(block);
    } else {
      stock_free(block);
    }
  }

  static c10::DeleterFnPtr raw_deleter(const c10::Allocator*) {
    return stock_free ? &free_either : nullptr;
  }

  static bool install(const c10::Allocator* stock) {
    stock_free = stock->raw_deleter();
    return override_method(stock, &c10::Allocator::raw_deleter, raw_deleter, stock_raw_deleter) &&
           override_method(stock, &c10::Allocator::allocate, allocate, stock_allocate);
  }
};

}  // namespace

void free_block(void* block) {
  c10::profiledCPUMemoryReporter().Delete(block);
  rust_free(block);
}

bool hear_of_free(c10::DataPtr& data) {
  if (data.get() != data.get_context()) return false;
  const c10::DeleterFnPtr deleter = data.get_deleter(), either = &Pooled<0>::free_either;
  return deleter == &free_block || deleter == either ||
         data.compare_exchange_deleter(Pooled<0>::stock_free, either);
}

TA_API bool ta_install_allocator(const Patcher* lent, Allocate allocate, Elaborate elaborate,
                                 Free free) noexcept {
  patcher = *lent;
  rust_allocate = allocate;
  rust_elaborate = elaborate;
  rust_free = free;
  // Made now, since a `fork` during its first use would leave the child waiting for it.
  c10::profiledCPUMemoryReporter();
  // `UntypedStorage` asks for the default one, even where a library has installed another.
  const c10::Allocator *standard = c10::GetDefaultCPUAllocator(), *chosen = c10::GetCPUAllocator();
  return Pooled<0>::install(standard) &&
         (vtable_of(chosen) == vtable_of(standard) || Pooled<1>::install(chosen));
}

TA_API bool ta_quotes_failed_allocation(const char* text, size_t length) noexcept {
  return FailedAllocations::is_quoted_in({text, length});
}

}  // namespace torcharena
