// Reads what `atexit` holds, which the collector is not shown and no function gives back.
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <internal/pycore_interp.h>

// The function (part 0), arguments (1) or keywords (2) of a callback, or null. `count` is what
// `atexit._ncallbacks()` gave: if ours differs, this build's headers do not fit the interpreter.
PyObject* ta_at_exit_part(Py_ssize_t count, Py_ssize_t index, int part) {
#if PY_VERSION_HEX >= 0x030E0000
  (void)count, (void)index, (void)part;
  return NULL;
#else
  const struct atexit_state* state = &PyInterpreterState_Get()->atexit;
  // The table grows by 16 entries at a time.
  int fits = state->ncallbacks == count && state->callback_len >= count &&
             state->callback_len % 16 == 0;
  if (!fits || !state->callbacks[index]) return NULL;
  PyObject* const parts[] = {state->callbacks[index]->func, state->callbacks[index]->args,
                             state->callbacks[index]->kwargs};
  return parts[part];
#endif
}

// From 3.14 the callbacks are a list of such triples. The caller checks that this is its address.
void* ta_at_exit_list(void) {
#if PY_VERSION_HEX >= 0x030E0000
  return PyInterpreterState_Get()->atexit.callbacks;
#else
  return NULL;
#endif
}
