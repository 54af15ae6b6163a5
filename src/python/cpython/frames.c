// Reads the interpreter's frames in place. The public API would make frame objects, which can run
// the collector on a half-built tensor, and needs the GIL, which the allocator does not hold.
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>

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

// Mirrors `Layout` in code.rs.
typedef struct {
  PyObject *file, *name, *slot_names, *names, *constants, *exception_table;
  const char* slot_kinds;
  int slots, stack_size, flags, first_line, length;
  PyObject* line_table;
} Layout;

#define ASSERT_OFFSET(field, offset) _Static_assert(offsetof(Layout, field) == offset, #field)
_Static_assert(sizeof(Layout) == 88, "code.rs asserts the same numbers");
ASSERT_OFFSET(name, 8);
ASSERT_OFFSET(slot_names, 16);
ASSERT_OFFSET(names, 24);
ASSERT_OFFSET(constants, 32);
ASSERT_OFFSET(exception_table, 40);
ASSERT_OFFSET(slot_kinds, 48);
ASSERT_OFFSET(slots, 56);
ASSERT_OFFSET(stack_size, 60);
ASSERT_OFFSET(flags, 64);
ASSERT_OFFSET(first_line, 68);
ASSERT_OFFSET(length, 72);
ASSERT_OFFSET(line_table, 80);

void ta_code_layout(PyCodeObject* code, Layout* layout) {
  *layout = (Layout){code->co_filename,     code->co_name,
                     code->co_localsplusnames, code->co_names,
                     code->co_consts,       code->co_exceptiontable,
                     PyBytes_AS_STRING(code->co_localspluskinds),
                     code->co_nlocalsplus,  code->co_stacksize,
                     code->co_flags,        code->co_firstlineno,
                     (int)Py_SIZE(code),    code->co_linetable};
}

// These mirror their namesakes in detached.rs.
typedef struct {
  const void* start;
  size_t bytes, width;
} Text;

typedef struct {
  Text file, function, line_table;
  int first_line;
} Identity;

_Static_assert(sizeof(Text) == 24 && sizeof(Identity) == 80, "detached.rs asserts the same");
_Static_assert(offsetof(Identity, line_table) == 48 && offsetof(Identity, first_line) == 72, "too");

static Text text_of(PyObject* string) {
  size_t width = PyUnicode_KIND(string);
  return (Text){PyUnicode_DATA(string), PyUnicode_GET_LENGTH(string) * width, width};
}

// Reads only what never changes, so it needs no GIL.
void ta_code_identity(PyCodeObject* code, Identity* identity) {
  Text table = {PyBytes_AS_STRING(code->co_linetable), PyBytes_GET_SIZE(code->co_linetable), 1};
  *identity =
      (Identity){text_of(code->co_filename), text_of(code->co_name), table, code->co_firstlineno};
}

_Static_assert(CO_FAST_CELL == 0x40 && CO_FAST_FREE == 0x80, "code.rs reads these kinds");

#if PY_VERSION_HEX < 0x030C0000
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
#endif

Py_ssize_t ta_code_extra_index(freefunc free) {
  return PyUnstable_Eval_RequestCodeExtraIndex(free);
}

void* ta_code_extra(PyObject* code, Py_ssize_t index) {
  void* extra = NULL;
  PyUnstable_Code_GetExtra(code, index, &extra);
  return extra;
}

int ta_code_set_extra(PyObject* code, Py_ssize_t index, void* extra) {
  return PyUnstable_Code_SetExtra(code, index, extra);
}

PyObject* ta_code_bytes(PyCodeObject* code) { return PyCode_GetCode(code); }

int ta_stack_effect(int opcode, int argument, bool jump) {
  return PyCompile_OpcodeStackEffectWithJump(opcode, argument, jump);
}

// Points the weak references to `from` at `to`, which has none.
void ta_move_weak_references(PyObject* from, PyObject* to) {
  PyWeakReference** source = (PyWeakReference**)((char*)from + Py_TYPE(from)->tp_weaklistoffset);
  for (PyWeakReference* weak = *source; weak; weak = weak->wr_next) weak->wr_object = to;
  *(PyWeakReference**)((char*)to + Py_TYPE(to)->tp_weaklistoffset) = *source;
  *source = NULL;
}

PyObject** ta_instance_dict(PyObject* object) { return _PyObject_GetDictPtr(object); }
