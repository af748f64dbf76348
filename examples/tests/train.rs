//! Trains with one process and with several, and compares them.
//!
//! Cargo does not promise a test any other binary, so this one also plays the launcher and the ranks.

#[path = "../train.rs"]
mod train;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

const ROLE: &str = "TRAIN_TEST_IS_CHILD";
/// A text that never changes, so that the losses do not.
const TEXT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../LICENSE-APACHE");

struct Training {
    losses: Vec<f32>,
    /// Each rank's final weights.
    weights: Vec<Vec<u8>>,
}

fn train_with(ranks: usize) -> Training {
    let own_binary = env::current_exe().unwrap();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("train-{}-{ranks}", std::process::id()));
    let mut command = Command::new(&own_binary);
    command
        .args(["run", "-n", &ranks.to_string(), "--"])
        .arg(&own_binary)
        .args([TEXT, "--steps", "100", "--save"]);
    let output = command.arg(&folder).env(ROLE, "1").env("OXCL_TIMEOUT", "60").output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let stdout = String::from_utf8(output.stdout).unwrap();
    let losses = stdout.lines().filter_map(|line| line.split_once("loss ")?.1.parse().ok()).collect();
    let weights = (0..ranks).map(|rank| fs::read(folder.join(format!("rank-{rank}.f32"))).unwrap()).collect();
    fs::remove_dir_all(folder).unwrap();
    Training { losses, weights }
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

fn ranks_learn_what_one_rank_learns() {
    let alone = train_with(1);
    for ranks in [2, 3] {
        let Training { losses, weights } = train_with(ranks);
        assert_eq!(losses.len(), 5);
        assert!(losses.is_sorted_by(|before, after| before > after), "{losses:?}");
        assert!(losses[4] < 0.75 * losses[0], "{losses:?}");

        assert!(weights.iter().all(|each| *each == weights[0]), "the {ranks} ranks' weights differ");

        assert_eq!(weights[0].len(), alone.weights[0].len());
        for (together, alone) in floats(&weights[0]).zip(floats(&alone.weights[0])) {
            assert!((together - alone).abs() < 1e-4, "{ranks} ranks learnt {together}, and one {alone}");
        }
    }
}

fn main() -> ExitCode {
    if env::var_os(ROLE).is_none() {
        ranks_learn_what_one_rank_learns();
        println!("test ranks_learn_what_one_rank_learns ... ok");
        ExitCode::SUCCESS
    } else if env::args().nth(1).as_deref() == Some("run") {
        oxcl_cli::main(env::args_os()).into()
    } else {
        train::main()
    }
}
