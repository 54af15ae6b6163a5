/* Device memory, pinned memory, IPC, and what torch's other allocator backends use. */

struct range { char *start; size_t bytes; int device, is_charged, is_pooled; };
static struct range ranges[MAX_RANGES]; /* sorted by address */
static int range_count;
static char *space;
static size_t used[MAX_DEVICES], pooled[MAX_DEVICES], pooled_peak[MAX_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
static int is_device(const void *p) { return space && (size_t)((char *)p - space) < SPACE; }
static void *bytes_of(const void *p) { return (char *)p + (is_device(p) ? SPACE : 0); }

static int charge(int device, size_t bytes) {
  if (bytes > capacity() - of_others() - used[device]) return 0;
  used[device] += bytes;
  return 1;
}

/* First fit, so that addresses are reused as on a real device. */
static void *take(size_t bytes, int is_charged, int is_pooled) {
  pthread_mutex_lock(&lock);
  if (!space) {
    char *map = mmap(0, 2 * SPACE + GRAIN, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    space = (char *)round_up((size_t)map, GRAIN);
    if (map == MAP_FAILED || mprotect(space + SPACE, SPACE, PROT_READ | PROT_WRITE))
      perror("cuda double: no address space"), abort();
  }
  char *start = space;
  int at = 0;
  for (; at < range_count && (size_t)(ranges[at].start - start) < bytes; at++)
    start = ranges[at].start + round_up(ranges[at].bytes, GRAIN);
  if (range_count == MAX_RANGES || bytes > SPACE - (start - space) ||
      (is_charged && !charge(current, bytes))) {
    start = NULL;
  } else {
    memmove(ranges + at + 1, ranges + at, (range_count++ - at) * sizeof *ranges);
    ranges[at] = (struct range){start, bytes, current, is_charged, is_pooled};
    if (is_pooled && (pooled[current] += bytes) > pooled_peak[current])
      pooled_peak[current] = pooled[current];
  }
  pthread_mutex_unlock(&lock);
  has_context[current] = 1;
  return start;
}

/* Finds the range around an address, and frees it if asked. */
static struct range find(const void *p, int and_free) {
  struct range found = {0};
  pthread_mutex_lock(&lock);
  for (int at = 0; at < range_count && !found.start; at++) {
    if ((size_t)((char *)p - ranges[at].start) >= ranges[at].bytes) continue;
    found = ranges[at];
    if (!and_free) break;
    if (found.is_charged) used[found.device] -= found.bytes;
    if (found.is_pooled) pooled[found.device] -= found.bytes;
    madvise(bytes_of(found.start), round_up(found.bytes, PAGE), MADV_DONTNEED);
    memmove(ranges + at, ranges + at + 1, (--range_count - at) * sizeof *ranges);
  }
  pthread_mutex_unlock(&lock);
  return found;
}

static cudaError_t allocate(void **out, size_t bytes, int is_pooled) {
  *out = bytes ? take(bytes, 1, is_pooled) : NULL;
  return *out || !bytes ? 0 : fail(cudaErrorMemoryAllocation);
}
static cudaError_t release(void *p) { return !p || find(p, 1).start ? 0 : fail(cudaErrorInvalidValue); }
static void copy(void *to, const void *from, size_t n) { memmove(bytes_of(to), bytes_of(from), n); }

/* Zeroing gives pages back, so that a huge `zeros` costs no RAM. */
static void fill(void *p, int value, size_t n) {
  char *start = bytes_of(p), *end = start + n;
  char *first = (char *)round_up((size_t)start, PAGE), *last = end - (size_t)end % PAGE;
  if (value || !is_device(p) || first >= last) return (void)memset(start, value, n);
  memset(start, 0, first - start), memset(last, 0, end - last);
  madvise(first, last - first, MADV_DONTNEED);
}

cudaError_t cudaMalloc(void **p, size_t n) { CALLED; return allocate(p, n, 0); }
cudaError_t cudaMallocAsync(void **p, size_t n, cudaStream_t s) { CALLED; return allocate(p, n, 1); }
cudaError_t cudaFree(void *p) { CALLED; has_context[current] = 1; finish_all(); return release(p); }
cudaError_t cudaFreeAsync(void *p, cudaStream_t s) { CALLED; reach(end_of(queue_of(s))); return release(p); }
DOES(cudaError_t cudaMemGetInfo(size_t *left, size_t *all), *left = (*all = capacity()) - of_others() - used[current])
DOES(cudaError_t cudaMemcpy(void *to, const void *from, size_t n, enum cudaMemcpyKind k), finish_all(); copy(to, from, n))
DOES(cudaError_t cudaMemset(void *p, int value, size_t n), finish_all(); fill(p, value, n))
DOES(cudaError_t cudaMemsetAsync(void *p, int value, size_t n, cudaStream_t s),
     enqueue(s, (struct job){.to = p, .value = value, .bytes = n}))

/* Pinned memory: a list, because `is_pinned` asks about any address. */
struct pin { char *start; size_t bytes; struct pin *next; };
static struct pin *pins;

static void pin(void *p, size_t n) {
  struct pin *it = malloc(sizeof *it);
  pthread_mutex_lock(&lock);
  *it = (struct pin){p, n, pins}, pins = it;
  pthread_mutex_unlock(&lock);
}
static int is_pinned(const void *p, int and_unpin) {
  pthread_mutex_lock(&lock);
  struct pin **link = &pins;
  while (*link && (size_t)((char *)p - (*link)->start) >= (*link)->bytes) link = &(*link)->next;
  struct pin *found = *link;
  int is_found = found != NULL;
  if (found && and_unpin) *link = found->next, free(found);
  pthread_mutex_unlock(&lock);
  return is_found;
}
DOES(cudaError_t cudaHostAlloc(void **p, size_t n, unsigned f),
     strict_pins += capture_mode != cudaStreamCaptureModeRelaxed; pin(*p = aligned_alloc(PAGE, round_up(n, PAGE)), n))
DOES(cudaError_t cudaFreeHost(void *p), finish_all(); is_pinned(p, 1); free(p))
DOES(cudaError_t cudaHostRegister(void *p, size_t n, unsigned f), pin(p, n))
DOES(cudaError_t cudaHostUnregister(void *p), is_pinned(p, 1))

/* Memory that is not pinned is copied before the call returns. */
static void copy_on(cudaStream_t s, void *to, const void *from, size_t n) {
  enqueue(s, (struct job){.to = to, .from = from, .bytes = n});
  if (is_lazy && !((is_device(to) || is_pinned(to, 0)) && (is_device(from) || is_pinned(from, 0))))
    reach(end_of(queue_of(s)));
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n, enum cudaMemcpyKind k, cudaStream_t s) {
  CALLED;
  if (copies_fail && is_device(to) != is_device(from)) return fail(cudaErrorInvalidValue);
  copy_on(s, to, from, n);
  return 0;
}
DOES(cudaError_t cudaMemcpyPeerAsync(void *to, int a, const void *from, int b, size_t n, cudaStream_t s), copy_on(s, to, from, n))

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *p) {
  CALLED;
  struct range range = find(p, 0);
  *out = (struct cudaPointerAttributes){.device = range.device, .devicePointer = (void *)p};
  out->type = range.start ? cudaMemoryTypeDevice : is_pinned(p, 0) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return 0;
}

/* IPC carries the size alone: the receiver gets a mapping of zeros. */
DOES(cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *h, void *p),
     struct range r = find(p, 0); memset(h, 0, sizeof *h); memcpy(h, &r, 16))
