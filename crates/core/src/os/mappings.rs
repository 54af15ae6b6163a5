//! The files that a process has mapped, other than its libraries.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::file;
use super::memory::{PAGE, outward};
use super::pages::PageMap;
use super::resident::{field, text_of};
use crate::thresholds::LEAST_MAPPED_DATA;

/// A line of `/proc/self/maps`.
struct Mapping<'a> {
    range: Range<usize>,
    access: &'a str,
    inode: &'a str,
    path: &'a str,
    /// From its line to the end of the text. In `smaps`, its own figures come first.
    rest: &'a str,
}

impl<'a> Mapping<'a> {
    fn parse(rest: &'a str) -> Option<Self> {
        let mut fields = rest.lines().next()?.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let (access, inode) = (fields.next()?, fields.nth(2)?);
        Some(Self { range, access, inode, path: fields.next()?.trim_start(), rest })
    }

    /// Whether the kernel counts its pages as a file's, and not as shared memory.
    fn is_on_disk(&self) -> bool {
        let is_shared_memory =
            ["/dev/", "/memfd:", "/SYSV"].iter().any(|it| self.path.starts_with(it));
        file::is_on_disk(self.path) || self.path.ends_with(" (deleted)") && !is_shared_memory
    }

    /// Whether a write either reaches the file or is forbidden.
    fn follows_its_file(&self) -> bool {
        matches!(self.access, "r--s" | "rw-s" | "r--p")
    }
}

fn data_files(text: &str) -> Vec<Mapping<'_>> {
    let starts = [0].into_iter().chain(text.match_indices('\n').map(|it| it.0 + 1));
    let mappings = starts.filter_map(|start| Mapping::parse(&text[start..]));
    let mut files: Vec<_> = mappings.filter(|it| it.inode != "0").collect();
    let libraries: FxHashSet<_> =
        files.iter().filter(|it| it.access.contains('x')).map(|it| it.inode).collect();
    files.retain(|it| !libraries.contains(it.inode));
    files
}

/// The mapping around an address, if it is a private and writable one.
pub fn private_around(address: usize) -> Option<Range<usize>> {
    let text = text_of("/proc/self/maps")?;
    let mapping = data_files(&text).into_iter().find(|it| it.range.contains(&address))?;
    (mapping.access == "rw-p").then_some(mapping.range)
}

/// The mappings of at least this size that show a file on a disk, and cannot come to differ from it.
pub fn views_of_disk(least: usize) -> Vec<Range<usize>> {
    let text = text_of("/proc/self/maps").unwrap_or_default();
    let is_view = |it: &Mapping| it.range.len() >= least && it.follows_its_file();
    let views = data_files(&text).into_iter().filter(is_view);
    views.filter(|it| file::is_on_disk(it.path)).map(|it| it.range).collect()
}

/// Those of the `views` that still are such, have at least this much resident, and have no page of
/// their own. It takes milliseconds, since the kernel visits every page.
pub fn resident_views(views: &[Range<usize>], least: usize) -> Vec<Range<usize>> {
    let text = text_of("/proc/self/smaps").unwrap_or_default();
    let is_wanted = |it: &Mapping| {
        views.contains(&it.range)
            && it.follows_its_file()
            && file::is_on_disk(it.path)
            && field(it.rest, "Rss:") >= Some(least)
            && ["Anonymous:", "Swap:"].iter().all(|name| field(it.rest, name) == Some(0))
    };
    data_files(&text).into_iter().filter(is_wanted).map(|it| it.range).collect()
}

/// For each large mapping of a file on a disk: its path, and its resident, proportional and written
/// bytes. If there is any it takes milliseconds, since the kernel visits every page.
pub fn data_files_of(process: u32) -> Vec<(String, usize, usize, usize)> {
    let is_wanted = |it: &Mapping| it.range.len() >= LEAST_MAPPED_DATA && it.is_on_disk();
    let read = |name| text_of(format!("/proc/{process}/{name}")).unwrap_or_default();
    let maps = read("maps");
    let wanted: FxHashSet<_> =
        data_files(&maps).into_iter().filter(is_wanted).map(|it| it.path).collect();
    if wanted.is_empty() {
        return Vec::new();
    }
    let figures = |it: Mapping| {
        let bytes = |name| field(it.rest, name).unwrap_or(0);
        (it.path.to_owned(), bytes("Rss:"), bytes("Pss:"), bytes("Anonymous:"))
    };
    // If the process ends meanwhile the text is cut off, and a library may look like data.
    data_files(&read("smaps"))
        .into_iter()
        .filter(|it| wanted.contains(it.path))
        .map(figures)
        .collect()
}

/// For each range that lies in a mapped file: that file, and how much of the range is resident.
pub fn resident_in_files(
    ranges: impl ExactSizeIterator<Item = Range<usize>>,
) -> Vec<Option<(String, usize)>> {
    let text = (ranges.len() > 0).then(|| text_of("/proc/self/maps")).flatten().unwrap_or_default();
    let (files, map) = (data_files(&text), PageMap::open().ok());
    let measure = |range: Range<usize>| {
        let file = files.get(files.partition_point(|it| it.range.end <= range.start))?;
        let pages = outward(&range, PAGE);
        let map = map.as_ref().filter(|_| file.range.contains(&range.start))?;
        Some((file.path.to_owned(), map.present_bytes(&pages).ok()?.min(range.len())))
    };
    ranges.map(measure).collect()
}
