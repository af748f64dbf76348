//! The trace directory, and the one thread that writes there.
//!
//! Whoever waits for a dump does so for a bounded time, so a file system that hangs holds up nothing for long.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use oxcl_core::fork::Maker;
use oxcl_core::settings::{self, Config, TraceFormat};
use oxcl_core::{Error, Result, lock};

use crate::dump::Reason;
use crate::lines::Batch;
use crate::{Ticks, flight, monitor, startup};

/// A call or start-up that has waited this long is dumped, in case the job is killed before it fails.
pub const STUCK: Duration = Duration::from_secs(10);
/// The file whose every change asks for a dump.
const REQUEST_FILE: &str = "request";
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const STREAM_INTERVAL: Duration = Duration::from_millis(20);
/// The longest wait for the thread.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Target {
    /// The directory as the settings name it.
    name: String,
    directory: PathBuf,
    formats: Vec<TraceFormat>,
}

struct Desk {
    maker: Maker,
    target: Target,
    /// Why the next dump is due, if one is.
    due: Option<Reason>,
    /// The last calls of communicators that have closed.
    batches: Vec<Batch>,
    /// How many dumps have been asked for, and how many of those have been seen to.
    asked: u64,
    answered: u64,
    /// When the last dump was begun, and how it went.
    last: Option<u64>,
    outcome: Result<()>,
}

static DESK: Mutex<Option<Desk>> = Mutex::new(None);
static CHANGED: Condvar = Condvar::new();
/// The process that has a desk. A forked child must not even lock its parent's.
static OWNER: AtomicU64 = AtomicU64::new(0);
/// Counts the requests to all ranks. The watchdogs pass the highest number on.
static ROUND: AtomicU64 = AtomicU64::new(0);

fn with_desk<T>(work: impl FnOnce(&mut Desk) -> T) -> Option<T> {
    is_on().then(|| lock(&DESK).as_mut().map(work))?
}

/// Whether this process has a trace directory.
pub fn is_on() -> bool {
    let owner = OWNER.load(Relaxed);
    owner != 0 && owner == u64::from(std::process::id())
}

/// Makes the directory that `config` names, if it names one, and writes there from now on.
pub fn configure(config: &Config) -> Result<()> {
    let Some(name) = config.get(&settings::TRACE_DIR) else { return Ok(()) };
    let formats = config.get(&settings::TRACE_FORMATS);
    // A later communicator leaves a relative name where it was, though the working directory may have changed.
    if with_desk(|desk| desk.target.name == name && desk.target.formats == formats) == Some(true) {
        return Ok(());
    }
    let refuse = |error: io::Error| Error::Setting {
        name: "OXCL_TRACE_DIR".to_owned(),
        value: name.clone(),
        problem: format!("cannot make this directory: {error}"),
    };
    let directory = fs::create_dir_all(&name).and_then(|()| std::path::absolute(&name)).map_err(refuse)?;
    let request = read_request(&directory);
    let target = Target { name, directory, formats };
    let mut desk = lock(&DESK);
    match &mut *desk {
        Some(desk) if desk.maker.is_this_process() => desk.target = target,
        desk => {
            oxcl_core::spawn("oxcl-trace", || Writer::default().run(request))?;
            let (maker, (due, batches, asked, answered, last)) = (Maker::this_process(), Default::default());
            *desk = Some(Desk { maker, target, due, batches, asked, answered, last, outcome: Ok(()) });
            OWNER.store(std::process::id().into(), Relaxed);
        }
    }
    Ok(())
}

/// Has this process's dump written soon. Never blocks.
pub fn write_soon(reason: Reason) {
    with_desk(|desk| {
        desk.due = Some(desk.due.filter(|&due| due == Reason::Failure).unwrap_or(reason));
        desk.asked += 1;
        CHANGED.notify_all();
    });
}

/// Waits for the dumps that have been asked for, and says how the last went. `None` with no directory.
pub fn flush() -> Option<Result<PathBuf>> {
    let asked = with_desk(|desk| desk.asked)?;
    let is_behind = |desk: &mut Option<Desk>| desk.as_ref().is_some_and(|desk| desk.answered < asked);
    let woken = CHANGED.wait_timeout_while(lock(&DESK), PATIENCE, is_behind);
    let guard = woken.unwrap_or_else(PoisonError::into_inner).0;
    let desk = guard.as_ref()?;
    let directory = desk.target.directory.clone();
    if desk.answered < asked {
        let message = format!("the dump in {} was not written within {PATIENCE:?}", directory.display());
        return Some(Err(Error::System { message }));
    }
    Some(desk.outcome.clone().map(|()| directory))
}

/// Writes this process's dump, and returns the directory. `None` if there is none.
pub fn write(reason: Reason) -> Option<Result<PathBuf>> {
    write_soon(reason);
    flush()
}

/// Writes a last dump, if a communicator is open as the process exits.
pub fn exit() {
    if is_on() && monitor::any_is_open() {
        write_soon(Reason::Exit);
    }
    flush();
}

/// Has a dump written, if the last one is from after `time`.
pub(crate) fn replace_since(time: u64) {
    if with_desk(|desk| desk.last >= Some(time)) == Some(true) {
        write_soon(Reason::Request);
    }
}

