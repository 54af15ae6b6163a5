//! What the processes of a job share: the limit, and what each of them takes.
//!
//! It is a table in a file that has no name. A child inherits it by `fork`, or opens it through
//! `/proc`. Each process that pages is a *member*, and reports its own resident bytes as they
//! change. Now and then one of them samples the whole family, for the pages that they share and for
//! the processes that are no members. A member that stops reporting counts as one of those.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{io, process, ptr};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::os::{file, resident};
use crate::thresholds::{
    MEMBER_SILENCE, SAMPLE_COST_SHARE, SAMPLE_PERIOD, YOUNG_PROCESS, YOUNG_SAMPLE_COST_SHARE,
};

/// Zeros are a valid one, as is anything that another process may write.
#[repr(C)]
pub struct Job {
    /// Zero for none.
    limit: AtomicUsize,
    root: AtomicU32,
    /// The root's parent, if that is the supervisor of `torcharena run`.
    pub supervisor: AtomicU32,
    /// It ends at the first zero.
    folder: [AtomicU8; 4096],
    next_sample: AtomicU64,
    /// When a member last joined or ended.
    last_change: AtomicU64,
    /// The bytes that no member reports, mostly those of the processes that are no members.
    strangers: AtomicUsize,
    pub totals: Totals,
    pub has_told: AtomicBool,
    seats_used: AtomicUsize,
    members: [Member; 1024],
}

/// What paging has cost so far.
#[repr(C)]
pub struct Totals {
    pub moved_out: AtomicU64,
    pub written: AtomicU64,
    pub read: AtomicU64,
    pub waited_nanoseconds: AtomicU64,
}

#[repr(C)]
pub struct Member {
    process: AtomicU32,
    reported_at: AtomicU64,
    /// The part of `used` that counts for other processes, because they have the same pages.
    discount: AtomicUsize,
    used: AtomicUsize,
    movable: AtomicUsize,
    inherited: AtomicUsize,
}

/// The rest of the job, as one member sees it.
#[derive(Clone, Copy, Default)]
pub struct Others {
    pub members: usize,
    pub used: usize,
    pub movable: usize,
    /// The most that one of them shares with its parent, and that a write would double unseen.
    pub inherited: usize,
    /// This member's own.
    pub discount: usize,
}

impl Job {
    /// The file of a new job, whose root is this process. It must stay open for children to join.
    pub fn create(survives_exec: bool) -> io::Result<File> {
        let flags = if survives_exec { MemfdFlags::empty() } else { MemfdFlags::CLOEXEC };
        let file = File::from(memfd_create("torcharena", flags)?);
        file.set_len(size_of::<Self>() as u64)?;
        Ok(file)
    }

