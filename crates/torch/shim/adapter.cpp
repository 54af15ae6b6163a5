// The extension's part of the shim, as one shared library for one minor version of torch.
// It is one translation unit because nearly all the compile time goes on torch's headers.
#define TA_API extern "C" __attribute__((visibility("default")))

#include "allocator.cpp"
#include "autograd_state.cpp"
#include "card.cpp"
#include "cuda.cpp"
#include "graph.cpp"
#include "interop.cpp"
#include "loan.cpp"
#include "observer.cpp"
#include "operands.cpp"
#include "paging.cpp"
#include "passes.cpp"
#include "recovery.cpp"
#include "rollback.cpp"
#include "spill.cpp"
#include "tensor.cpp"
#include "tombstone.cpp"
#include "weak_storage.cpp"
