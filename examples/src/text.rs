//! The training text, and the batches drawn from it.

use std::path::Path;

/// How many characters the model sees before the one that it predicts.
pub const CONTEXT: usize = 4;

/// A text, with each distinct byte numbered from 0.
pub struct Text {
    symbols: Vec<u8>,
    alphabet: usize,
}

/// One character, and those before it.
pub struct Sample {
    pub(crate) context: [u8; CONTEXT],
    pub(crate) next: u8,
}

impl Text {
    /// Reads a file in any encoding.
    pub fn read(path: &Path) -> Result<Self, String> {
        let bytes =
            std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        if bytes.len() <= CONTEXT {
            return Err(format!("{} is too short: it needs over {CONTEXT} bytes", path.display()));
        }
        let mut numbers = [None; 256];
        let mut alphabet = 0;
        let number = |byte: u8| {
            *numbers[usize::from(byte)].get_or_insert_with(|| {
                alphabet += 1;
                (alphabet - 1) as u8
            })
        };
        let symbols = bytes.into_iter().map(number).collect();
        Ok(Self { symbols, alphabet })
    }

    /// How many distinct bytes it has.
    pub fn alphabet(&self) -> usize {
        self.alphabet
    }

    /// The samples of one step. They depend on the step alone, so every rank can draw them for itself.
    pub fn batch(&self, step: u64, size: usize) -> impl Iterator<Item = Sample> {
        let mut rng = fastrand::Rng::with_seed(step);
        (0..size).map(move |_| {
            let window = &self.symbols[rng.usize(..self.symbols.len() - CONTEXT)..];
            Sample { context: std::array::from_fn(|index| window[index]), next: window[CONTEXT] }
        })
    }
}
