//! Trains with a rank that is lost half-way, and compares that with a run that loses none.
//!
//! Cargo does not promise a test any other binary, so this one also plays the launcher and the ranks.

#[path = "../survive.rs"]
mod survive;

use std::env;
use std::process::{Command, ExitCode};

const ROLE: &str = "SURVIVE_TEST_IS_CHILD";
const TEXT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../LICENSE-APACHE");

/// What the ranks printed, and the final loss of each that got to the end.
fn train(ranks: &str, options: &[&str]) -> (String, Vec<f32>) {
    let own_binary = env::current_exe().unwrap();
    let mut command = Command::new(&own_binary);
    command.args(["run", "-n", ranks, "--keep-going", "--"]).arg(&own_binary);
    command.args([TEXT, "--steps", "80"]).args(options).env(ROLE, "1").env("OXCL_TIMEOUT", "60");
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!text.contains("survive: "), "{text}");
    let loss = |line: &str| line.split_once("after 80 steps with loss ")?.1.parse().ok();
    let losses = text.lines().filter_map(loss).collect();
    (text, losses)
}

fn survivors_learn_what_one_rank_learns() {
    let alone = train("1", &[]).1[0];
    for (lost, survivors) in [("0", "[1, 2, 3]"), ("2", "[0, 1, 3]")] {
        let (text, losses) = train("4", &["--lose", lost]);
        assert!(text.contains(&format!("rank {lost} is dead")) && text.contains(survivors), "{text}");
        assert_eq!(losses, [losses[0]; 3], "{text}");
        assert!((losses[0] - alone).abs() < 1e-3, "one rank ends with {alone}\n{text}");
    }
}

fn main() -> ExitCode {
    if env::var_os(ROLE).is_none() {
        survivors_learn_what_one_rank_learns();
        println!("test survivors_learn_what_one_rank_learns ... ok");
        ExitCode::SUCCESS
    } else if env::args().nth(1).as_deref() == Some("run") {
        oxcl_cli::main(env::args_os()).into()
    } else {
        survive::main()
    }
}
