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

/* Triton compiles with the real ptxas. Its launcher, and Inductor's, ask the driver for these. */
DOES(CUresult cuModuleLoad(CUmodule *m, const char *file), *m = token())
DOES(CUresult cuModuleUnload(CUmodule m), )
DOES(CUresult cuFuncGetAttribute(int *v, CUfunction_attribute a, CUfunction f),
     *v = a == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : a == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)
DOES(CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int v), )
DOES(CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache c), )
DOES(CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **p, void **x), launches++)
DOES(CUresult cuCtxGetDevice(CUdevice *d), *d = current)
DOES(CUresult cuCtxGetLimit(size_t *v, CUlimit l), *v = 0)
DOES(CUresult cuCtxSetLimit(CUlimit l, size_t v), )
DOES(CUresult cuDriverGetVersion(int *v), *v = CUDA_VERSION)
DOES(CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *status), *status = capture_of(s) != NULL)
DOES(CUresult cuPointerGetAttribute(void *v, CUpointer_attribute a, CUdeviceptr p), *(CUdeviceptr *)v = p)
