// The streams that torch lets a GPU's block serve: the one that it was allocated on, and those given
// to `record_stream`. A program relies on them for as long as the tensor lives, and torch tells nobody.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

namespace torcharena {

using Streams = c10::SmallVector<c10::Stream, 1>;

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline void include(Streams& streams, c10::Stream stream) {
  if (std::ranges::count(streams, stream) == 0) streams.push_back(stream);
}

class BlockStreams {
 public:
  // Only spilling needs them.
  static void follow() { is_following_ = true; }

  static void allocated(const c10::DataPtr& block) {
    if (!is_following_) return;
    const c10::Stream stream = current_stream(block.device());
    const std::lock_guard lock(mutex_);
    streams_[block.get()] = {stream};
  }

  static void recorded(void* block, c10::Stream stream) {
    if (!is_following_) return;
    const std::lock_guard lock(mutex_);
    if (const auto known = streams_.find(block); known != streams_.end()) include(known->second, stream);
  }

  // One from before `follow` is not.
  static bool is_known(void* block) {
    const std::lock_guard lock(mutex_);
    return streams_.contains(block);
  }

  // Forgets the block.
  static Streams take(void* block) {
    if (!is_following_) return {};
    const std::lock_guard lock(mutex_);
    auto known = streams_.extract(block);
    return known ? std::move(known.mapped()) : Streams();
  }

 private:
  static inline std::atomic<bool> is_following_;
  static inline std::mutex mutex_;
  static inline auto& streams_ = *new std::unordered_map<void*, Streams>;
};

}  // namespace torcharena
