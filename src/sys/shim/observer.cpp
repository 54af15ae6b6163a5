// Reports each operator that is given a marked tensor. It only watches, as the profiler does.
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>

#include "shim.h"

namespace torcharena {

using Notify = void (*)(const char* text);

namespace {

// Lives in the TensorImpl, so it goes when the tensor does, and Python cannot see it.
struct Mark final : c10::BackendMeta {
  Mark(Notify notify, const char* text) : notify(notify), text(text) { ++alive; }
  ~Mark() override { --alive; }

  // A detached copy is another tensor, which a real run would not have released.
  c10::intrusive_ptr<BackendMeta> clone(const c10::intrusive_ptr<BackendMeta>&) const override {
    return {};
  }

  static inline std::atomic<size_t> alive;
  Notify notify;
  std::string text;
};

void report_if_marked(const c10::IValue& value) {
  if (value.isList()) std::ranges::for_each(value.toListRef(), report_if_marked);
  if (!value.isTensor()) return;
  // Owned, because `notify` runs Python code, which may replace the tensor's data.
  const auto meta = value.toTensor().unsafeGetTensorImpl()->get_backend_meta_intrusive_ptr();
  if (const auto* mark = dynamic_cast<const Mark*>(meta.get())) mark->notify(mark->text.c_str());
}

std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call) {
  // A backward pass holds locks under which the GIL must not be taken.
  if (Mark::alive > 0 && torch::autograd::get_current_graph_task_id() < 0) {
    std::ranges::for_each(call.inputs(), report_if_marked);
  }
  return nullptr;
}

}  // namespace

// Leaves alone a tensor that is marked already, or whose backend keeps data of its own there.
TA_API const char* ta_observe(const at::Tensor* tensor, Notify notify, const char* text) noexcept {
  return guarded([&] {
    [[maybe_unused]] static const auto handle = at::addGlobalCallback(
        at::RecordFunctionCallback(observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
    c10::TensorImpl* impl = tensor->unsafeGetTensorImpl();
    if (!impl->get_backend_meta()) impl->set_backend_meta(c10::make_intrusive<Mark>(notify, text));
  });
}

}  // namespace torcharena
