//! Training that loses a rank, shrinks to the survivors, and goes on without losing a step.
//!
//! ```sh
//! cargo build --release --example survive
//! cargo run --release -- run -n 4 --keep-going -- target/release/examples/survive --lose 2
//! ```
//!
//! Or leave out `--lose`, and kill any rank yourself.

use std::process::ExitCode;

use clap::Parser;
use oxcl::{Communicator, Error, ReduceOp};
use oxcl_examples::{BATCH, Lesson, Model, STEPS_PER_REPORT, Text};

/// Trains a character-level model on a text, with whichever ranks are left.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    lesson: Lesson,
    /// A rank that ends half-way
    #[arg(long, value_name = "RANK")]
    lose: Option<usize>,
}

struct Trainer {
    text: Text,
    model: Model,
    steps_done: u64,
    /// The last step's gradient and then its loss, summed over all ranks.
    sums: Vec<f32>,
}

impl Trainer {
    /// A failed call spoils its output, so nothing is kept until it has succeeded.
    fn step(&mut self, comm: &Communicator) -> oxcl::Result<()> {
        let mut sums = vec![0.0; self.sums.len()];
        let (loss, gradient) = sums.split_last_mut().expect("the loss is there");
        for sample in self.text.batch(self.steps_done + 1, BATCH).skip(comm.rank()).step_by(comm.world_size())
        {
            *loss += self.model.backpropagate(&sample, gradient);
        }
        comm.all_reduce(&mut sums[..], ReduceOp::Sum)?;
        self.apply(sums);
        if comm.rank() == 0 && self.steps_done.is_multiple_of(STEPS_PER_REPORT) {
            println!("step {:5}  ranks {}  loss {:.4}", self.steps_done, comm.world_size(), self.loss());
        }
        Ok(())
    }

    fn apply(&mut self, sums: Vec<f32>) {
        self.model.descend(&sums[..sums.len() - 1], BATCH);
        (self.sums, self.steps_done) = (sums, self.steps_done + 1);
    }

    fn loss(&self) -> f32 {
        self.sums[self.sums.len() - 1] / BATCH as f32
    }

    /// A call can succeed on some ranks and fail on others, which leaves those one step behind.
    fn catch_up(&mut self, comm: &Communicator) -> oxcl::Result<()> {
        let mut done = vec![0; comm.world_size()];
        comm.all_gather(&[self.steps_done], &mut done[..])?;
        let leader = (0..done.len()).max_by_key(|&rank| done[rank]).unwrap_or(0);
        let mut sums = self.sums.clone();
        comm.broadcast(&mut sums[..], leader)?;
        if self.steps_done < done[leader] {
            self.apply(sums);
        }
        Ok(())
    }

    fn run(&mut self, comm: &Communicator, steps: u64) -> oxcl::Result<()> {
        self.catch_up(comm)?;
        (self.steps_done..steps).try_for_each(|_| self.step(comm))
    }
}

fn train(args: &Args) -> Result<(), Box<dyn std::error::Error>> {
    let text = Text::read(&args.lesson.text)?;
    let model = Model::new(text.alphabet(), 0);
    let mut trainer = Trainer { sums: vec![0.0; model.weights.len() + 1], text, model, steps_done: 0 };
    let mut comm = Communicator::from_env()?;
    let first_rank = comm.rank();
    if args.lose == Some(first_rank) {
        trainer.run(&comm, args.lesson.steps / 2)?;
        std::process::exit(1);
    }

    while let Err(error) = trainer.run(&comm, args.lesson.steps) {
        let Error::Fault(fault) = &error else { return Err(error.into()) };
        // Going on is right when a rank is lost. After a mismatch, the program itself is wrong.
        if matches!(fault.cause, oxcl::Cause::Mismatch { .. }) {
            return Err(error.into());
        }
        comm = comm.shrink()?;
        if comm.rank() == 0 {
            println!("{fault}\ngoing on with ranks {:?}", comm.former_ranks().unwrap_or_default());
        }
    }
    println!("rank {first_rank} ends after {} steps with loss {}", trainer.steps_done, trainer.loss());
    Ok(comm.close()?)
}

/// Runs one rank.
pub fn main() -> ExitCode {
    match train(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("survive: {error}");
            ExitCode::FAILURE
        }
    }
}
