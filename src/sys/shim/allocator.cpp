// libtorch's CPU allocator: asks Rust for each block, and passes on what Rust declines.
#include <c10/core/CPUAllocator.h>

#include "shim.h"

namespace torcharena {
namespace {

// Returns a block, or null. With null, a message means a refusal; none means "not ours".
using Allocate = void* (*)(size_t bytes, const char** refusal);
using Free = bool (*)(void* block);

Allocate rust_allocate;
Free rust_free;
c10::Allocator* previous;

// oneDNN frees by address alone, and may have had the block from either allocator.
void free_either(void* block) {
  if (rust_free(block)) {
    c10::profiledCPUMemoryReporter().Delete(block);
  } else {
    previous->raw_deallocate(block);
  }
}

struct PoolAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const char* refusal = nullptr;
    if (void* block = rust_allocate(bytes, &refusal)) {
      c10::DataPtr data(block, block, &free_block, c10::Device(c10::kCPU));
      c10::profiledCPUMemoryReporter().New(block, bytes);
      return data;
    }
    if (C10_UNLIKELY(refusal)) {
      c10::profiledCPUMemoryReporter().OutOfMemory(bytes);
      C10_THROW_ERROR(OutOfMemoryError, refusal);
    }
    return previous->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_either; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

void free_block(void* block) {
  c10::profiledCPUMemoryReporter().Delete(block);
  rust_free(block);
}

TA_API void ta_install_allocator(Allocate allocate, Free free) noexcept {
  rust_allocate = allocate;
  rust_free = free;
  previous = c10::GetCPUAllocator();
  // Never destroyed: storages point to it until the process ends.
  c10::SetCPUAllocator(new PoolAllocator, /*priority=*/1);
}

}  // namespace torcharena
