// Lets Rust know what may change a graph while it reads one: backward passes, and `detach_`.
#include <ATen/ops/detach_ops.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include "patch.h"
#include "raise.h"

namespace torcharena {
namespace passes {

using torch::autograd::edge_list;
using torch::autograd::Engine;
using torch::autograd::variable_list;

// Mirrors `Watcher` in passes.rs.
struct Watcher {
  // False if the pass must not start. Otherwise `end` gets the note, on the same thread.
  bool (*begin)(const torch::autograd::Edge* const* roots, size_t count, void** note);
  void (*end)(void* note);
  Raise refuse;
};

namespace {

Watcher rust;

template <typename Method>
struct Execute;

// Python, TorchScript and C++ all start their passes here. Torch's versions differ in the rest.
template <typename... Rest>
struct Execute<variable_list (Engine::*)(const edge_list&, Rest...)> {
  static inline variable_list (*stock)(Engine*, const edge_list&, Rest...);

  static variable_list run(Engine* engine, const edge_list& roots, Rest... rest) {
    c10::SmallVector<const torch::autograd::Edge*, 4> valid;
    for (const auto& root : roots) {
      if (root.is_valid()) valid.push_back(&root);
    }
    void* note = nullptr;
    if (!rust.begin(valid.data(), valid.size(), &note)) throw_python_error(rust.refuse, nullptr);
    const auto ending = c10::make_scope_exit([&] { rust.end(note); });
    return stock(engine, roots, std::forward<Rest>(rest)...);
  }
};

// Torch's own kernel frees the node with no lock. This takes it off first, under the lock that
// `ta_edge_as_it_stands` reads it with.
at::Tensor& detach_under_lock(at::Tensor& self) {
  auto* meta = self.is_view() ? nullptr : torch::autograd::impl::get_autograd_meta(self);
  decltype(meta->grad_fn_) node;
  if (meta) {
    const std::lock_guard lock(meta->mutex_);
    node.swap(meta->grad_fn_);
  }
  return at::_ops::detach_::redispatch(c10::DispatchKeySet(c10::DispatchKey::AutogradOther), self);
}

}  // namespace
}  // namespace passes

// Call it once.
TA_API const char* ta_watch_passes(const Patcher* lent, const passes::Watcher* watcher) noexcept {
  using namespace passes;
  patcher = *lent;
  rust = *watcher;
  return guarded([] {
    using Hook = Execute<decltype(&Engine::execute)>;
    TORCH_CHECK(
        override_method(&Engine::get_default_engine(), &Engine::execute, Hook::run, Hook::stock),
        "autograd's engine cannot be patched");
    // Never destroyed, since that would take the kernels away.
    [[gnu::used]] static auto* const kernels =
        new torch::Library(torch::Library::IMPL, "aten", std::nullopt, "torcharena", 0);
    for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
      kernels->impl("detach_", torch::dispatch(key, TORCH_FN(detach_under_lock)));
    }
  });
}

}  // namespace torcharena
