//! Proofs of a shared secret, and how a client and our server exchange them.
//!
//! The exchange is two COMPARE_SET requests on [`KEY`], with a nonce and then a proof as the expected value.
//! A server that wants no proof, PyTorch's included, finds no such key and echoes the nonce. Ours answers
//! with a challenge, and then with its own proof, or with nothing if it refuses.

use std::{fmt, io};

use hmac::{Hmac, KeyInit, Mac};
use oxcl_core::{Error, Result};
use sha2::Sha256;

/// It has no leading slash, so it is no user's key.
pub const KEY: &[u8] = b"oxcl/proof";
pub const CLIENT: &[u8] = b"store client";
pub const SERVER: &[u8] = b"store server";

pub type Nonce = [u8; 16];
pub type Tag = [u8; 32];

pub fn nonce() -> Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)
        .map_err(|error| Error::system("get random bytes", &io::Error::other(error.to_string())))?;
    Ok(nonce)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Keeps its text out of logs.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: &str) -> Self {
        Self(text.to_owned())
    }

    /// HMAC-SHA-256 of `parts`, of which the first says what the tag is for.
    pub fn tag(&self, parts: &[&[u8]]) -> Tag {
        self.mac(parts).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub fn verify(&self, parts: &[&[u8]], tag: &[u8]) -> bool {
        self.mac(parts).verify_slice(tag).is_ok()
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("HMAC takes any key");
        for part in parts {
            mac.update(&(part.len() as u64).to_le_bytes());
            mac.update(part);
        }
        mac
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}
