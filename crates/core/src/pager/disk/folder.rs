//! Chooses the folder.

use std::path::{self, Path, PathBuf};
use std::{env, io};

use crate::os::file;

/// Checks a folder that the user named, so that it fails now and not in the middle of a job. The
/// result is absolute, since the program may change its directory.
pub fn usable_folder(folder: &Path) -> io::Result<PathBuf> {
    let folder = path::absolute(folder)?;
    tempfile::tempfile_in(&folder).map(|_| folder)
}

/// As [`usable_folder`], for a memory limit, which a file in RAM would only appear to keep.
pub fn folder_on_disk(folder: &Path) -> io::Result<PathBuf> {
    match file::is_in_ram(&tempfile::tempfile_in(folder)?)? {
        true => Err(io::Error::other("it is in RAM, so moving tensors there would free nothing")),
        false => path::absolute(folder),
    }
}

/// The first that takes a file, and does not keep it in RAM, where it would free nothing.
pub(super) fn default_folder() -> Result<PathBuf, String> {
    let home = env::home_dir().map(|home| home.join(".cache"));
    let folders = [Some(env::temp_dir()), Some("/var/tmp".into()), home, env::current_dir().ok()];
    first_on_disk(&folders.into_iter().flatten().collect::<Vec<_>>())
}

fn first_on_disk(folders: &[PathBuf]) -> Result<PathBuf, String> {
    let mut reasons = Vec::new();
    for folder in folders {
        match folder_on_disk(folder) {
            Ok(folder) => return Ok(folder),
            Err(error) => reasons.push(format!("{}: {error}", folder.display())),
        }
    }
    Err(format!("no folder takes its file ({}). Name a folder on a disk.", reasons.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_in_ram_or_a_missing_one_is_passed_over() {
        let folders = ["/dev/shm", "/no/such/folder", "/var/tmp"].map(PathBuf::from);
        assert_eq!(first_on_disk(&folders), Ok("/var/tmp".into()));
        let reasons = first_on_disk(&folders[..2]).unwrap_err();
        assert!(reasons.contains("/dev/shm: it is in RAM") && reasons.contains("; /no/such"));
    }

    #[test]
    fn ram_is_told_from_a_disk_without_asking_the_file_system() {
        let keeps =
            |folder| file::keeps_its_pages(&tempfile::tempfile_in(folder).unwrap()).unwrap();
        assert!(keeps("/dev/shm") && !keeps("/var/tmp"));
    }
}
