// What GCC 12's headers call, but the libstdc++ of manylinux_2_28 (GCC 8) lacks.
// If the shim comes to need more, auditwheel refuses the wheel: define the missing symbol here.
#include <new>
#include <sstream>

template class std::basic_stringbuf<char>;
template class std::basic_ostringstream<char>;

namespace std {
void __throw_bad_array_new_length() { throw bad_array_new_length(); }
}  // namespace std

// The old library does the work of `exception_ptr::_M_release` in the destructor.
extern "C" void old_destructor(void* pointer) noexcept
    asm("_ZNSt15__exception_ptr13exception_ptrD1Ev");
extern "C" void release(void* pointer) noexcept
    asm("_ZNSt15__exception_ptr13exception_ptr10_M_releaseEv");
void release(void* pointer) noexcept { old_destructor(pointer); }

// And that of `_M_addref` in the copy constructor.
extern "C" void old_copy(void* to, const void* from) noexcept
    asm("_ZNSt15__exception_ptr13exception_ptrC1ERKS0_");
extern "C" void add_reference(void* pointer) noexcept
    asm("_ZNSt15__exception_ptr13exception_ptr9_M_addrefEv");
void add_reference(void* pointer) noexcept {
  void* never_destroyed;
  old_copy(&never_destroyed, pointer);
}
