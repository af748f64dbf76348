//! Tells one build of libgloo from another. The build script uses this too.

use std::path::Path;

/// The FNV-1a hash of a file, in hexadecimal.
pub fn fingerprint(file: &Path) -> Option<String> {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    Some(format!("{:016x}", std::fs::read(file).ok()?.into_iter().fold(0xcbf2_9ce4_8422_2325, step)))
}
