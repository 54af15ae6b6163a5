// An autograd function whose two directions are Rust callbacks.
#include <torch/csrc/autograd/custom_function.h>

#include <memory>

#include "shim.h"

namespace torcharena {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Borrows the arguments, and fills results with tensors for us to delete. Returns null or a message.
using Kernel = const char* (*)(void* state, const at::Tensor* const* arguments, size_t count,
                               at::Tensor** results, size_t result_count);

variable_list call(Kernel kernel, void* state, at::TensorList arguments, size_t result_count) {
  std::vector<const at::Tensor*> borrowed;
  for (const at::Tensor& argument : arguments) borrowed.push_back(&argument);
  std::vector<at::Tensor*> owned(result_count);
  variable_list results(result_count);
  const char* failure = kernel(state, borrowed.data(), borrowed.size(), owned.data(), result_count);
  for (size_t i = 0; i < result_count; ++i) {
    if (std::unique_ptr<at::Tensor> result{owned[i]}) results[i] = std::move(*result);
  }
  TORCH_CHECK(!failure, failure);
  return results;
}

// Mirrors `Callbacks` in operator.rs.
struct Callbacks {
  void* state;
  Kernel forward;
  Kernel backward;
  void (*drop)(void* state);
};

struct Held final : torch::CustomClassHolder {
  explicit Held(Callbacks callbacks) : rust(callbacks) {}
  ~Held() override { rust.drop(rust.state); }
  Callbacks rust;
};

}  // namespace

struct RustOperator : torch::autograd::Function<RustOperator> {
  static at::Tensor forward(AutogradContext* context, at::TensorList inputs,
                            c10::intrusive_ptr<Held> held) {
    at::Tensor output = call(held->rust.forward, held->rust.state, inputs, 1)[0];
    variable_list saved = inputs.vec();
    saved.push_back(output);
    context->save_for_backward(std::move(saved));
    context->saved_data["operator"] = c10::IValue::make_capsule(std::move(held));
    return output;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const auto capsule = context->saved_data["operator"].toCapsule();
    const Callbacks& rust = static_cast<Held&>(*capsule).rust;
    variable_list arguments = context->get_saved_variables();
    const size_t input_count = arguments.size() - 1;
    arguments.push_back(gradients[0]);
    variable_list results = call(rust.backward, rust.state, arguments, input_count);
    results.emplace_back();  // for `held`
    return results;
  }
};

TA_API const char* ta_apply_operator(const Callbacks* callbacks,
                                         const at::Tensor* const* inputs, size_t count,
                                         at::Tensor** output) noexcept {
  return guarded([&] {
    auto held = c10::make_intrusive<Held>(*callbacks);
    variable_list tensors;
    for (size_t i = 0; i < count; ++i) tensors.push_back(*inputs[i]);
    *output = new at::Tensor(RustOperator::apply(at::TensorList(tensors), std::move(held)));
  });
}

}  // namespace torcharena
