/* cuBLAS. Workspaces are torch's own allocations, so they are real. */

#define MAKES(name) DOES(int name(void **handle), *handle = token())
MAKES(cublasCreate_v2) MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatmulPreferenceCreate) MAKES(cublasLtMatrixLayoutCreate)
DOES(int cublasGetMathMode(void *h, int *mode), *mode = 0)
DOES(int cublasGetPointerMode_v2(void *h, int *mode), *mode = 0)
DOES(int cublasLtMatmulAlgoGetHeuristic(void *h, void *op, void *a, void *b, void *c, void *d, void *pref,
                                        int wanted, void *results, int *found), *found = 1)
IGNORED(cublasDestroy_v2) IGNORED(cublasSetStream_v2) IGNORED(cublasSetWorkspace_v2) IGNORED(cublasSetMathMode)
IGNORED(cublasSetPointerMode_v2) IGNORED(cublasSetSmCountTarget) IGNORED(cublasLtMatmul)
IGNORED(cublasLtMatmulDescDestroy) IGNORED(cublasLtMatmulDescSetAttribute)
IGNORED(cublasLtMatmulPreferenceDestroy) IGNORED(cublasLtMatmulPreferenceSetAttribute)
IGNORED(cublasLtMatrixLayoutDestroy) IGNORED(cublasLtMatrixLayoutSetAttribute)
IGNORED(cublasSgemm_v2) IGNORED(cublasDgemm_v2) IGNORED(cublasSgemmEx) IGNORED(cublasGemmEx)
IGNORED(cublasSgemmStridedBatched) IGNORED(cublasDgemmStridedBatched) IGNORED(cublasGemmStridedBatchedEx)
IGNORED(cublasSgemv_v2) IGNORED(cublasDgemv_v2) IGNORED(cublasSdot_v2) IGNORED(cublasDdot_v2) IGNORED(cublasDotEx)

/* NVML, found as libnvidia-ml.so.1. Expandable segments call it without a null check. */

IGNORED(nvmlInit) IGNORED(nvmlInit_v2) IGNORED(nvmlSystemGetCudaDriverVersion_v2)
IGNORED(nvmlDeviceGetNvLinkRemoteDeviceType) IGNORED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
IGNORED(nvmlDeviceGetGpuFabricInfoV) /* leaves the caller's "not supported" */
DOES(int nvmlDeviceGetCount_v2(unsigned *n), *n = device_count())
DOES(int nvmlDeviceGetHandleByPciBusId_v2(const char *id, long *device),
     *device = strtol(strchr(id, ':') + 1, NULL, 16) + 1)

struct process { unsigned pid; unsigned long long bytes; };
int nvmlDeviceGetComputeRunningProcesses(long device, unsigned *n, struct process *list) {
  CALLED;
  struct process all[] = {{setting("CUDA_DOUBLE_PID", getpid()), used[device - 1]}, {1, of_others()}};
  unsigned room = *n;
  if (room < (*n = of_others() ? 2 : 1)) return 7; /* NVML_ERROR_INSUFFICIENT_SIZE */
  memcpy(list, all, *n * sizeof *all);
  return 0;
}

/* CUPTI. The real one overflows the stack when libcuda.so.1 is not NVIDIA's. */

#define ABSENT(name) int cupti##name() { CALLED; return 15; /* CUPTI_ERROR_NOT_INITIALIZED */ }
DOES(int cuptiGetResultString(int result, const char **text), *text = "CUPTI is not in the CUDA test double")
ABSENT(GetVersion) ABSENT(Subscribe) ABSENT(Unsubscribe) ABSENT(Finalize) ABSENT(EnableCallback) ABSENT(EnableDomain)
ABSENT(ActivityEnable) ABSENT(ActivityDisable) ABSENT(ActivityFlushAll) ABSENT(ActivitySetAttribute)
ABSENT(ActivityRegisterCallbacks) ABSENT(ActivityRegisterTimestampCallback) ABSENT(ActivityGetNumDroppedRecords)
ABSENT(ActivityPushExternalCorrelationId) ABSENT(ActivityPopExternalCorrelationId)
ABSENT(ActivityEnableDriverApi) ABSENT(ActivityEnableRuntimeApi) ABSENT(ActivityEnableCudaEventDeviceTimestamps)
