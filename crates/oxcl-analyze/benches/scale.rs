//! Times `oxcl analyze` on made-up dumps of growing jobs, each rank with 512 calls on record and a clock of its own.
//!
//! Arguments are numbers of ranks. `SCALE_KEEP` names a folder that keeps the last dumps.

#[path = "../tests/dumps/made_up.rs"]
mod made_up;

use std::io::sink;
use std::time::Instant;

use oxcl_analyze::{Input, Kind, Options};

fn main() {
    let mut sizes: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    sizes.extend(sizes.is_empty().then_some([512, 1024, 2048, 4096, 8192]).into_iter().flatten());
    let kept = std::env::var_os("SCALE_KEEP");
    let parent = kept.clone().map_or_else(std::env::temp_dir, Into::into);
    println!("    ranks  fault         MB   read, s  verdict, s  text and page, s  all, s  µs per rank");
    for (ranks, kind) in sizes.into_iter().flat_map(|ranks| [(ranks, Kind::Straggler), (ranks, Kind::Stuck)])
    {
        let (victim, folder) = (ranks * 2 / 3, parent.join(format!("oxcl-scale-{}", std::process::id())));
        let mut dumps = made_up::job(1, ranks, 512, (kind == Kind::Straggler).then_some(victim));
        if kind == Kind::Stuck {
            made_up::hang(&mut dumps, victim);
        }
        made_up::skew(&mut dumps);
        _ = std::fs::remove_dir_all(&folder);
        let bytes: u64 =
            made_up::write(&folder, &dumps).iter().map(|file| file.metadata().unwrap().len()).sum();
        drop(dumps);

        let (began, mut input) = (Instant::now(), Input::default());
        input.read(&folder).unwrap();
        let read = began.elapsed().as_secs_f64();
        let report = oxcl_analyze::analyze(&input, &Options::default()).unwrap();
        let judged = began.elapsed().as_secs_f64();
        report.write_text(&mut sink(), false).and_then(|()| report.write_html(&mut sink())).unwrap();
        let all = began.elapsed().as_secs_f64();

        assert_eq!((report.verdict.kind, report.verdict.ranks), (kind, vec![victim]));
        let (fault, megabytes, each) = (format!("{kind:?}"), bytes / 1_000_000, all * 1e6 / ranks as f64);
        println!(
            "{ranks:9}  {fault:9} {megabytes:6} {read:9.2} {:11.2} {:17.2} {all:7.2} {each:12.0}",
            judged - read,
            all - judged
        );
        if kept.is_none() {
            std::fs::remove_dir_all(&folder).unwrap();
        }
    }
}
