//! Settings for one-sided calls.

use super::{parse, settings};
use crate::named::named_enum;

/// The most signal slots that a rank's part of a window can have.
pub const MOST_SLOTS: usize = 1 << 24;

named_enum! {
    /// Where a window's memory lies.
    Location {
        /// In the host's memory.
        Cpu = "cpu",
        /// In a GPU's memory.
        Gpu = "gpu",
    }
}

fn slots(text: &str) -> Result<usize, String> {
    let slots = text.trim().parse().ok().filter(|&slots| slots <= MOST_SLOTS);
    slots.ok_or_else(|| format!("expected a whole number from 0 to {MOST_SLOTS}"))
}

settings! { WINDOWS:
    /// Where allocated windows lie: `cpu` or `gpu`. With `auto`, on the host, but on the GPU for the C library.
    local WINDOW_LOCATION: Option<Location> = parse::auto_or, "window_buffer_location",
        ["OXCL_WINDOW_LOCATION"], "auto";
    /// The 64-bit signal slots in each rank's part of a window.
    local WINDOW_SLOTS: usize = slots, "window_signal_bufsize",
        ["OXCL_WINDOW_SLOTS", "NCCL_CTRAN_WIN_SIGNAL_SIZE"], "256";
}
