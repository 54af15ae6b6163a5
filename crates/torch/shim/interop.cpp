// Tensors to and from Python. On failure each conversion returns null with a Python error set.
#include <torch/csrc/autograd/python_variable.h>

#include "shim.h"

// The torch whose headers this was compiled with. Python may have loaded another.
TA_API void ta_torch_version(uint32_t* major_and_minor) noexcept {
  major_and_minor[0] = TORCH_VERSION_MAJOR;
  major_and_minor[1] = TORCH_VERSION_MINOR;
}

TA_API at::Tensor* ta_from_python(PyObject* object) noexcept {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(THPVariableClass && PyObject_TypeCheck(object, (PyTypeObject*)THPVariableClass),
                   "expected a torch.Tensor, not ", Py_TYPE(object)->tp_name);
  const at::Tensor& tensor = THPVariable_Unpack(object);
  (void)tensor.device();  // a released tensor raises its own error here
  return new at::Tensor(tensor);
  END_HANDLE_TH_ERRORS
}

TA_API PyObject* ta_to_python(const at::Tensor* tensor) noexcept {
  HANDLE_TH_ERRORS
  return THPVariable_Wrap(*tensor);
  END_HANDLE_TH_ERRORS
}
