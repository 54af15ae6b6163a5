//! Wraps the C library's functions that hand a buffer to the kernel, or to a device.

use std::{array, slice};

use libc::{iovec, msghdr};

use super::barrier::{announce, register, unregister};
use super::wrap;
use crate::os::interpose::Wrapper;

type Arguments = [usize; 6];

/// The closure picks the buffer's address and length from the arguments.
macro_rules! with_buffer {
    ($($name:literal),+ => |$arguments:pat_param| $buffer:expr) => {
        [$(wrap!($name, |arguments, call| {
            let $arguments = arguments;
            let (start, len): (usize, usize) = $buffer;
            let _announced = announce(&(start..start.saturating_add(len)));
            call(arguments)
        })),+]
    };
}

/// The closure finds an array of `iovec` and its length.
macro_rules! with_buffers {
    ($($name:literal),+ => $find:expr) => {
        [$(wrap!($name, |arguments, call| with_vectors($find(arguments), || call(arguments)))),+]
    };
}

pub(super) fn wrappers() -> impl Iterator<Item = Wrapper> {
    let plain = with_buffer!(
        c"read", c"pread64", c"recv", c"recvfrom", c"write", c"pwrite64", c"send", c"sendto",
        c"__read_chk", c"__pread_chk", c"__pread64_chk", c"__recv_chk", c"__recvfrom_chk"
        => |[_, start, len, ..]| (start, len)
    );
    // These call the kernel without going through the functions above.
    let streams = with_buffer!(
        c"fread", c"fread_unlocked", c"fwrite", c"fwrite_unlocked"
        => |[start, size, count, ..]| (start, size.saturating_mul(count))
    );
    let checked = with_buffer!(
        c"__fread_chk", c"__fread_unlocked_chk"
        => |[start, _, size, count, ..]| (start, size.saturating_mul(count))
    );
    let random = with_buffer!(c"getrandom" => |[start, len, ..]| (start, len));
    let vectors = with_buffers!(
        c"readv", c"preadv64", c"preadv64v2", c"writev", c"pwritev64", c"pwritev64v2"
        => |[_, first, count, ..]: Arguments| (first as *const iovec, count as u32 as usize)
    );
    let messages = with_buffers!(c"recvmsg", c"sendmsg" => vectors_of_message);
    // A GPU goes on using the very pages that it was given.
    let devices = [
        wrap!(c"cudaHostRegister", |arguments @ [start, len, ..], call| {
            register(&(start..start.saturating_add(len)));
            call(arguments)
        }),
        wrap!(c"cudaHostUnregister", |arguments @ [start, ..], call| {
            let result = call(arguments);
            unregister(start);
            result
        }),
    ];
    let single = plain.into_iter().chain(streams).chain(checked).chain(random);
    single.chain(vectors).chain(messages).chain(devices)
}

fn vectors_of_message([_, message, ..]: Arguments) -> (*const iovec, usize) {
    // SAFETY: the function that is wrapped takes a message, or null.
    let message = unsafe { (message as *const msghdr).as_ref() };
    message.map_or((std::ptr::null(), 0), |message| (message.msg_iov, message.msg_iovlen))
}

fn with_vectors((first, count): (*const iovec, usize), call: impl FnOnce() -> usize) -> usize {
    const SLOTS: usize = 16;
    if first.is_null() || !(1..=libc::UIO_MAXIOV as usize).contains(&count) {
        return call();
    }
    // SAFETY: the function that is wrapped takes this many.
    let vectors = unsafe { slice::from_raw_parts(first, count) };
    // Where there are many, several share a range that holds them all.
    let mut shares = vectors.chunks(count.div_ceil(SLOTS));
    let _announced: [_; SLOTS] = array::from_fn(|_| {
        let buffers = shares.next()?.iter().filter(|it| it.iov_len > 0);
        let ranges = buffers.map(|it| (it.iov_base as usize, it.iov_len));
        let ranges = ranges.map(|(start, len)| start..start.saturating_add(len));
        announce(&ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?)
    });
    call()
}
