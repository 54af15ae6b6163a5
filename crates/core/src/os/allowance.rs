//! How much memory the container or the machine allows.

use std::path::{Path, PathBuf};

use super::resident::{field, text_of};

/// What a job that takes `used` bytes now could grow to: the least of the machine's available
/// memory and the limits of its cgroup and that one's ancestors.
pub fn for_job(used: usize) -> Option<usize> {
    under(Path::new("/"), used)
}

fn under(root: &Path, used: usize) -> Option<usize> {
    let read = |file: &str| text_of(root.join(file)).unwrap_or_default();
    let available = field(&read("proc/meminfo"), "MemAvailable:").map(|bytes| bytes + used);
    let (groups, mounts) = (read("proc/self/cgroup"), read("proc/self/mountinfo"));
    let limits = mounts.lines().filter_map(|mount| limit_in(root, mount, &groups));
    limits.chain(available).min()
}

/// The least limit in one mounted hierarchy, from our group up to the highest that can be seen.
fn limit_in(root: &Path, mount: &str, groups: &str) -> Option<usize> {
    let (place, kind) = mount.split_once(" - ")?;
    let (mut place, mut kind) = (place.split(' ').skip(3), kind.split(' '));
    let (top, folder) = (unescaped(place.next()?), unescaped(place.next()?));
    let (controller, files): (_, &[_]) = match (kind.next()?, kind.nth(1)?) {
        ("cgroup2", _) => ("", &["memory.max", "memory.high"]),
        ("cgroup", options) if has(options, "memory") => ("memory", &["memory.limit_in_bytes"]),
        _ => return None,
    };
    let own = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        has(controllers, controller).then(|| Path::new(path))
    })?;
    // A container may have its own group mounted at the top, under a name that it cannot see.
    let inner = own.strip_prefix(top).unwrap_or(Path::new(""));
    let folder = root.join(folder.strip_prefix("/").ok()?);
    let limits = inner.ancestors().flat_map(|group| {
        let group = folder.join(group);
        let number = |text: &str| text.trim().parse::<usize>().ok();
        // Version 1 also reports the limits of ancestors that are out of sight.
        let inherited = text_of(group.join("memory.stat")).and_then(|stat| {
            stat.lines().find_map(|line| number(line.strip_prefix("hierarchical_memory_limit ")?))
        });
        files.iter().filter_map(move |file| number(&text_of(group.join(file))?)).chain(inherited)
    });
    limits.min()
}

fn has(list: &str, item: &str) -> bool {
    list.split(',').any(|it| it == item)
}

fn unescaped(path: &str) -> PathBuf {
    path.replace("\\040", " ").replace("\\134", "\\").into()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const V1: &str = "30 25 0:26 / /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory";
    const V2: &str = "31 25 0:27 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate";

    /// On a machine with 8,000 KiB available, for a job that has 192,000 bytes.
    fn allowed(mounts: &str, groups: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), format!("{text}\n")).unwrap();
        };
        write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   8000 kB");
        write("proc/self/mountinfo", &format!("20 1 8:1 / / rw - ext4 /dev/sda rw\n{mounts}"));
        write("proc/self/cgroup", groups);
        files.iter().for_each(|(path, text)| write(&format!("sys/fs/cgroup/{path}"), text));
        under(root.path(), 192_000)
    }

    #[test]
    fn with_no_limit_it_is_what_is_available_and_what_the_job_has() {
        assert_eq!(allowed(V2, "0::/a", &[("a/memory.max", "max")]), Some(8_384_000));
        let unlimited = [("memory/memory.limit_in_bytes", "9223372036854771712")];
        assert_eq!(allowed(V1, "4:memory:/", &unlimited), Some(8_384_000));
    }

    #[test]
    fn the_tightest_ancestor_counts_and_no_sibling_does() {
        let files = [
            ("a/memory.max", "500"),
            ("a/b/memory.max", "max"),
            ("a/b/c/memory.max", "900"),
            ("a/other/memory.max", "100"),
        ];
        assert_eq!(allowed(V2, "0::/a/b/c", &files), Some(500));
        assert_eq!(allowed(V2, "0::/a", &[files[0], ("a/memory.high", "400")]), Some(400));
        let files = [
            ("memory/a/memory.limit_in_bytes", "700"),
            ("memory/a/b/memory.limit_in_bytes", "900"),
            ("memory/x/memory.limit_in_bytes", "100"),
        ];
        assert_eq!(allowed(V1, "5:cpu:/x\n4:cpuacct,memory:/a/b\n0::/x", &files), Some(700));
    }

    #[test]
    fn a_container_sees_its_own_group_at_the_top() {
        assert_eq!(allowed(V2, "0::/", &[("memory.max", "300")]), Some(300));
        let mount = V1.replace(" / ", " /docker/my\\040job ");
        let files = [
            ("memory/memory.limit_in_bytes", "600"),
            ("memory/inner/memory.limit_in_bytes", "550"),
        ];
        assert_eq!(allowed(&mount, "4:memory:/docker/my job", &files), Some(600));
        assert_eq!(allowed(&mount, "4:memory:/docker/my job/inner", &files), Some(550));
        let hidden = ("memory/memory.stat", "cache 0\nhierarchical_memory_limit 200");
        assert_eq!(allowed(&mount, "4:memory:/", &[files[0], hidden]), Some(200));
    }
}