DOES(cudaError_t cudaIpcOpenMemHandle(void **p, cudaIpcMemHandle_t h, unsigned f),
     struct range r; memcpy(&r, &h, 16); *p = take(r.bytes, 0, 0))
cudaError_t cudaIpcCloseMemHandle(void *p) { CALLED; return release(p); }

/* backend:cudaMallocAsync. A pool is its device's number plus one. */
DOES(cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int d), *pool = (void *)(d + 1L))
DOES(cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const struct cudaMemAccessDesc *a, size_t n), )
DOES(cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t n), )
DOES(cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr a, void *v),
     if (a == cudaMemPoolAttrUsedMemHigh) pooled_peak[(long)pool - 1] = pooled[(long)pool - 1])
DOES(cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr a, void *v),
     int is_peak = a == cudaMemPoolAttrUsedMemHigh || a == cudaMemPoolAttrReservedMemHigh;
     *(size_t *)v = (is_peak ? pooled_peak : pooled)[(long)pool - 1])
DOES(cudaError_t cudaDeviceGetGraphMemAttribute(int d, enum cudaGraphMemAttributeType a, void *v), *(size_t *)v = 0)
DOES(cudaError_t cudaDeviceSetGraphMemAttribute(int d, enum cudaGraphMemAttributeType a, void *v), )

/* expandable_segments:True. A handle is its size plus its device. */
CUresult cuMemAddressReserve(CUdeviceptr *p, size_t n, size_t align, CUdeviceptr hint, unsigned long long f) {
  CALLED;
  return (*p = (CUdeviceptr)take(n, 0, 0)) ? 0 : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle *h, size_t n, const CUmemAllocationProp *prop, unsigned long long f) {
  CALLED;
  pthread_mutex_lock(&lock);
  int fits = charge(prop->location.id, n);
  pthread_mutex_unlock(&lock);
  *h = n + prop->location.id;
  return fits ? 0 : CUDA_ERROR_OUT_OF_MEMORY;
}
DOES(CUresult cuMemRelease(CUmemGenericAllocationHandle h),
     pthread_mutex_lock(&lock); used[h % PAGE] -= h - h % PAGE; pthread_mutex_unlock(&lock))
DOES(CUresult cuMemAddressFree(CUdeviceptr p, size_t n), find((void *)p, 1))
DOES(CUresult cuMemMap(CUdeviceptr p, size_t n, size_t o, CUmemGenericAllocationHandle h, unsigned long long f), )
DOES(CUresult cuMemUnmap(CUdeviceptr p, size_t n), fill((void *)p, 0, n))
DOES(CUresult cuMemSetAccess(CUdeviceptr p, size_t n, const CUmemAccessDesc *a, size_t count), )
DOES(CUresult cuMemGetAllocationGranularity(size_t *n, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags f), *n = GRAIN)
