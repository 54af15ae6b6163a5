//! Chooses a folder for `spill=True`.

use std::env;
use std::path::PathBuf;

use crate::os::file;

/// The first that takes a file, and does not keep it in RAM, where it would free nothing.
pub(super) fn choose() -> Result<PathBuf, String> {
    let home = env::home_dir().map(|home| home.join(".cache"));
    let folders = [Some(env::temp_dir()), Some("/var/tmp".into()), home, env::current_dir().ok()];
    first_on_disk(&folders.into_iter().flatten().collect::<Vec<_>>())
}

fn first_on_disk(folders: &[PathBuf]) -> Result<PathBuf, String> {
    let mut reasons = Vec::new();
    for folder in folders {
        match tempfile::tempfile_in(folder).and_then(|it| file::is_in_ram(&it)) {
            Ok(false) => return Ok(folder.clone()),
            Ok(true) => reasons.push(format!("{} is in RAM", folder.display())),
            Err(error) => reasons.push(format!("{}: {error}", folder.display())),
        }
    }
    Err(format!("no folder takes its file ({}). Name one with spill=folder.", reasons.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_in_ram_or_a_missing_one_is_passed_over() {
        let folders = ["/dev/shm", "/no/such/folder", "/var/tmp"].map(PathBuf::from);
        assert_eq!(first_on_disk(&folders), Ok("/var/tmp".into()));
        assert!(first_on_disk(&folders[..2]).unwrap_err().contains("/dev/shm is in RAM; /no/such"));
    }
}
