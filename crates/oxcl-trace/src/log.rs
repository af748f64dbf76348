//! Prints the library's log on stderr, for programs that have no `tracing` subscriber of their own.

use std::fmt::{Debug, Display, Write as _};
use std::io::{self, Write as _};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::settings::{self, Config, LogLevel};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

static LEVEL: AtomicU8 = AtomicU8::new(LogLevel::Warn as u8);

/// Prints a line in one write, so that the lines of different ranks do not mix.
pub fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("oxcl: {message}\n").as_bytes());
}

/// Prints the log on stderr from now on, unless the process already has a `tracing` subscriber.
///
/// `OXCL_LOG` or `NCCL_DEBUG` sets the level, which is `warn` otherwise. If one of them is set, the log is
/// printed without this call, for as long as there is no subscriber.
pub fn print_log() {
    // Not through `Config`, which may have a warning to log as it is read.
    let variables = [&settings::LOG, &settings::NCCL_DEBUG].into_iter().flat_map(|one| one.spec.variables);
    let level = variables.filter_map(|name| std::env::var(name).ok()?.parse().ok()).next();
    _ = tracing::subscriber::set_global_default(Printer);
    set_level(level.unwrap_or(LogLevel::Warn));
}

/// If `config` names a level, prints the log whenever the program has no subscriber.
pub fn configure(config: &Config) {
    if let Some(level) = config.get(&settings::LOG).or(config.get(&settings::NCCL_DEBUG)) {
        oxcl_core::log::fall_back_on(|| Printer.into());
        set_level(level);
    }
}

fn set_level(level: LogLevel) {
    if LEVEL.swap(level as u8, Relaxed) != level as u8 {
        oxcl_core::log::with_subscriber(tracing::callsite::rebuild_interest_cache);
    }
}

fn filter() -> LevelFilter {
    use LevelFilter as F;
    [F::OFF, F::ERROR, F::WARN, F::INFO, F::DEBUG, F::TRACE][usize::from(LEVEL.load(Relaxed))]
}

struct Printer;

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && metadata.target().starts_with("oxcl") && *metadata.level() <= filter()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(filter())
    }

    fn event(&self, event: &Event) {
        let mut line = match *event.metadata().level() {
            Level::ERROR => "error:".to_owned(),
            Level::WARN => "warning:".to_owned(),
            level => format!("{} (pid {}):", level.as_str().to_ascii_lowercase(), std::process::id()),
        };
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        say(line);
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
