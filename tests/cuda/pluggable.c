/* The least that `CUDAPluggableAllocator` takes. The process has loaded the runtime already. */
#include <stddef.h>

int cudaMalloc(void **block, size_t bytes);
int cudaFree(void *block);

void *take(size_t bytes, int device, void *stream) {
  void *block = NULL;
  cudaMalloc(&block, bytes);
  return block;
}

void give(void *block, size_t bytes, int device, void *stream) { cudaFree(block); }
