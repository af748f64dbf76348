//! Settings for how failures are found.

use std::time::Duration;

use super::{parse, settings};

settings! { FAILURE:
    /// Seconds that a rank may give no sign of life before the others fail and name it. A thread of the
    /// library gives those signs, so a rank that only computes is never silent.
    shared PEER_TIMEOUT: Duration = parse::seconds, "peer_timeout", ["OXCL_PEER_TIMEOUT"], "30";
}
