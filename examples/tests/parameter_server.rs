//! Trains through the parameter server, and compares that with plain descent in one process.
//!
//! Cargo does not promise a test any other binary, so this one also plays the launcher and the ranks.

#[path = "../parameter_server.rs"]
mod parameter_server;

use std::env;
use std::process::{Command, ExitCode};

use oxcl_examples::{Model, Text};

const ROLE: &str = "SERVER_TEST_IS_CHILD";
const TEXT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../LICENSE-APACHE");

fn losses_with(ranks: usize, transport: &str) -> Vec<f32> {
    let own_binary = env::current_exe().unwrap();
    let mut command = Command::new(&own_binary);
    command.args(["run", "-n", &ranks.to_string(), "--"]).arg(&own_binary).args([TEXT, "--steps", "40"]);
    let output =
        command.env(ROLE, "1").env("OXCL_TIMEOUT", "60").env("OXCL_TRANSPORT", transport).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let stdout = String::from_utf8(output.stdout).unwrap();
    stdout.lines().filter_map(|line| line.split_once("loss ")?.1.parse().ok()).collect()
}

fn losses_alone() -> Vec<f32> {
    let text = Text::read(TEXT.as_ref()).unwrap();
    let mut model = Model::new(text.alphabet(), 0);
    let step = |step| {
        let mut gradient = vec![0.0; model.weights.len()];
        let loss: f32 = text.batch(step, 128).map(|sample| model.backpropagate(&sample, &mut gradient)).sum();
        model.descend(&gradient, 128);
        loss / 128.0
    };
    (1..=40)
        .map(step)
        .collect::<Vec<_>>()
        .chunks(20)
        .map(|losses| losses.iter().sum::<f32>() / 20.0)
        .collect()
}

fn workers_learn_what_one_process_learns() {
    let alone = losses_alone();
    assert!(alone[1] < 0.9 * alone[0], "{alone:?}");
    for (ranks, transport) in [(4, "shm"), (3, "tcp")] {
        let losses = losses_with(ranks, transport);
        assert_eq!(losses.len(), alone.len());
        assert!(losses.iter().zip(&alone).all(|(a, b)| (a - b).abs() < 1e-3), "{losses:?}, not {alone:?}");
    }
}

fn main() -> ExitCode {
    if env::var_os(ROLE).is_none() {
        workers_learn_what_one_process_learns();
        println!("test workers_learn_what_one_process_learns ... ok");
        ExitCode::SUCCESS
    } else if env::args().nth(1).as_deref() == Some("run") {
        oxcl_cli::main(env::args_os()).into()
    } else {
        parameter_server::main()
    }
}
