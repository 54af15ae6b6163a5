// Tells whether libtorch is only taking notes on a tensor, in code that cannot bear an exception.
#pragma once

#include <unwind.h>

namespace torcharena {

// Named by symbol, since C++ gives no address for a constructor or a private method. A torch that
// lacks one fails to load the adapter.
extern "C" {
// Autograd notes each result's shape with this, from the `noexcept` `Node::add_input_metadata`.
void note_result() asm("_ZN5torch8autograd13InputMetadataC1ERKN2at6TensorE");
// These run the profiler's observers. They swallow an exception, and leave a record half written.
void observe_inputs() asm("_ZN2at14RecordFunction17runStartCallbacksEv");
void observe_outputs() asm("_ZN2at14RecordFunction3endEv");
}

// Walks this thread's stack, as a throw would, so it is for paths that are about to throw.
inline bool is_called_for_bookkeeping() {
  struct Search {
    int frames_left = 16;  // more than lie between any of them and a tensor's accessor
    bool found = false;
  } search;
  const auto visit = [](_Unwind_Context* frame, void* state) {
    auto& [frames_left, found] = *static_cast<Search*>(state);
    const auto function = reinterpret_cast<void (*)()>(_Unwind_GetRegionStart(frame));
    found = function == &note_result || function == &observe_inputs || function == &observe_outputs;
    return found || --frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  _Unwind_Backtrace(visit, &search);
  return search.found;
}

}  // namespace torcharena