    pub fn map(file: &File) -> io::Result<&'static Self> {
        // SAFETY: the file is as long as the table, any bytes are valid, and it is never unmapped.
        let job = unsafe { &*file::map_shared::<Self>(file, "the table of a job")? };
        _ = job.root.compare_exchange(0, process::id(), SeqCst, SeqCst);
        Ok(job)
    }

    pub fn limit(&self) -> Option<usize> {
        Some(self.limit.load(SeqCst)).filter(|&limit| limit > 0)
    }

    pub fn folder(&self) -> Option<PathBuf> {
        let bytes = self.folder.iter().map(|byte| byte.load(SeqCst)).take_while(|&byte| byte != 0);
        Some(OsString::from_vec(bytes.collect())).filter(|it| !it.is_empty()).map(PathBuf::from)
    }

    pub fn configure(&self, limit: Option<usize>, folder: Option<&Path>) {
        let bytes = folder.map_or(&[][..], |folder| folder.as_os_str().as_bytes());
        for (slot, &byte) in self.folder.iter().zip(bytes.iter().chain(&[0])) {
            slot.store(byte, SeqCst);
        }
        self.limit.store(limit.unwrap_or(0), SeqCst);
    }

    pub fn has_paged(&self) -> bool {
        self.totals.moved_out.load(SeqCst) > 0
    }

    /// What the process has now is counted already, as its parent's or as a stranger's.
    pub fn join(&self) -> Option<&Member> {
        let own = process::id();
        let take = |it: &Member| it.process.compare_exchange(0, own, SeqCst, SeqCst).is_ok();
        // It may have had a seat before an `exec`.
        let before = self.seats().iter().position(|it| it.process.load(SeqCst) == own);
        let index = before.or_else(|| self.members.iter().position(take))?;
        let (member, used) = (&self.members[index], resident::total().unwrap_or(0));
        member.discount.store(used, SeqCst);
        member.report(used, 0, 0);
        self.seats_used.fetch_max(index + 1, SeqCst);
        self.next_sample.store(0, SeqCst);
        self.last_change.store(now(), SeqCst);
        Some(member)
    }

    pub fn others(&self, own: &Member) -> Others {
        let (used, discount) = (self.strangers.load(SeqCst), own.discount.load(SeqCst));
        let mut others = Others { used, discount, ..Others::default() };
        for member in self.seats().iter().filter(|it| !ptr::eq(*it, own) && it.is_reporting()) {
            others.members += 1;
            others.used += member.used.load(SeqCst).saturating_sub(member.discount.load(SeqCst));
            others.movable += member.movable.load(SeqCst);
            others.inherited = others.inherited.max(member.inherited.load(SeqCst));
        }
        others
    }

    /// Of the members that ask, one is told that it is its turn.
    pub fn is_time_to_sample(&self) -> bool {
        let later = |due| (due <= now()).then(|| now() + nanoseconds(MEMBER_SILENCE));
        self.next_sample.fetch_update(SeqCst, SeqCst, later).is_ok()
    }

    /// Takes some milliseconds for each process, unless there is only one.
    pub fn sample(&self) {
        let start = now();
        self.unseat_the_ended();
        let mut family = resident::family(self.root.load(SeqCst));
        // A member whose parent has ended is no longer in the family.
        let seated = self.seats().iter().map(|it| it.process.load(SeqCst)).filter(|&it| it != 0);
        family.extend(seated);
        family.sort_unstable();
        family.dedup();
        let alone = resident::Usage::default();
        let usage = |process| {
            if family == [process::id()] { Some(alone) } else { resident::usage(process) }
        };
        let usages: Vec<_> = family.iter().map(|&process| (process, usage(process))).collect();
        let mut strangers = resident::shared_with_outsiders(usages.iter().filter_map(|it| it.1));
        let supervisor = Some(self.supervisor.load(SeqCst)).filter(|&it| it != 0);
        let overseers = supervisor.into_iter().flat_map(resident::family);
        let overseers = overseers.filter(|it| family.binary_search(it).is_err());
        strangers += overseers.filter_map(resident::anonymous_of).sum::<usize>();
        for (process, usage) in usages {
            match (self.seats().iter().find(|it| it.process.load(SeqCst) == process), usage) {
                // The others may have been read while it still shared their pages, so it counts
                // until the next sample.
                (Some(_), None) => {}
                (Some(member), Some(usage))
                    if member.is_reporting() || process == process::id() =>
                {
                    let discount = usage.resident.saturating_sub(usage.proportional);
                    member.discount.store(discount, SeqCst);
                }
                (_, usage) => strangers += usage.map_or(0, |usage| usage.proportional),
            }
        }
        self.strangers.store(strangers, SeqCst);
        let is_young =
            start.saturating_sub(self.last_change.load(SeqCst)) < nanoseconds(YOUNG_PROCESS);
        let share = if is_young { YOUNG_SAMPLE_COST_SHARE } else { SAMPLE_COST_SHARE };
        let pause = nanoseconds(SAMPLE_PERIOD).max((now() - start) * share);
        self.next_sample.store(now() + pause, SeqCst);
    }

    /// Samples, and says whether no member came or went meanwhile. If one did, some of the pages
    /// that it shared may have been counted twice.
    pub fn sample_steadily(&self) -> bool {
        self.unseat_the_ended();
        let before = self.last_change.load(SeqCst);
        self.sample();
        self.unseat_the_ended();
        self.last_change.load(SeqCst) == before
    }

    fn unseat_the_ended(&self) {
        for member in self.seats() {
            let process = member.process.load(SeqCst);
            if process != 0 && resident::anonymous_of(process).is_none() {
                self.last_change.store(now(), SeqCst);
                _ = member.process.compare_exchange(process, 0, SeqCst, SeqCst);
            }
        }
    }

    fn seats(&self) -> &[Member] {
        &self.members[..self.seats_used.load(SeqCst).min(self.members.len())]
    }
}

impl Member {
    pub fn report(&self, used: usize, movable: usize, inherited: usize) {
        self.used.store(used, SeqCst);
        self.movable.store(movable, SeqCst);
        self.inherited.store(inherited, SeqCst);
        self.reported_at.store(now(), SeqCst);
    }

    fn is_reporting(&self) -> bool {
        self.process.load(SeqCst) != 0
            && now().saturating_sub(self.reported_at.load(SeqCst)) < nanoseconds(MEMBER_SILENCE)
    }
}

/// Unlike an `Instant`, it means the same in every process.
pub(super) fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes to our variable. Rustix's own way to the clock crashes under Valgrind.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    nanoseconds(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}
