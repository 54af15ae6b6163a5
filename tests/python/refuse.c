// Has one chosen allocation of this thread ask for more than any limit allows, so that it is refused
// exactly where torch makes it. It wraps `allocate` in the vtable of torch's CPU allocator.
#include <dlfcn.h>
#include <stdint.h>
#include <sys/mman.h>

enum { PAGE = 4096, ALLOCATE = 2 };  // it follows the two destructors

// The result is written through a hidden first argument.
static void* (*stock)(void* result, void* self, size_t bytes);
static __thread long countdown;

static void* allocate(void* result, void* self, size_t bytes) {
  const int is_chosen = bytes > 0 && countdown > 0 && --countdown == 0;
  return stock(result, self, is_chosen ? (size_t)1 << 40 : bytes);
}

// Counts from 1, and 0 chooses none. Returns what was left of the last count.
long choose(long number) {
  const long left = countdown;
  countdown = number;
  return left;
}

int install(void) {
  void* library = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  void*** (*allocator)(void) = dlsym(library, "_ZN3c1015GetCPUAllocatorEv");
  void** slot = *allocator() + ALLOCATE;
  if (mprotect((void*)((uintptr_t)slot / PAGE * PAGE), PAGE, PROT_READ | PROT_WRITE)) return -1;
  stock = *slot;
  *slot = allocate;
  return 0;
}
