// What autograd is doing on this thread, and what a node has saved, read without side effects.
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <typeindex>
#include <unordered_map>

#include "shim.h"

namespace torcharena {

// Mirrors `AutogradState` in autograd_state.rs.
struct AutogradState {
  uint64_t thread;
  uint64_t sequence;
  bool is_in_backward;
  bool is_grad_enabled;
};

TA_API bool ta_is_in_backward() noexcept {
  return torch::autograd::get_current_graph_task_id() >= 0;
}

TA_API AutogradState ta_autograd_state() noexcept {
  const auto node = torch::autograd::get_current_node();
  return {node ? node->thread_id() : at::RecordFunction::currentThreadId(),
          node ? node->sequence_nr() : at::sequence_number::peek() - 1, ta_is_in_backward(),
          c10::GradMode::is_enabled()};
}

namespace {

// A node has no native way to list what it saved. Its Python class has a getter for each.
struct SavedGetters {
  bool is_native;
  std::vector<PyGetSetDef*> getters;
};

SavedGetters saved_getters_of(PyObject* node) {
  SavedGetters found{torch::autograd::THPCppFunction_Check(node), {}};
  for (PyTypeObject* type = Py_TYPE(node); type; type = type->tp_base) {
    for (PyGetSetDef* field = type->tp_getset; field && field->name; ++field) {
      if (std::string_view(field->name).starts_with("_raw_saved_")) found.getters.push_back(field);
    }
  }
  return found;
}

using VisitSaved = void (*)(void* visitor, const at::Tensor* tensor);

void visit_saved(PyObject* wrapper, VisitSaved visit, void* visitor) {
  if (!std::string_view(Py_TYPE(wrapper)->tp_name).ends_with("SavedTensor")) return;
  // Not `pybind11::cast`, which knows torch's classes only if the same compiler built both.
  const auto* instance = reinterpret_cast<pybind11::detail::instance*>(wrapper);
  if (!instance->simple_layout) return;
  const auto* saved = static_cast<torch::autograd::SavedVariable*>(instance->simple_value_holder[0]);
  if (const auto data = saved->get_raw_data(); data && data->defined()) visit(visitor, &*data);
}

}  // namespace

// It needs the GIL, which also guards the cache. It gives neither the node nor its tensors a Python
// object, since they would then need the GIL to be freed.
TA_API void ta_each_saved(torch::autograd::Node* node, VisitSaved visit, void* visitor) noexcept {
  static auto& by_class = *new std::unordered_map<std::type_index, SavedGetters>;
  guarded([&] {
    using Owned = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;
    Owned object(nullptr, Py_DecRef);
    auto known = by_class.find(typeid(*node));
    if (known == by_class.end() || !known->second.is_native) {
      object.reset(torch::autograd::functionToPyObject(node->getptr()));
      if (!object) return;
      if (known == by_class.end()) {
        known = by_class.emplace(typeid(*node), saved_getters_of(object.get())).first;
      }
    }
    // The getters of a native node read nothing of their object but this field.
    torch::autograd::THPCppFunction stand_in{};
    stand_in.cdata = node->getptr();
    PyObject* self = object ? object.get() : reinterpret_cast<PyObject*>(&stand_in);
    for (PyGetSetDef* field : known->second.getters) {
      const Owned saved(field->get(self, field->closure), Py_DecRef);
      if (!saved) {
        PyErr_Clear();  // backward has freed it
      } else if (PyTuple_Check(saved.get())) {
        for (Py_ssize_t index = 0; index < PyTuple_Size(saved.get()); ++index) {
          visit_saved(PyTuple_GetItem(saved.get(), index), visit, visitor);
        }
      } else {
        visit_saved(saved.get(), visit, visitor);
      }
    }
  });
  PyErr_Clear();
}

}  // namespace torcharena
