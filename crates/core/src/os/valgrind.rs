//! Tells Memcheck where pool blocks begin and end. Outside Valgrind a request does nothing.

const RUNNING_ON_VALGRIND: usize = 0x1001;
const MALLOCLIKE_BLOCK: usize = 0x1301;
const FREELIKE_BLOCK: usize = 0x1302;
const MAKE_MEM_NOACCESS: usize = 0x4d43_0000;
const MAKE_MEM_UNDEFINED: usize = 0x4d43_0001;

pub fn is_running() -> bool {
    request(RUNNING_ON_VALGRIND, 0, 0) != 0
}

pub fn allocated(address: usize, len: usize) {
    request(MALLOCLIKE_BLOCK, address, len);
}

pub fn freed(address: usize) {
    request(FREELIKE_BLOCK, address, 0);
}

pub fn forbid(address: usize, len: usize) {
    request(MAKE_MEM_NOACCESS, address, len);
}

pub fn permit(address: usize, len: usize) {
    request(MAKE_MEM_UNDEFINED, address, len);
}

fn request(code: usize, first: usize, second: usize) -> usize {
    let arguments = [code, first, second, 0, 0, 0];
    let mut answer = 0;
    // SAFETY: the rotations add up to whole turns, so a real CPU changes nothing but the flags.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(), inout("rdx") answer, options(nostack),
        );
    }
    answer
}
