//! Settings for the `gloo` backend.

use super::{parse, settings};

/// Takes any word. PyTorch reads the variable too, and knows others, which must not stop a job that has no
/// use for our Gloo.
fn transport(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    Ok(if name == "ibverbs" { "ib".to_owned() } else { name })
}

settings! { GLOO:
    /// What the `gloo` backend sends over: `tcp`, or `ib` for Gloo's ibverbs transport.
    shared GLOO_TRANSPORT: String = transport, "gloo_transport",
        ["OXCL_GLOO_TRANSPORT", "GLOO_DEVICE_TRANSPORT"], "tcp";
    /// The path of a shim that was built against your own Gloo, in place of the one inside oxcl.
    local GLOO_SHIM: Option<String> = parse::text, "gloo_shim", ["OXCL_GLOO_SHIM"], "";
}
