//! Data-parallel training: each rank takes its share of every batch, and an all-reduce sums the gradients.
//!
//! ```sh
//! cargo build --release --example train
//! cargo run --release -- run -n 2 -- target/release/examples/train
//! ```

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use oxcl::{Communicator, ReduceOp};
use oxcl_examples::{BATCH, Lesson, Model, STEPS_PER_REPORT, Text};

/// Trains a character-level model on a text, with as many ranks as the launcher started.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    lesson: Lesson,
    /// A folder for each rank's final weights
    #[arg(long, value_name = "FOLDER")]
    save: Option<PathBuf>,
}

fn train(args: &Args) -> Result<(), Box<dyn Error>> {
    let text = Text::read(&args.lesson.text)?;
    let comm = Communicator::from_env()?;
    let (rank, ranks) = (comm.rank(), comm.world_size());

    // Each rank draws different weights, and then all take rank 0's.
    let mut model = Model::new(text.alphabet(), rank as u64);
    comm.broadcast(&mut model.weights[..], 0)?;

    let mut gradient = vec![0.0; model.weights.len()];
    let (mut loss, mut last_report) = ([0.0f32], 0);
    for step in 1..=args.lesson.steps {
        gradient.fill(0.0);
        for sample in text.batch(step, BATCH).skip(rank).step_by(ranks) {
            loss[0] += model.backpropagate(&sample, &mut gradient);
        }
        comm.all_reduce(&mut gradient[..], ReduceOp::Sum)?;
        model.descend(&gradient, BATCH);

        if step % STEPS_PER_REPORT == 0 || step == args.lesson.steps {
            comm.all_reduce(&mut loss[..], ReduceOp::Sum)?;
            if rank == 0 {
                println!("step {step:5}  loss {:.4}", loss[0] / (step - last_report) as f32 / BATCH as f32);
            }
            (loss, last_report) = ([0.0], step);
        }
    }

    // Every rank got the same bits from every sum, so the weights never drifted apart.
    let (weights, mut hasher) = (model.to_bytes(), DefaultHasher::new());
    weights.hash(&mut hasher);
    println!("rank {rank} ends with weights that hash to {:016x}", hasher.finish());
    if let Some(folder) = &args.save {
        std::fs::create_dir_all(folder)
            .and_then(|()| std::fs::write(folder.join(format!("rank-{rank}.f32")), weights))
            .map_err(|error| format!("cannot save to {}: {error}", folder.display()))?;
    }
    Ok(())
}

/// Runs one rank.
pub fn main() -> ExitCode {
    match train(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("train: {error}");
            ExitCode::FAILURE
        }
    }
}
