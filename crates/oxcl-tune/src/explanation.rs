//! A decision, with its reasons.

use std::fmt;

use oxcl_core::{Algorithm, Backend, Protocol};

/// What would run a call, and why. It prints as `oxcl explain` shows it.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The backend. `None` is `nccl` if every rank has it and a GPU of its own, and otherwise `native`.
    pub backend: Option<Backend>,
    /// The algorithm, where `native` runs the call.
    pub algorithm: Algorithm,
    /// The protocol, likewise.
    pub protocol: Protocol,
    /// Sockets per peer, or CUDA blocks. `None` leaves them to the backend.
    pub channels: Option<usize>,
    /// False if the algorithm adds the call's floats in another order than the fixed one.
    pub keeps_order: bool,
    /// What the cost model expects of the algorithm, in microseconds.
    pub predicted_us: f64,
    /// What chose each part.
    pub reasons: Reasons,
    /// Each rule or setting for this kind of call that did not apply, and why.
    pub passed_over: Vec<String>,
    /// Whether the user asked for something that only `native` can do.
    #[doc(hidden)]
    #[serde(skip)]
    pub needs_native: bool,
}

/// What chose each part of an [`Explanation`], in words.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Reasons {
    /// What chose the backend.
    pub backend: String,
    /// What chose the algorithm.
    pub algorithm: String,
    /// What chose the protocol.
    pub protocol: String,
    /// What chose the channels.
    pub channels: String,
}

impl Explanation {
    /// Each part's name, its value and the reason.
    #[doc(hidden)]
    pub fn parts(&self) -> [(&'static str, String, &str); 4] {
        let channels = self.channels.map_or("auto".to_owned(), |channels| channels.to_string());
        [
            ("backend", self.backend.map_or("auto", Backend::name).to_owned(), &self.reasons.backend),
            ("algorithm", self.algorithm.to_string(), &self.reasons.algorithm),
            ("protocol", self.protocol.to_string(), &self.reasons.protocol),
            ("channels", channels, &self.reasons.channels),
        ]
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = self.parts().map(|(part, value, why)| format!("{part:13}{value:18}{why}")).to_vec();
        let other = self.backend != Some(Backend::Native);
        let notes = [
            (other, "the algorithm, protocol and channels apply only where native runs the call"),
            (!self.keeps_order, "this algorithm adds floats in another order than the fixed one"),
        ];
        lines.extend(notes.iter().filter(|note| note.0).map(|note| format!("{:13}{}", "note", note.1)));
        lines.extend(self.passed_over.iter().map(|what| format!("passed over  {what}")));
        f.write_str(&lines.join("\n"))
    }
}
