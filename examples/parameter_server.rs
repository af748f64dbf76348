//! A parameter server on a window. Rank 0 keeps the weights, and the other ranks are its workers.
//!
//! A worker gets the weights from the server's part, and puts its gradient there with a signal. The server adds the
//! gradients up, takes a step, and signals that the next weights are out. It never sends or receives anything.
//!
//! ```sh
//! cargo build --release --example parameter_server
//! cargo run --release -- run -n 3 -- target/release/examples/parameter_server
//! ```

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use oxcl::Communicator;
use oxcl::window::{Options, Signal, Until, Window};
use oxcl_examples::{BATCH, Lesson, Model, STEPS_PER_REPORT, Text};

const SERVER: usize = 0;
/// The slot in which a worker learns for which step the server has weights.
const STEP: usize = 0;

/// Trains a character-level model on a text, with one server and at least one worker.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    lesson: Lesson,
}

/// The server's part has a row for each rank. Its own holds the weights; a worker's, a gradient and then a loss.
fn row_length(model: &Model) -> usize {
    model.weights.len() + 1
}

fn serve(window: &Window, ranks: usize, mut model: Model, steps: u64) -> oxcl::Result<()> {
    let (len, mut losses) = (row_length(&model), Vec::new());
    let mut row = vec![0.0f32; len];
    for step in 1..=steps {
        window.write(&model.weights, SERVER * len)?;
        for worker in 1..ranks {
            window.signal(worker, Signal::Store { slot: STEP, value: step })?;
        }

        // A worker signals only after its get, so once all have, the weights can change.
        let mut sum = vec![0.0; len];
        for worker in 1..ranks {
            window.wait(Until::Peer(worker))?;
            window.read(&mut row, worker * len)?;
            sum.iter_mut().zip(&row).for_each(|(sum, value)| *sum += value);
        }
        model.descend(&sum[..len - 1], BATCH);

        losses.push(sum[len - 1] / BATCH as f32);
        if step % STEPS_PER_REPORT == 0 || step == steps {
            println!("step {step:5}  loss {:.4}", losses.iter().sum::<f32>() / losses.len() as f32);
            losses.clear();
        }
    }
    Ok(())
}

fn work(window: &Window, comm: &Communicator, mut model: Model, text: &Text, steps: u64) -> oxcl::Result<()> {
    let (rank, workers, len) = (comm.rank(), comm.world_size() - 1, row_length(&model));
    for step in 1..=steps {
        window.wait(Until::AtLeast { slot: STEP, value: step })?;
        window.get(&mut model.weights, SERVER, SERVER * len)?;

        let mut row = vec![0.0; len];
        for sample in text.batch(step, BATCH).skip(rank - 1).step_by(workers) {
            row[len - 1] += model.backpropagate(&sample, &mut row[..len - 1]);
        }
        window.put_signal(&row, SERVER, rank * len, Signal::Count)?;
    }
    Ok(())
}

fn train(args: &Args) -> Result<(), Box<dyn Error>> {
    let text = Text::read(&args.lesson.text)?;
    let comm = Communicator::from_env()?;
    let (rank, ranks, model) = (comm.rank(), comm.world_size(), Model::new(text.alphabet(), 0));
    if ranks < 2 {
        return Err("a server needs workers: start at least 2 ranks".into());
    }

    // The workers' parts have only signals.
    let rows = if rank == SERVER { ranks } else { 0 };
    let window = comm.allocate_window(rows * row_length(&model) * size_of::<f32>(), &Options::default())?;
    match rank {
        SERVER => serve(&window, ranks, model, args.lesson.steps)?,
        _ => work(&window, &comm, model, &text, args.lesson.steps)?,
    }
    window.free()?;
    Ok(comm.close()?)
}

/// Runs one rank.
pub fn main() -> ExitCode {
    match train(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("parameter_server: {error}");
            ExitCode::FAILURE
        }
    }
}