/// Has this process, and every one that it shares a communicator with, however indirectly, write its dump.
pub fn ask_all(reason: Reason) {
    ROUND.fetch_add(1, Relaxed);
    write_soon(reason);
}

/// The number of the last request to all ranks.
pub fn round() -> u64 {
    ROUND.load(Relaxed)
}

/// Takes in another rank's request.
pub fn hear(round: u64) {
    if ROUND.fetch_max(round, Relaxed) < round {
        write_soon(Reason::Request);
    }
}

pub(crate) fn streams() -> bool {
    with_desk(|desk| desk.target.formats.contains(&TraceFormat::Lines)) == Some(true)
}

pub(crate) fn stream(batch: Batch) {
    with_desk(|desk| desk.batches.push(batch));
}

/// Asks every process that writes to `directory` for a new dump.
pub fn request(directory: &Path) -> io::Result<()> {
    oxcl_core::file::replace(&directory.join(REQUEST_FILE), |file| writeln!(file, "{:?}", SystemTime::now()))
}

fn read_request(directory: &Path) -> Vec<u8> {
    let mut request = Vec::new();
    _ = File::open(directory.join(REQUEST_FILE)).and_then(|file| file.take(256).read_to_end(&mut request));
    request
}

/// What this process's files are called, but for their endings.
fn stem() -> String {
    let startup::Identity { rank, host, .. } = startup::identity();
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '.' { c } else { '_' };
    format!("oxcl-{rank}-{}-{}", host.chars().take(64).map(plain).collect::<String>(), std::process::id())
}

fn replace(directory: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    oxcl_core::file::replace(&directory.join(name), |file| file.write_all(contents))
}

#[derive(Default)]
struct Writer {
    lines: Option<(PathBuf, File)>,
    has_warned: bool,
}

impl Writer {
    fn run(mut self, mut request: Vec<u8>) {
        let (mut looked, mut interval) = (Instant::now(), STREAM_INTERVAL);
        loop {
            let is_idle = |desk: &mut Option<Desk>| desk.as_ref().is_none_or(|desk| desk.due.is_none());
            let woken = CHANGED.wait_timeout_while(lock(&DESK), interval, is_idle);
            let guard = woken.unwrap_or_else(PoisonError::into_inner).0;
            let Some(Target { directory, formats, .. }) = self.serve(guard) else { continue };
            interval = if formats.contains(&TraceFormat::Lines) { STREAM_INTERVAL } else { LOOK_INTERVAL };
            if looked.elapsed() < LOOK_INTERVAL {
                continue;
            }
            looked = Instant::now();
            let newest = read_request(&directory);
            if !newest.is_empty() && std::mem::replace(&mut request, newest) != request {
                write_soon(Reason::Request);
            }
            let (now, last) = (Ticks::now().unix_ns(), with_desk(|desk| desk.last).flatten());
            let waiting = startup::all().into_iter().filter(|startup| startup.failure.is_none());
            let mut due = waiting.map(|startup| startup.began + STUCK.as_nanos() as u64);
            if due.any(|due| due <= now && last < Some(due)) {
                write_soon(Reason::Slow);
            }
        }
    }

    fn serve(&mut self, mut guard: MutexGuard<'_, Option<Desk>>) -> Option<Target> {
        let desk = guard.as_mut()?;
        let (target, due, asked) = (desk.target.clone(), desk.due.take(), desk.asked);
        let mut batches = std::mem::take(&mut desk.batches);
        desk.last = due.map(|_| Ticks::now().unix_ns()).or(desk.last);
        drop(guard);
        let mut streamed = Ok(());
        if target.formats.contains(&TraceFormat::Lines) {
            batches.extend(monitor::batches(due == Some(Reason::Exit)));
            streamed = self.append(&target.directory, &batches);
        }
        let outcome = due.map_or(Ok(()), |reason| Self::dump(&target, reason)).and(streamed);
        let what = || format!("write traces to {}", target.directory.display());
        let outcome = outcome.map_err(|error| Error::system(what(), &error));
        if let Err(error) = &outcome
            && !std::mem::replace(&mut self.has_warned, true)
        {
            oxcl_core::warn!("{error}");
        }
        if due.is_some() {
            with_desk(|desk| (desk.answered, desk.outcome) = (asked, outcome));
            CHANGED.notify_all();
        }
        Some(target)
    }

    fn dump(Target { directory, formats, .. }: &Target, reason: Reason) -> io::Result<()> {
        let mut dump = monitor::dump_all();
        dump.reason = reason;
        if formats.contains(&TraceFormat::Json) {
            replace(directory, &format!("{}.json", stem()), dump.to_json().as_bytes())?;
        }
        if formats.contains(&TraceFormat::Flight) {
            replace(&directory.join("flight"), &flight::file_name(&dump), &flight::pickle(&dump))?;
        }
        Ok(())
    }

    fn append(&mut self, directory: &Path, batches: &[Batch]) -> io::Result<()> {
        let mut text = Vec::new();
        batches.iter().try_for_each(|batch| batch.write(&mut text))?;
        if text.is_empty() {
            return Ok(());
        }
        let path = directory.join(format!("{}.jsonl", stem()));
        let (_, file) = match self.lines.take().filter(|(open, _)| *open == path) {
            Some(open) => self.lines.insert(open),
            None => self.lines.insert((path.clone(), File::options().create(true).append(true).open(path)?)),
        };
        file.write_all(&text)
    }
}
