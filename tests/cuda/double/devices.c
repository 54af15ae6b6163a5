/* Devices and contexts. Each device looks like an H100. */

cudaError_t cudaGetDeviceCount(int *n) { CALLED; return (*n = device_count()) ? 0 : fail(cudaErrorNoDevice); }
cudaError_t cudaSetDevice(int d) {
  CALLED;
  if (d < 0 || d >= device_count()) return fail(cudaErrorInvalidDevice);
  has_context[current = d] = 1;
  return 0;
}
DOES(cudaError_t cudaGetDevice(int *d), *d = current)
DOES(cudaError_t cudaDriverGetVersion(int *v), *v = CUDA_VERSION)
DOES(cudaError_t cudaRuntimeGetVersion(int *v), *v = CUDART_VERSION)
DOES(cudaError_t cudaDeviceCanAccessPeer(int *can, int a, int b), *can = 0)
DOES(cudaError_t cudaDeviceGetPCIBusId(char *id, int n, int d), snprintf(id, n, "0000:%02x:00.0", d))
DOES(cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest), *least = 0; *greatest = -5)
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) { cudaError_t error = last_error; last_error = 0; return error; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int d) {
  CALLED;
  *p = (struct cudaDeviceProp){
      .name = "CUDA test double", .major = 9, .totalGlobalMem = capacity(), .pciBusID = d,
      .warpSize = 32, .multiProcessorCount = 132, .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .l2CacheSize = 50 << 20,
      .unifiedAddressing = 1, .memoryPoolsSupported = 1};
  return 0;
}

/* The runtime and the driver number their attributes alike. */
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrMemoryPoolsSupported: return 1;
    default: return 0;
  }
}
DOES(cudaError_t cudaDeviceGetAttribute(int *v, enum cudaDeviceAttr a, int d), *v = attribute(a))
DOES(CUresult cuDeviceGetAttribute(int *v, CUdevice_attribute a, CUdevice d), *v = attribute(a))
DOES(CUresult cuDeviceGet(CUdevice *out, int d), *out = d)
DOES(CUresult cuCtxGetCurrent(CUcontext *c), *c = has_context[current] ? (void *)(current + 1L) : NULL)
DOES(CUresult cuCtxSetCurrent(CUcontext c), if (c) current = (long)c - 1)
DOES(CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d), has_context[d] = 1; *c = (void *)(d + 1L))
DOES(CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned *f, int *active), *f = 0; *active = has_context[d])
DOES(CUresult cuGetErrorString(CUresult e, const char **text), *text = "error from the CUDA test double")

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
                                             unsigned long long f, enum cudaDriverEntryPointQueryResult *result) {
  CALLED;
  *out = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
  if (result) *result = cudaDriverEntryPointSuccess;
  return 0;
}
