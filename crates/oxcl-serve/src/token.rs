//! What a client shows when the job has a secret. It opens nothing but this port.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// HMAC-SHA-256 of `oxcl serve` under the job's secret, in hex.
#[derive(Clone)]
pub struct Token(pub(crate) String);

impl Token {
    /// The token of a job with this secret.
    pub fn of(secret: &str) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).expect("HMAC takes any key");
        let tag = mac.chain_update(b"oxcl serve").finalize().into_bytes();
        Self(tag.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// Takes the same time wherever the two differ.
    pub(crate) fn is(&self, shown: &str) -> bool {
        let difference =
            self.0.bytes().zip(shown.bytes()).fold(0, |all, (a, b)| std::hint::black_box(all | a ^ b));
        difference == 0 && shown.len() == self.0.len()
    }
}
