//! What the other threads of this process are doing.

use std::{fs, mem, ptr};

pub(crate) enum Activity {
    Running,
    /// Waits for something that compute kernels wait for too: the GIL, a mutex, OpenMP workers.
    Contending {
        stack_pointer: usize,
    },
    /// Sleeps, or waits for input, a Python lock or a queue.
    Parked,
    /// `/proc` does not say.
    Unknown,
}

pub(crate) fn activity(thread_id: u64) -> Activity {
    let Ok(status) = fs::read_to_string(format!("/proc/self/task/{thread_id}/syscall")) else {
        return Activity::Unknown;
    };
    let mut fields = status.split_whitespace();
    // "running", or -1 for a thread that is stopped outside any call, as in a page fault.
    let Some(call @ 0..) = fields.next().and_then(|call| call.parse::<libc::c_long>().ok()) else {
        return Activity::Running;
    };
    let words: Vec<usize> = fields
        .filter_map(|field| usize::from_str_radix(field.trim_start_matches("0x"), 16).ok())
        .collect();
    let [word, operation, .., stack_pointer, _] = words[..] else {
        return Activity::Unknown;
    };
    let parked = match call {
        // Semaphores and condition variables wait with a bitset; mutexes and OpenMP do not.
        // The GIL's condition variable differs from a Python lock in being static data.
        libc::SYS_futex => {
            operation as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT_BITSET && !is_static(word)
        }
        libc::SYS_mmap | libc::SYS_munmap | libc::SYS_mremap | libc::SYS_brk => false,
        libc::SYS_mprotect | libc::SYS_madvise | libc::SYS_sched_yield => false,
        _ => true,
    };
    if parked { Activity::Parked } else { Activity::Contending { stack_pointer } }
}

fn is_static(address: usize) -> bool {
    // SAFETY: `dladdr` compares the address with the loaded objects and does not read through it.
    unsafe { libc::dladdr(address as _, &mut mem::zeroed()) != 0 }
}

/// Copies the live part of a blocked thread's stack, or gives `None` if it runs on another stack.
///
/// # Safety
/// `thread` must not end during the call.
pub(crate) unsafe fn stack_words(thread: libc::pthread_t, pointer: usize) -> Option<Vec<usize>> {
    let (mut low, mut size) = (ptr::null_mut(), 0);
    // SAFETY: the thread is alive, and the attributes are initialised before they are used.
    unsafe {
        let mut attributes = mem::zeroed();
        if libc::pthread_getattr_np(thread, &mut attributes) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(&attributes, &mut low, &mut size);
        libc::pthread_attr_destroy(&mut attributes);
    }
    let stack = low as usize..low as usize + size;
    let word = size_of::<usize>();
    stack.contains(&pointer).then(|| {
        (pointer.next_multiple_of(word)..stack.end)
            .step_by(word)
            // SAFETY: the stack is mapped from its pointer up. The words are only ever compared.
            .map(|address| unsafe { ptr::read_volatile(address as *const usize) })
            .collect()
    })
}
