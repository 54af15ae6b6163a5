// Reads the interpreter's frames in place. The public API would make frame objects, which can run
// the collector on a half-built tensor, and needs the GIL, which the allocator does not hold.
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <stdbool.h>

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030F0000
#error "torcharena supports CPython 3.11 to 3.14"
#endif
#ifdef Py_GIL_DISABLED
#error "torcharena needs the GIL, so it cannot be built for free-threaded Python"
#endif

#include <internal/pycore_code.h>
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif

typedef _PyInterpreterFrame Frame;

#if PY_VERSION_HEX >= 0x030E0000
#define IS_SHIM(frame) ((frame)->owner >= FRAME_OWNED_BY_INTERPRETER)
#elif PY_VERSION_HEX >= 0x030C0000
#define IS_SHIM(frame) ((frame)->owner == FRAME_OWNED_BY_CSTACK)
#else
#define IS_SHIM(frame) false
#endif

#if PY_VERSION_HEX >= 0x030D0000
#define CODE(frame) _PyFrame_GetCode(frame)
#else
#define CODE(frame) ((frame)->f_code)
#endif

// Skips the interpreter's own frames, and those whose slots are not set up yet.
static Frame* complete(Frame* frame) {
  while (frame && (IS_SHIM(frame) || _PyFrame_IsIncomplete(frame))) frame = frame->previous;
  return frame;
}

Frame* ta_thread_frame(PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030D0000
  return complete(thread->current_frame);
#else
  return complete(thread->cframe->current_frame);
#endif
}

PyObject* ta_thread_context(PyThreadState* thread) { return thread->context; }

// `PyGILState_Check` always says yes once a second interpreter has been made.
bool ta_holds_gil(void) {
#if PY_VERSION_HEX >= 0x030D0000
  PyThreadState* attached = PyThreadState_GetUnchecked();
#else
  PyThreadState* attached = _PyThreadState_UncheckedGet();
#endif
  return attached && attached == PyGILState_GetThisThreadState();
}

bool ta_has_frame_hook(void) {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
}

Frame* ta_frame_of(PyFrameObject* object) { return object->f_frame; }
Frame* ta_frame_caller(Frame* frame) { return complete(frame->previous); }
PyCodeObject* ta_frame_code(Frame* frame) { return CODE(frame); }
int ta_frame_position(Frame* frame) { return _PyInterpreterFrame_LASTI(frame); }
PyObject* ta_frame_names(Frame* frame) { return frame->f_locals; }
PyObject* ta_frame_globals(Frame* frame) { return frame->f_globals; }
bool ta_frame_has_finished(Frame* frame) { return frame->owner == FRAME_OWNED_BY_FRAME_OBJECT; }

// From 3.14 a slot can borrow its object, and then adds nothing to the reference count.
PyObject* ta_frame_slot(Frame* frame, int index, bool* borrowed) {
#if PY_VERSION_HEX >= 0x030E0000
  uintptr_t bits = frame->localsplus[index].bits;
  *borrowed = bits & Py_TAG_REFCNT;
  return (bits & Py_INT_TAG) == Py_INT_TAG ? NULL : (PyObject*)(bits & ~(uintptr_t)Py_TAG_REFCNT);
#else
  *borrowed = false;
  return frame->localsplus[index];
#endif
}

// One past the last slot of the value stack, or -1 while the interpreter keeps that to itself.
int ta_frame_stack_end(Frame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return frame->stackpointer ? (int)(frame->stackpointer - frame->localsplus) : -1;
#else
  return frame->stacktop;
#endif
}

// Mirrors `Layout` in layout.rs.
struct Layout {
  PyObject *file, *function, *slot_names, *names, *constants;
  PyObject *slot_kinds, *exception_table, *line_table;
  int slots, stack_size, flags, first_line, length;
};

// Reads only what never changes, so it needs no GIL.
struct Layout ta_code_layout(PyCodeObject* code) {
  return (struct Layout){
      code->co_filename, code->co_name, code->co_localsplusnames, code->co_names, code->co_consts,
      code->co_localspluskinds, code->co_exceptiontable, code->co_linetable,
      code->co_nlocalsplus, code->co_stacksize, code->co_flags, code->co_firstlineno, Py_SIZE(code)};
}

_Static_assert(CO_FAST_CELL == 0x40 && CO_FAST_FREE == 0x80, "code.rs reads these kinds");

// Points the weak references to `from` at `to`, which has none.
void ta_move_weak_references(PyObject* from, PyObject* to) {
  PyWeakReference** source = (PyWeakReference**)((char*)from + Py_TYPE(from)->tp_weaklistoffset);
  for (PyWeakReference* weak = *source; weak; weak = weak->wr_next) weak->wr_object = to;
  *(PyWeakReference**)((char*)to + Py_TYPE(to)->tp_weaklistoffset) = *source;
  *source = NULL;
}
