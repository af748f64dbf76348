//! Where PyPI's `nvidia-nccl-*` wheels put the library. No Python is run to find out.

use std::env;
use std::path::{Path, PathBuf};

pub(crate) const NAME: &str = "libnccl.so.2";

/// The copies that the current Python environment holds, nearest first.
pub(crate) fn in_wheels() -> Vec<PathBuf> {
    let listed = |name| env::var_os(name).map_or(Vec::new(), |list| env::split_paths(&list).collect());
    let mut prefixes = [listed("VIRTUAL_ENV"), listed("CONDA_PREFIX")].concat();
    let programs = env::args_os().take(1).map(PathBuf::from).chain(env::current_exe());
    let programs = programs.chain(listed("PATH").into_iter().map(|bin| bin.join("python3")));
    prefixes.extend(
        programs.filter(|file| file.is_file()).filter_map(|file| Some(file.parent()?.parent()?.into())),
    );
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    prefixes.push("/usr/local".into());
    let folders =
        listed("PYTHONPATH").into_iter().chain(prefixes.iter().flat_map(|prefix| package_folders(prefix)));
    let mut found = Vec::new();
    // A relative path would load code from whichever folder the job happens to run in.
    for path in folders.map(|folder| folder.join("nvidia/nccl/lib").join(NAME)) {
        if path.is_absolute() && path.is_file() && !found.contains(&path) {
            found.push(path);
        }
    }
    found
}

fn package_folders(prefix: &Path) -> Vec<PathBuf> {
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"));
    let mut folders: Vec<_> = pythons
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)))
        .collect();
    folders.sort();
    folders
}
