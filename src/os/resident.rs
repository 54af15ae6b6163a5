//! How much memory the process occupies.

/// Resident bytes that no file backs, so that libraries and mapped data sets do not count.
/// `None` where `/proc` cannot be read.
pub(crate) fn resident_bytes() -> Option<usize> {
    let status = std::fs::read("/proc/self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    let kibibytes = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field))?;
        value.split_whitespace().next()?.parse::<usize>().ok()
    };
    // A data loader's workers hand their batches over in shared memory.
    Some((kibibytes("RssAnon:")? + kibibytes("RssShmem:").unwrap_or(0)) << 10)
}
