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

void notify_if_marked(const at::Tensor& tensor) {
  // Owned, because `notify` runs Python code, which may replace the tensor's data.
  const auto meta = tensor.unsafeGetTensorImpl()->get_backend_meta_intrusive_ptr();
  if (const auto* mark = dynamic_cast<const Mark*>(meta.get())) mark->notify(mark->text.c_str());
}

thread_local size_t operators_running;

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  // Notifying takes the GIL. An outer operator or a backward pass may hold a lock that forbids it.
  if (operators_running++ == 0 && torch::autograd::get_current_graph_task_id() < 0) {
    each_tensor(call.inputs(), notify_if_marked);
  }
  return nullptr;
}

void after_operator(const at::RecordFunction&, at::ObserverContext*) {
  if (operators_running > 0) --operators_running;
}

// Observing slows every operator down, so it is on only while there are marks. The GIL guards it.
void set_observing(bool is_wanted) {
  static std::optional<at::CallbackHandle> handle;
  if (is_wanted && !handle) {
    handle = at::addGlobalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                       .needsInputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
  } else if (!is_wanted && handle) {
    at::removeCallback(*std::exchange(handle, std::nullopt));
  }
}

}  // namespace

// Leaves alone a tensor that is marked already, or whose backend keeps data of its own there.
TA_API const char* ta_observe(const at::Tensor* tensor, Notify notify, const char* text) noexcept {
  return guarded([&] {
    set_observing(true);
    c10::TensorImpl* impl = tensor->unsafeGetTensorImpl();
    if (!impl->get_backend_meta()) impl->set_backend_meta(c10::make_intrusive<Mark>(notify, text));
  });
}

TA_API bool ta_notify_if_marked(const at::Tensor* tensor) noexcept {
  guarded([&] {
    notify_if_marked(*tensor);
    set_observing(Mark::alive > 0);
  });
  return Mark::alive > 0;
}

}  // namespace torcharena
