//! Where the library may be when its name does not lead to it: in PyPI's `nvidia-nccl-*` wheels, or behind oxcl's
//! stand-in, which has the same name. No Python is run to find out.

use std::collections::HashSet;
use std::env;
use std::path::{Path, PathBuf};

pub(crate) const NAME: &str = "libnccl.so.2";

const IN_A_WHEEL: &str = "nvidia/nccl/lib";
const SYSTEM: [&str; 7] = [
    "/usr/local/cuda/lib64",
    "/usr/local/lib",
    "/usr/local/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];

fn listed(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map_or(Vec::new(), |list| env::split_paths(&list).collect())
}

/// The files of that name, those first that the program would have used by itself.
pub(crate) fn by_path() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let folders = listed("LD_LIBRARY_PATH").into_iter().chain(in_wheels()).chain(SYSTEM.map(PathBuf::from));
    let (mut found, mut files) = (Vec::new(), HashSet::new());
    for path in near_mapped(&maps).into_iter().chain(folders.map(|folder| folder.join(NAME))) {
        // A relative path would load code from whichever folder the job happens to run in.
        if path.is_absolute() && path.canonicalize().is_ok_and(|file| files.insert(file)) {
            found.push(path);
        }
    }
    found
}

/// The copies among the files that `maps` lists, and then those in the Python environments of the others.
fn near_mapped(maps: &str) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))).collect();
    files.dedup();
    let is_named = |path: &Path, start: &str| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
    };
    let packages = files.iter().filter_map(|file| match is_named(file, "libtorch_cuda.so") {
        true => file.ancestors().nth(3),
        false => file
            .ancestors()
            .find(|folder| is_named(folder, "site-packages") || is_named(folder, "dist-packages")),
    });
    let copies = files.iter().filter(|file| is_named(file, NAME)).map(PathBuf::from);
    let mut found: Vec<_> = copies.chain(packages.map(|folder| folder.join(IN_A_WHEEL).join(NAME))).collect();
    found.dedup();
    found
}

/// Where the current Python environment would hold the wheel, nearest first.
fn in_wheels() -> Vec<PathBuf> {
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
    folders.map(|folder| folder.join(IN_A_WHEEL)).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapped_copies_come_first_and_then_the_wheel_beside_pytorch() {
        let maps = "\
            7f00-7f01 r--p 00000000 08:01 11 /a b/torch/lib/libtorch_cuda.so\n\
            7f01-7f02 r-xp 00001000 08:01 11 /a b/torch/lib/libtorch_cuda.so\n\
            7f02-7f03 rw-p 00000000 00:00 0 [heap]\n\
            7f03-7f04 r--p 00000000 08:01 12 /opt/libnccl.so.2.28.3\n\
            7f04-7f05 r--p 00000000 08:01 13 /env/site-packages/oxcl/_native.so\n";
        let expected = [
            "/opt/libnccl.so.2.28.3",
            "/a b/nvidia/nccl/lib/libnccl.so.2",
            "/env/site-packages/nvidia/nccl/lib/libnccl.so.2",
        ];
        assert_eq!(near_mapped(maps), expected.map(PathBuf::from));
    }
}
