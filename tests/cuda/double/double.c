/* A test double of the CUDA 13 runtime, driver and cuBLAS: enough for PyTorch's real caching
 * allocator, streams, graphs and autograd threads to run with no GPU. Preload it.
 *
 * Copies and memsets work. Kernels do nothing, so computed values mean nothing.
 * A device address faults if the host touches it: its bytes lie SPACE higher, in untouched pages.
 *
 *   CUDA_DOUBLE_DEVICES  number of devices (2)      CUDA_DOUBLE_MIB    capacity of each (1024)
 *   CUDA_DOUBLE_OTHERS   MiB of that which other processes have (0)
 *   CUDA_DOUBLE_PID      the number under which NVML lists this process (its own)
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_DEVICES 8
#define MAX_RANGES 65536
#define SPACE ((size_t)1 << 41)
#define GRAIN ((size_t)2 << 20)
#define PAGE ((size_t)4096)

static atomic_long calls, launches, waits, device_waits, strict_pins;
static atomic_int busy, copies_fail, waits_are_skipped, open_captures, is_capture_spoilt, has_context[MAX_DEVICES];
static __thread int current;
static __thread cudaError_t last_error;
static __thread enum cudaStreamCaptureMode capture_mode;

#define CALLED calls++
/* Succeeds, after `effect`. */
#define DOES(signature, effect) signature { CALLED; effect; return 0; }
/* For functions that no included header declares. Their arguments are ignored. */
#define IGNORED(name) int name() { CALLED; return 0; }

static long setting(const char *name, long otherwise) {
  const char *value = getenv(name);
  return value ? atol(value) : otherwise;
}
static int device_count(void) {
  long count = setting("CUDA_DOUBLE_DEVICES", 2);
  return count > MAX_DEVICES ? MAX_DEVICES : count;
}
static size_t capacity(void) { return (size_t)setting("CUDA_DOUBLE_MIB", 1024) << 20; }
static size_t of_others(void) { return (size_t)setting("CUDA_DOUBLE_OTHERS", 0) << 20; }
static cudaError_t fail(cudaError_t error) { return last_error = error; }
/* A call that may wait is refused during a capture, on whichever thread, and spoils the capture. */
static cudaError_t refuse_in_capture(void) {
  if (!open_captures) return 0;
  is_capture_spoilt = 1;
  return fail(cudaErrorStreamCaptureUnsupported);
}
static void *token(void) { static atomic_long next = 0x1000; return (void *)(next += 16); }

/* One translation unit, so that the parts share the above and export only CUDA's names. */
#include "queues.c"
#include "memory.c"
#include "devices.c"
#include "streams.c"
#include "kernels.c"
#include "libraries.c"

/* For tests, through ctypes.CDLL(None). */
long cuda_double_calls(void) { return calls; }
long cuda_double_launches(void) { return launches; }
long cuda_double_stream_waits(void) { return waits; }
long cuda_double_device_waits(void) { return device_waits; }
/* How often host memory was pinned in a mode that would spoil a capture on another thread. */
long cuda_double_strict_pins(void) { return strict_pins; }
int cuda_double_has_context(int device) { return has_context[device]; }
size_t cuda_double_used(int device) { return used[device]; }
/* While set, work on a stream is put off for as long as CUDA allows. */
void cuda_double_set_lazy(int value) { is_lazy = value; finish_all(); }
/* While set, an asynchronous copy between the host and a device fails. */
void cuda_double_set_copies_fail(int value) { copies_fail = value; }
/* While set, a wait for the whole device returns at once. */
void cuda_double_set_waits_are_skipped(int value) { waits_are_skipped = value; }
/* While set, no event completes, as if the device were far behind. */
void cuda_double_set_busy(int value) { busy = value; }
