//! Messages on stderr: the command's own, and the library's warnings.

use std::fmt::{Debug, Display, Write as _};
use std::io::{self, Write as _};

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// Prints a line in one write, so that the lines of different ranks do not mix.
pub fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("oxcl: {message}\n").as_bytes());
}

/// Prints warnings and errors from now on, unless the process already has a subscriber.
pub fn install() {
    let _ = tracing::subscriber::set_global_default(Warnings);
}

struct Warnings;

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event) {
        let mut line =
            String::from(if *event.metadata().level() == Level::WARN { "warning:" } else { "error:" });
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
