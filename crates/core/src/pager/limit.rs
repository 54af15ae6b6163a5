//! Sets and reads the job's memory limit.

use std::fs::{File, OpenOptions};
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, process};

use super::job::Job;
use super::relief::least_limit;
use super::state::{Locked, WATCHER, lock};
use super::{adoption, fork, guard, malloc};
use crate::budget::{Bytes, parse_size};
use crate::os::{allowance, resident};
use crate::pool::ForkSafeOnce;
use crate::thresholds::AUTO_PERCENT;

/// That of the job which this process has joined.
static PATH: OnceLock<PathBuf> = OnceLock::new();

/// What paging has cost the whole job so far.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Paging {
    /// The memory limit, if there is one.
    pub limit_bytes: Option<usize>,
    /// The memory that moving tensors out has freed, counted each time that they move.
    pub moved_bytes: u64,
    /// The bytes written to disk. A tensor that has not changed is not written again.
    pub written_bytes: u64,
    /// The bytes read back for operators.
    pub read_bytes: u64,
    /// How long the job's threads have waited for all that, added up.
    pub waited: Duration,
}

/// Readies the process for paging. `switch` turns the calls of `enter_operator` on and off.
///
/// The first call must not run beside the loading of a library.
pub fn install(switch: fn(bool)) -> Result<(), String> {
    static ONCE: ForkSafeOnce<Result<(), String>> = ForkSafeOnce::new();
    fork::install();
    lock().switch = switch;
    ONCE.call_once(|| guard::install().map_err(unpatchable))
}

/// What a limit on the whole job needs besides [`install`].
pub fn install_for_job() -> Result<(), String> {
    static ONCE: ForkSafeOnce<Result<(), String>> = ForkSafeOnce::new();
    ONCE.call_once(|| adoption::install().and_then(|()| malloc::install()).map_err(unpatchable))
}

fn unpatchable(error: io::Error) -> String {
    format!("the system does not let the C library's functions be wrapped: {error}")
}

/// Reads `2GiB`, `80%` or `auto`.
pub fn parse_memory(text: &str) -> Result<usize, &'static str> {
    let percent = match parse_percent(text) {
        Some(percent) => percent?,
        None if text.trim().eq_ignore_ascii_case("auto") => AUTO_PERCENT,
        None => return parse_size(text),
    };
    let allowed = allowed().ok_or("/proc does not say how much memory there is")?;
    Ok((allowed as f64 * percent / 100.0) as usize)
}

/// `None` unless it ends with a percent sign.
pub fn parse_percent(text: &str) -> Option<Result<f64, &'static str>> {
    let number = text.trim().strip_suffix('%')?.trim_end().parse().ok();
    let percent = number.filter(|&it| it > 0.0 && it <= 100.0);
    Some(percent.ok_or("a percentage is above 0, and at most 100"))
}

/// What the container or the machine would let the job grow to.
pub fn allowed() -> Option<usize> {
    let children = resident::family(process::id()).into_iter().skip(1).filter_map(resident::usage);
    allowance::for_job(resident::total()? + children.map(|usage| usage.proportional).sum::<usize>())
}

/// Sets up a job for the program that this process is about to `exec`, and whose parent supervises
/// it. Returns what [`join`] takes.
pub fn prepare_job(limit: usize, folder: Option<&Path>) -> io::Result<PathBuf> {
    let file = Job::create(true)?;
    let job = Job::map(&file)?;
    job.configure(Some(limit), folder);
    job.supervisor.store(std::os::unix::process::parent_id(), SeqCst);
    Ok(leave_open(file))
}

/// Makes this process a member of the job at `path`, or of a new one. Returns the job's path.
pub fn join(path: Option<&Path>) -> io::Result<PathBuf> {
    let mut pager = lock();
    if let Some(path) = PATH.get().filter(|_| pager.job.is_some()) {
        return Ok(path.clone());
    }
    let open = |path| OpenOptions::new().read(true).write(true).open(path);
    let file = path.map_or_else(|| Job::create(false), open)?;
    let job = Job::map(&file)?;
    pager.job = Some((job, job.join().ok_or(io::Error::other("the job has too many processes"))?));
    pager.follow_limit();
    Ok(PATH.get_or_init(|| path.map_or_else(|| leave_open(file), Path::to_path_buf)).clone())
}

fn leave_open(file: File) -> PathBuf {
    format!("/proc/{}/fd/{}", process::id(), file.into_raw_fd()).into()
}

/// Changes the limit of the job that this process has joined, and returns the former settings.
pub fn set_limit(limit: Option<usize>, folder: Option<&Path>) -> (Option<usize>, Option<PathBuf>) {
    let mut pager = lock();
    let Some((job, _)) = pager.job else { return (None, None) };
    let before = (job.limit(), job.folder());
    job.configure(limit, folder);
    pager.follow_limit();
    before
}

/// Brings the job under its limit now, or says why it cannot be.
pub fn enforce() -> Result<(), String> {
    let mut pager = lock();
    let Some(limit) = pager.limit() else { return Ok(()) };
    pager.look_closely();
    let fixed = pager.unmovable();
    if least_limit(fixed) > limit {
        return Err(format!(
            "a memory limit of {} is too low. Python, its imports and all else that cannot move take {} \
             already, and tensors need room above that",
            Bytes(limit),
            Bytes(fixed),
        ));
    }
    // A failure is reported when a tensor needs the room.
    _ = pager.make_room(1, |_| 0);
    Ok(())
}

pub fn paging() -> Paging {
    let Some((job, _)) = PATH.get().and_then(|_| lock().job) else { return Paging::default() };
    let totals = &job.totals;
    Paging {
        limit_bytes: job.limit(),
        moved_bytes: totals.moved_out.load(SeqCst),
        written_bytes: totals.written.load(SeqCst),
        read_bytes: totals.read.load(SeqCst),
        waited: Duration::from_nanos(totals.waited_nanoseconds.load(SeqCst)),
    }
}

impl Locked {
    fn follow_limit(&mut self) {
        self.publish_limits();
        self.watch_operators_if_needed();
        self.measure();
        self.start_watcher();
        WATCHER.ring();
    }
}
