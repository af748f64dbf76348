//! Reads small files, and replaces them atomically.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use oxcl_core::{Error, Result};

/// The content of the file at `path`, which errors call a `what`.
pub(crate) fn read_file(what: &str, path: &Path, most_mib: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take((most_mib << 20) + 1).read_to_end(&mut bytes));
    match read.map_err(|error| Error::system(format!("read the {what} {}", path.display()), &error))? {
        len if len as u64 <= most_mib << 20 => Ok(bytes),
        _ => {
            Err(Error::invalid(format!("the {what} {} is past the limit of {most_mib} MiB", path.display())))
        }
    }
}

/// Only comments and titles can be other than ASCII, so it does no harm to garble a legacy encoding.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}

/// The text of the file at `path`, which errors call a `what`.
pub fn read_text(what: &str, path: &Path, most_mib: u64) -> Result<String> {
    Ok(decode(&read_file(what, path, most_mib)?))
}

/// Gives the file at `path` this content. Whatever happens, it holds either the old content or the new.
pub fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let old = fs::metadata(&target).ok();
    let replaced = match old {
        Some(old) if !old.is_file() => Err(io::Error::other("it is not a regular file")),
        _ => oxcl_core::file::replace(&target, |file| {
            old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
            file.write_all(content)?;
            file.sync_all()
        }),
    };
    replaced.map_err(|error| Error::system(format!("write {}", path.display()), &error))
}
