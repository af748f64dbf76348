//! Reads dumps from files, and what is left of those that were cut short.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use oxcl_core::{Error, Result};
use oxcl_trace::dump::{Dump, Reason, Status};

use crate::{Found, Input};

const LARGEST_FILE: u64 = 1 << 30;
/// A job that copies each host's dumps into a folder of its own needs two levels.
const DEPTH: usize = 3;
/// Ranks look for a request four times a second.
const QUIET: Duration = Duration::from_secs(1);
const LONGEST_REFRESH: Duration = Duration::from_secs(30);

impl Input {
    /// Adds a dump, or those in a folder and its subfolders. Files that cannot be used are noted in the report.
    pub fn read(&mut self, path: &Path) -> Result<()> {
        for file in
            list(path, DEPTH).map_err(|error| Error::system(format!("read {}", path.display()), &error))?
        {
            match load(&file) {
                Ok(found) => self.keep(file.display(), found),
                Err(why) => self.unusable.push(format!("{}: {why}", file.display())),
            }
        }
        Ok(())
    }

    /// Whether any dump is of a process that was waiting, or that meant to go on.
    pub fn may_be_running(&self) -> bool {
        self.found.iter().any(|Found { dump, .. }| match dump.reason {
            Reason::Slow | Reason::Request => true,
            Reason::Close => dump.communicators.iter().any(|comm| comm.status == Status::Alive),
            _ => false,
        })
    }

    /// Asks the ranks that use `folder`, if any are running, for new dumps. Once no more are coming, says whether
    /// any came.
    pub fn refresh(folder: &Path) -> io::Result<bool> {
        let state = || -> io::Result<Vec<_>> {
            let changed = |file: PathBuf| file.metadata().and_then(|about| about.modified()).ok();
            Ok(list(folder, 1)?.into_iter().map(changed).collect())
        };
        let (mut seen, began) = (state()?, Instant::now());
        oxcl_trace::files::request(folder)?;
        let mut any = false;
        while began.elapsed() < LONGEST_REFRESH {
            std::thread::sleep(QUIET);
            if std::mem::replace(&mut seen, state()?) == seen {
                break;
            }
            any = true;
        }
        Ok(any)
    }
}

fn list(path: &Path, depth: usize) -> io::Result<Vec<PathBuf>> {
    if !path.metadata()?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in path.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with("oxcl-") && name.ends_with(".json") {
            files.push(entry.path());
        } else if depth > 1 && !name.starts_with('.') && entry.file_type()?.is_dir() {
            files.extend(list(&entry.path(), depth - 1).unwrap_or_default());
        }
    }
    files.sort();
    Ok(files)
}

fn load(file: &Path) -> Result<Found, String> {
    let about = file.metadata().map_err(|error| error.to_string())?;
    if !about.is_file() || about.len() > LARGEST_FILE {
        return Err("it is not a plain file of up to 1 GiB".to_owned());
    }
    let json = std::fs::read(file).map_err(|error| error.to_string())?;
    let found = match Dump::from_json(&json) {
        Ok(dump) => Found { dump, whole: true },
        Err(error) => match mend(&json).and_then(|json| Dump::from_json(&json).ok()) {
            Some(dump) if dump.started > 0 => Found { dump, whole: false },
            _ => return Err(error.to_string().replace("invalid argument: ", "")),
        },
    };
    if found.dump.time == 0 { Err("it is not a dump".to_owned()) } else { Ok(found) }
}

/// Closes unfinished JSON after the last whole field of the dump or of a communicator.
fn mend(json: &[u8]) -> Option<Vec<u8>> {
    let (mut closers, mut cut) = (Vec::new(), None);
    let (mut in_text, mut escaped, mut in_communicators) = (false, false, false);
    for (at, &byte) in json.iter().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_text = !in_text,
            _ if in_text => {}
            b'{' => closers.push(b'}'),
            b'[' => {
                in_communicators |= closers.len() == 1 && json[..at].ends_with(b"\"communicators\":");
                closers.push(b']');
            }
            b'}' | b']' => _ = closers.pop(),
            b',' if closers.len() == 1 || in_communicators && closers.len() <= 3 => {
                cut = Some((at, closers.clone()))
            }
            _ => {}
        }
    }
    let (end, open) = cut.filter(|_| !closers.is_empty())?;
    Some(json[..end].iter().chain(open.iter().rev()).copied().collect())
}
