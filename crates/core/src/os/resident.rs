//! How much memory a process occupies, and which processes it has started.

use std::fs::{self, File};
use std::path::Path;

use super::memory::PAGE;

/// Resident bytes that no file backs, so that libraries and mapped data sets do not count.
/// `None` where `/proc` cannot be read.
pub fn resident_bytes() -> Option<usize> {
    let status = text_of("/proc/self/status")?;
    // A data loader's workers hand their batches over in shared memory.
    Some(field(&status, "RssAnon:")? + field(&status, "RssShmem:").unwrap_or(0))
}

/// All of this process's resident bytes, as `top` shows them. It takes a few microseconds.
pub fn total() -> Option<usize> {
    Some(statm()?.0)
}

/// The part of that which is neither a file's nor shared memory.
pub fn anonymous() -> Option<usize> {
    statm().map(|(resident, in_files)| resident.saturating_sub(in_files))
}

/// The same of another process.
pub fn anonymous_of(process: u32) -> Option<usize> {
    field(&text_of(format!("/proc/{process}/status"))?, "RssAnon:")
}

fn statm() -> Option<(usize, usize)> {
    let mut buffer = [0; 128];
    let len = rustix::io::read(File::open("/proc/self/statm").ok()?, &mut buffer).ok()?;
    let mut pages =
        str::from_utf8(&buffer[..len]).ok()?.split(' ').skip(1).map(str::parse::<usize>);
    Some((pages.next()?.ok()? * PAGE, pages.next()?.ok()? * PAGE))
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub resident: usize,
    /// With each shared page divided among the processes that have it.
    pub proportional: usize,
    /// The parts of those two that files back, or zero if the kernel does not say.
    pub resident_in_files: usize,
    pub proportional_in_files: usize,
}

/// `None` if the process has ended. It takes milliseconds, since the kernel visits every page.
pub fn usage(process: u32) -> Option<Usage> {
    let read = |file, names: [&str; 2]| {
        let text = text_of(format!("/proc/{process}/{file}"))?;
        let (resident, proportional) = (field(&text, names[0])?, field(&text, names[1])?);
        let anonymous = field(&text, "Anonymous:").zip(field(&text, "Pss_Anon:"));
        let (whole, share) = anonymous.unwrap_or((resident, proportional));
        Some(Usage {
            resident,
            proportional,
            resident_in_files: resident.saturating_sub(whole),
            proportional_in_files: proportional.saturating_sub(share),
        })
    };
    // The first is closed to us if the process has changed its user.
    read("smaps_rollup", ["Rss:", "Pss:"]).or_else(|| read("status", ["VmRSS:"; 2]))
}

/// What the proportional figures of these processes leave out at the least, because other processes
/// have the same files in memory, such as torch's libraries.
pub fn shared_with_outsiders(usages: impl Iterator<Item = Usage> + Clone) -> usize {
    let most = usages.clone().map(|it| it.resident_in_files).max().unwrap_or(0);
    most.saturating_sub(usages.map(|it| it.proportional_in_files).sum())
}

/// The process, and then its descendants.
pub fn family(root: u32) -> Vec<u32> {
    let (mut family, mut visited) = (vec![root], 0);
    while let Some(process) = family.get(visited) {
        for thread in fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten()
        {
            let children = text_of(thread.path().join("children")).unwrap_or_default();
            family.extend(children.split_whitespace().filter_map(|it| it.parse::<u32>().ok()));
        }
        visited += 1;
    }
    family
}

pub(super) fn text_of(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

/// The bytes in a line such as `VmRSS:  1024 kB`.
pub(super) fn field(text: &str, name: &str) -> Option<usize> {
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}
