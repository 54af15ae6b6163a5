//! Waits until no other thread can still be in the few instructions that it was in.

use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use crate::thresholds::{BLIND_THREAD_WAIT, ENOUGH_THREAD_TIME, LONGEST_THREAD_WAIT};

/// Returns once each other thread has run for a moment, or has been seen asleep. So code that makes
/// no system call and waits for nothing has been left, by any thread that was in it.
pub fn let_others_run() {
    let Ok(tasks) = fs::read_dir("/proc/self/task") else {
        return thread::sleep(BLIND_THREAD_WAIT);
    };
    let own = rustix::thread::gettid().as_raw_pid();
    let others = tasks.filter_map(|task| task.ok()?.file_name().to_str()?.parse().ok());
    let others = others.filter(|&id| id != own && may_be_anywhere(id));
    let mut waiting: Vec<_> = others.filter_map(|id| Some((id, processor_time(id)?))).collect();
    let start = Instant::now();
    while !waiting.is_empty() && start.elapsed() < LONGEST_THREAD_WAIT {
        thread::sleep(ENOUGH_THREAD_TIME);
        waiting.retain(|&(id, before)| {
            processor_time(id).is_some_and(|now| now < before + ENOUGH_THREAD_TIME)
                && may_be_anywhere(id)
        });
    }
}

/// Whether it is running, waiting for a processor, or waiting for a page.
fn may_be_anywhere(id: i32) -> bool {
    let status = fs::read(format!("/proc/self/task/{id}/stat")).unwrap_or_default();
    // The state follows the thread's name, which may have any character in it.
    let state = status.rsplit(|&byte| byte == b')').next().and_then(|rest| rest.get(1));
    matches!(state, Some(b'R' | b'D'))
}

fn processor_time(id: i32) -> Option<Duration> {
    // The kernel's name for a thread's clock, as `pthread_getcpuclockid` makes it.
    let clock = (!id << 3) | 6;
    // SAFETY: the time is read only once it has been written.
    unsafe {
        let mut time: libc::timespec = mem::zeroed();
        let has_ended = libc::clock_gettime(clock, &mut time) != 0;
        (!has_ended).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

    use super::*;

    /// There are more of them than processors, so most are paused at any moment.
    #[test]
    fn every_busy_thread_has_moved_on_by_the_end() {
        let count = 3 * thread::available_parallelism().map_or(1, |it| it.get().min(8));
        let (steps, is_over): (Vec<_>, _) =
            ((0..count).map(|_| AtomicU64::new(0)).collect(), AtomicBool::new(false));
        let read = || steps.iter().map(|it| it.load(SeqCst)).collect::<Vec<_>>();
        let (before, after) = thread::scope(|threads| {
            for steps in &steps {
                threads.spawn(|| {
                    while !is_over.load(SeqCst) {
                        steps.fetch_add(1, SeqCst);
                    }
                });
            }
            while read().contains(&0) {
                thread::yield_now();
            }
            let (before, (), after) = (read(), let_others_run(), read());
            is_over.store(true, SeqCst);
            (before, after)
        });
        // Valgrind puts all threads but one to sleep, wherever they are.
        let have_moved = before.iter().zip(after).all(|(&before, after)| after > before);
        assert!(have_moved || crate::os::valgrind::is_running());
    }
}
