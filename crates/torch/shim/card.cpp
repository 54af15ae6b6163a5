// Reads how full a GPU is, from torch's allocator and from the driver. It is only for a GPU that this
// process uses, since asking makes a context.
#include <c10/core/CachingDeviceAllocator.h>
#include <unistd.h>

#include <array>
#include <span>

#include "patch.h"

namespace torcharena {

// Mirrors `Segments` in card.rs.
struct Segments {
  size_t requested;
  size_t allocated;
  size_t active;
  size_t inactive_split;
  size_t reserved;
};

// Mirrors `Occupancy` in card.rs.
struct Occupancy {
  size_t free;
  size_t total;
  size_t process;
};

namespace {

// NVML's `nvmlProcessInfo_v1_t`.
struct GpuProcess {
  unsigned pid;
  unsigned long long bytes;
};

template <typename... Arguments>
bool succeeds(void* function, Arguments... arguments) {
  return function && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

// What `nvidia-smi` shows for this process, or zero. NVML numbers the GPUs in a way of its own.
size_t bytes_of_process(int index) {
  static void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  static const bool is_ready = nvml && succeeds(dlsym(nvml, "nvmlInit_v2"));
  std::array<char, 32> address{};
  std::array<GpuProcess, 256> all;
  unsigned count = all.size();
  void* gpu = nullptr;
  const bool is_listed =
      is_ready &&
      succeeds(of_cuda_runtime("cudaDeviceGetPCIBusId"), address.data(), int{address.size()}, index) &&
      succeeds(dlsym(nvml, "nvmlDeviceGetHandleByPciBusId_v2"), address.data(), &gpu) &&
      succeeds(dlsym(nvml, "nvmlDeviceGetComputeRunningProcesses"), gpu, &count, all.data());
  for (const GpuProcess& process : std::span(all).first(is_listed ? count : 0)) {
    // In a container it lists the host's pids. But this process is there, under some number.
    if (count == 1 || process.pid == static_cast<unsigned>(getpid())) return process.bytes;
  }
  return 0;
}

}  // namespace

TA_API bool ta_cuda_segments(int8_t index, Segments* segments) noexcept {
  return !guarded([&] {
    const auto stats = c10::getDeviceAllocator(c10::kCUDA)->getDeviceStats(index);
    const auto now = [](const auto& by_pool) { return static_cast<size_t>(by_pool[0].current); };
    *segments = {now(stats.requested_bytes), now(stats.allocated_bytes), now(stats.active_bytes),
                 now(stats.inactive_split_bytes), now(stats.reserved_bytes)};
  });
}

// Of the current GPU, for use inside an allocation. Zero on failure.
TA_API size_t ta_cuda_capacity() noexcept {
  size_t free, total;
  return succeeds(of_cuda_runtime("cudaMemGetInfo"), &free, &total) ? total : 0;
}

TA_API bool ta_cuda_occupancy(int8_t index, Occupancy* occupancy) noexcept {
  return !guarded([&] {
    const auto [free, total] = c10::getDeviceAllocator(c10::kCUDA)->getMemoryInfo(index);
    *occupancy = {free, total, bytes_of_process(index)};
  });
}

}  // namespace torcharena
