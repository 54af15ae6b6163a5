// Preloaded, it has a process read the file in MADE_UP_MEMINFO in the place of /proc/meminfo.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

int open64(const char* path, int flags, unsigned mode) {
  int (*stock)(const char*, int, unsigned) = dlsym(RTLD_NEXT, "open64");
  return stock(strcmp(path, "/proc/meminfo") ? path : getenv("MADE_UP_MEMINFO"), flags, mode);
}
