//! `oxcl run`, with shell scripts as ranks.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use crate::{DEADLINE, Job, fails, oxcl, succeeds};

fn script(flags: &str, script: &str) -> Command {
    let mut command = oxcl(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

impl Job {
    fn lines(&self, count: usize) -> Vec<String> {
        sorted((0..count).map(|_| self.stdout.recv_timeout(DEADLINE).unwrap()).collect())
    }

    fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.launcher.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

#[test]
fn ranks_get_torchruns_variables_and_their_arguments_untouched() {
    let print = r#"echo "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $TORCHELASTIC_USE_AGENT_STORE $1 $2""#;
    let ended = succeeds(script("-n 2", print).args(["sh", "--pin", "a  $b *"]).env("RANK", "9"));
    let line = |rank| format!("{rank} {rank} 2 2 127.0.0.1 True --pin a  $b *");
    assert_eq!(sorted(ended.stdout), [line(0), line(1)]);
    assert_eq!(ended.stderr, "");
}

#[test]
fn a_client_that_ignores_the_secret_is_explained_once() {
    // PyTorch's greeting, and a request for the number of keys.
    const REQUESTS: [u8; 6] = [0, 0xCE, 0xF7, 0x85, 0x3C, 7];
    let mut job = Job::start(script("-n 1", "echo $MASTER_PORT; cat").env("OXCL_SECRET", "s"));
    let address = format!("127.0.0.1:{}", job.lines(1)[0]);
    for _ in 0..2 {
        let mut client = TcpStream::connect(&address).unwrap();
        client.set_read_timeout(Some(DEADLINE)).and_then(|()| client.write_all(&REQUESTS)).unwrap();
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    }
    drop(job.launcher.stdin.take());
    let ended = job.finish();
    assert_eq!((ended.code, ended.stderr.matches("with torchrun").count()), (Some(0), 1), "{ended:?}");
}

#[test]
fn a_missing_program_is_named() {
    fails(&mut oxcl("run -n 2 -- ./no-such-program"), 127, "\"./no-such-program\" as rank 0");
}

#[test]
fn the_first_failure_is_named_and_the_rest_are_ended() {
    let ended =
        fails(&mut script("-n 3 --grace 0", "[ $RANK = 1 ] && exit 7; sleep 600"), 7, "ending ranks 0");
    assert!(ended.stderr.ends_with("rank 1 failed first: it exited with code 7"), "{ended:?}");
}

#[test]
fn survivors_have_time_to_report_and_do_not_take_the_blame() {
    let mut job = Job::start(&mut script(
        "-n 2 --grace 600",
        "[ $RANK = 1 ] && kill -KILL $$; read it; echo $it; exit 1",
    ));
    assert_eq!(job.stderr.recv_timeout(DEADLINE).unwrap(), "oxcl: rank 1 was killed by SIGKILL");
    writeln!(job.launcher.stdin.as_mut().unwrap(), "my report").unwrap();
    let ended = job.finish();
    assert_eq!((ended.code, &ended.stdout[..]), (Some(137), &["my report".to_owned()][..]));
    assert!(ended.stderr.ends_with("rank 1 failed first: it was killed by SIGKILL"), "{ended:?}");
}

#[test]
fn a_stopped_rank_is_killed() {
    let ranks = "[ $RANK = 0 ] && { read go; exit 1; }; trap '' TERM; echo ready; kill -STOP $$";
    let mut job = Job::start(&mut script("-n 2 --grace 0.1", ranks));
    job.lines(1);
    drop(job.launcher.stdin.take());
    let ended = job.finish();
    assert!(ended.code == Some(1) && ended.stderr.contains("killing rank 1"), "{ended:?}");
}

#[test]
fn keep_going_outlasts_the_grace() {
    let ranks = "[ $RANK = 0 ] && exit 3; sleep 4; echo done";
    assert_eq!(fails(&mut script("-n 2 --keep-going", ranks), 3, "rank 0 failed first").stdout, ["done"]);
}

#[test]
fn signals_reach_every_rank() {
    let ranks = "trap 'echo poked $RANK' USR1; trap 'echo saved $RANK; exit 0' TERM; echo ready; while :; do sleep 0.1; done";
    let job = Job::start(&mut script("-n 2", ranks));
    job.lines(2);
    job.signal("USR1");
    assert_eq!(job.lines(2), ["poked 0", "poked 1"]);
    job.signal("TERM");
    let ended = job.finish();
    assert_eq!((ended.code, sorted(ended.stdout)), (Some(0), vec!["saved 0".into(), "saved 1".into()]));
}

#[test]
fn a_second_signal_kills() {
    let job = Job::start(&mut script("-n 2", "trap 'echo no' TERM; echo ready; while :; do sleep 0.1; done"));
    for _ in 0..2 {
        job.lines(2);
        job.signal("TERM");
    }
    let ended = job.finish();
    assert!(ended.code == Some(143) && ended.stderr.ends_with("the job was ended by SIGTERM"), "{ended:?}");
}

#[test]
fn nothing_outlives_the_launcher() {
    succeeds(&mut script("-n 2", "sleep 600 &"));

    let mut job = Job::start(&mut script("-n 3", "sleep 600 & echo ready; wait"));
    job.lines(3);
    job.launcher.kill().unwrap();
    assert_eq!(job.finish().code, None);
}

#[test]
#[cfg(target_os = "linux")]
fn pinned_ranks_take_the_allowed_cores_in_turn() {
    let cores = |flags| {
        sorted(succeeds(&mut script(flags, "echo $RANK $(grep Cpus_allowed_list /proc/self/status)")).stdout)
    };
    let all = cores("-n 1").remove(0);
    let ranges = all
        .rsplit(' ')
        .next()
        .unwrap()
        .split(',')
        .map(|range| range.split_once('-').unwrap_or((range, range)));
    let allowed = ranges.flat_map(|(first, last)| first.parse::<usize>().unwrap()..=last.parse().unwrap());
    let expected: Vec<_> =
        (0..3).zip(allowed.cycle()).map(|(rank, core)| format!("{rank} Cpus_allowed_list: {core}")).collect();
    assert_eq!(cores("-n 3 --pin"), expected);
}

#[cfg(target_os = "linux")]
mod nccl {
    use std::fs;
    use std::path::{Path, PathBuf};

    use super::*;

    /// A new folder with a library that has only `symbol`.
    fn library(folder: &str, symbol: &str) -> PathBuf {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(folder);
        _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("library.c"), format!("void {symbol}(void) {{}}")).unwrap();
        let mut compiler = Command::new("cc");
        compiler.current_dir(&folder).args(["-shared", "-fPIC", "library.c", "-o", "libnccl.so"]);
        assert!(compiler.status().unwrap().success());
        folder.canonicalize().unwrap().join("libnccl.so")
    }

    #[test]
    fn the_stand_in_is_preloaded_with_or_without_ranks() {
        let library = library("named-stand-in", "oxclStandIn");
        let run = |flags| {
            let mut command = script(flags, r#"echo "[$RANK] $LD_PRELOAD""#);
            command.current_dir(library.parent().unwrap()).env("OXCL_STAND_IN_LIBRARY", "libnccl.so");
            sorted(succeeds(command.env("LD_PRELOAD", "libm.so.6")).stdout)
        };
        let line = |rank| format!("[{rank}] {}:libm.so.6", library.display());
        assert_eq!(run("--nccl"), [line("")]);
        assert_eq!(run("--nccl -n 2"), [line("0"), line("1")]);
        fails(oxcl("run --nccl -- ./nothing").env("OXCL_STAND_IN_LIBRARY", &library), 127, "\"./nothing\"");
        fails(&mut oxcl("run --nccl --pin -- true"), 2, "--ranks");
    }

    #[test]
    fn it_is_found_beside_the_command() {
        let library = library("stand-in-beside", "oxclStandIn");
        let program = library.with_file_name("oxcl");
        fs::hard_link(env!("CARGO_BIN_EXE_oxcl"), &program).unwrap();
        let mut command = Command::new(program);
        command.args(["run", "--nccl", "--", "sh", "-c", "echo $LD_PRELOAD"]).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap());
        assert_eq!(succeeds(&mut command).stdout, [library.to_str().unwrap()]);
        fs::remove_file(library).unwrap();
        fails(&mut command, 1, "install the wheel, or run `cargo build");
    }

    #[test]
    fn a_library_that_the_loader_would_skip_is_refused() {
        for (library, why) in [
            (library("not-the-stand-in", "ncclGetVersion"), "is some other library"),
            (library("stand in", "oxclStandIn"), "LD_PRELOAD cannot take the space"),
            ("/nowhere/libnccl.so.2".into(), "/nowhere/libnccl.so.2: cannot open"),
        ] {
            fails(oxcl("run --nccl -- true").env("OXCL_STAND_IN_LIBRARY", library), 1, why);
        }
    }
}
