//! A network with one hidden layer, its gradient, and descent with momentum.

use crate::text::{CONTEXT, Sample};

const HIDDEN: usize = 48;
const LEARNING_RATE: f32 = 0.2;
const MOMENTUM: f32 = 0.9;

/// Predicts a character from those before it.
pub struct Model {
    /// Rows of `HIDDEN` values: one for each symbol at each place in the context, then one for each output.
    /// They lie in one buffer so that one call can carry them, or their gradient.
    pub weights: Vec<f32>,
    velocity: Vec<f32>,
    alphabet: usize,
}

impl Model {
    /// A model with small random weights.
    pub fn new(alphabet: usize, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let len = (CONTEXT + 1) * alphabet * HIDDEN;
        let weights = (0..len).map(|_| (rng.f32() - 0.5) * 0.2).collect();
        Self { weights, velocity: vec![0.0; len], alphabet }
    }

    /// Returns the sample's cross-entropy loss, and adds that loss's gradient to `gradient`.
    pub fn backpropagate(&self, sample: &Sample, gradient: &mut [f32]) -> f32 {
        let row = |index: usize| index * HIDDEN..(index + 1) * HIDDEN;
        let input_row = |place: usize| row(place * self.alphabet + usize::from(sample.context[place]));
        let output_row = |symbol: usize| row(CONTEXT * self.alphabet + symbol);

        let mut hidden = [0.0; HIDDEN];
        for place in 0..CONTEXT {
            add_scaled(&mut hidden, &self.weights[input_row(place)], 1.0);
        }
        let hidden = hidden.map(f32::tanh);
        let scores = (0..self.alphabet).map(|symbol| dot(&self.weights[output_row(symbol)], &hidden));
        let odds = softmax(scores.collect());

        let mut back = [0.0; HIDDEN];
        for (symbol, odds) in odds.iter().enumerate() {
            let error = odds - f32::from(symbol == usize::from(sample.next));
            add_scaled(&mut gradient[output_row(symbol)], &hidden, error);
            add_scaled(&mut back, &self.weights[output_row(symbol)], error);
        }
        back.iter_mut().zip(hidden).for_each(|(back, hidden)| *back *= 1.0 - hidden * hidden);
        for place in 0..CONTEXT {
            add_scaled(&mut gradient[input_row(place)], &back, 1.0);
        }
        -odds[usize::from(sample.next)].ln()
    }

    /// Takes one step, given the gradient summed over `samples` samples.
    pub fn descend(&mut self, gradient: &[f32], samples: usize) {
        self.velocity.iter_mut().for_each(|velocity| *velocity *= MOMENTUM);
        add_scaled(&mut self.velocity, gradient, 1.0 / samples as f32);
        add_scaled(&mut self.weights, &self.velocity, -LEARNING_RATE);
    }

    /// The weights as little-endian bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.weights.iter().flat_map(|weight| weight.to_le_bytes()).collect()
    }
}

fn add_scaled(to: &mut [f32], from: &[f32], factor: f32) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to += from * factor);
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softmax(mut scores: Vec<f32>) -> Vec<f32> {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - highest).exp());
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
    scores
}
