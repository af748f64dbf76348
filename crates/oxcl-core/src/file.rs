//! Replaces files so that a reader finds the old one or the new one, whole.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;

/// Has `fill` write a new file, which then takes the place of `path`. A link there is replaced, not followed.
pub fn replace(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    // Ranks on several hosts may write one shared file at once, so a process id would not be unique.
    let draft = path.with_file_name(format!(".oxcl-{:016x}", RandomState::new().hash_one(path)));
    let filled = fill(&mut File::create_new(&draft)?);
    filled.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}
