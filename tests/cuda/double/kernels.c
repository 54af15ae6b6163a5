/* Kernels are counted, and never run. */

/* These run while libtorch loads, so they do not count as calls. */
void **__cudaRegisterFatBinary(void *binary) { static void *handle; return &handle; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

IGNORED(__cudaPushCallConfiguration) IGNORED(__cudaPopCallConfiguration)
DOES(int __cudaGetKernel(void **kernel, void *function), *kernel = function)
DOES(int __cudaLaunchKernel(), launches++)
DOES(cudaError_t cudaLaunchKernel(const void *f, dim3 g, dim3 b, void **a, size_t m, cudaStream_t s), launches++)
DOES(cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **a), launches++)
DOES(cudaError_t cudaFuncSetAttribute(const void *f, enum cudaFuncAttribute a, int v), )
DOES(cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *a, const void *f),
     *a = ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90,
                                       .binaryVersion = 90, .maxDynamicSharedSizeBytes = 49152}))
DOES(cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *n, const void *f, int b, size_t m), *n = 2)
DOES(cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n, const void *f, int b, size_t m, unsigned x), *n = 2)

/* The jiterator compiles with the real NVRTC, and loads the result here. */
DOES(CUresult cuModuleLoadData(CUmodule *m, const void *image), *m = token())
DOES(CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name), *f = token())
DOES(CUresult cuLaunchKernel(CUfunction f, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned g,
                             unsigned m, CUstream s, void **p, void **x), launches++)
