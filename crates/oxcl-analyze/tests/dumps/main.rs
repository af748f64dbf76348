//! Verdicts on dumps that are missing, damaged, mixed up or from clocks that differ.

mod asking;
mod made_up;

use std::path::PathBuf;
use std::sync::Arc;

use oxcl_analyze::{Input, Kind, Options, Report, Verdict, analyze};
use oxcl_core::Cause;
use oxcl_trace::dump::{CallState, Dump, Failure, Id, Startup};
use serde_json::Value;

use self::made_up::{SECOND, hang, job, skew, write};

fn input(dumps: impl IntoIterator<Item = Dump>) -> Input {
    let mut input = Input::default();
    dumps.into_iter().for_each(|dump| input.add(dump));
    input
}

fn verdict(dumps: impl IntoIterator<Item = Dump>) -> Verdict {
    analyze(&input(dumps), &Options::default()).unwrap().verdict
}

#[track_caller]
fn expect(dumps: impl IntoIterator<Item = Dump>, kind: Kind, ranks: &[usize]) -> Verdict {
    let verdict = verdict(dumps);
    assert_eq!((verdict.kind, &*verdict.ranks), (kind, ranks), "{verdict:#?}");
    verdict
}

fn hung(id: u64, ranks: usize, absent: usize) -> Vec<Dump> {
    let mut dumps = job(id, ranks, 8, None);
    hang(&mut dumps, absent);
    dumps
}

/// Has the communicator fail, as of the dump.
fn fail(dump: &mut Dump, cause: &Cause) {
    let comm = &mut dump.communicators[0];
    comm.failure = Some(Failure::new(cause, comm.job_size, dump.time, true));
    comm.collectives
        .iter_mut()
        .filter(|call| call.ended.is_none())
        .for_each(|call| call.state = CallState::Failed);
}

fn folder(name: &str) -> PathBuf {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    _ = std::fs::remove_dir_all(&folder);
    folder
}

/// The text, the JSON, the page and the timeline.
fn forms(report: &Report) -> [String; 4] {
    let [mut text, mut json, mut page, mut timeline] = [const { Vec::new() }; 4];
    report.write_text(&mut text, false).and(report.write_json(&mut json)).unwrap();
    report.write_html(&mut page).and(report.write_perfetto(&mut timeline)).unwrap();
    report.flight_recorder().for_each(drop);
    [text, json, page, timeline].map(|bytes| String::from_utf8(bytes).unwrap())
}

#[test]
fn clocks_that_differ_change_neither_the_verdict_nor_the_timeline() {
    let mut healthy = job(1, 32, 64, None);
    skew(&mut healthy);
    expect(healthy, Kind::Healthy, &[]);

    let mut dumps = job(1, 32, 64, Some(21));
    skew(&mut dumps);
    let input = input(dumps);
    let report = analyze(&input, &Options::default()).unwrap();
    assert_eq!((report.verdict.kind, &*report.verdict.ranks), (Kind::Straggler, &[21][..]));
    // It came 4 ms late to each of the 63 calls after the first.
    assert!((report.verdict.cost_seconds.unwrap() - 0.252).abs() < 0.005, "{:?}", report.verdict);
    let timeline: Value = serde_json::from_str(&forms(&report)[3]).unwrap();
    let events =
        timeline["traceEvents"].as_array().unwrap().iter().filter(|event| event["args"]["seq"] == 40);
    let ends: Vec<_> =
        events.map(|event| event["ts"].as_f64().unwrap() + event["dur"].as_f64().unwrap()).collect();
    assert!(ends.len() == 32 && ends.iter().all(|end| (end - ends[0]).abs() < 50.0), "{ends:?}");
}

#[test]
fn a_missing_dump_accuses_nobody_unless_nothing_else_explains_the_wait() {
    let without = |dumps: Vec<Dump>, rank| dumps.into_iter().filter(move |dump| dump.rank != rank);
    assert_eq!(expect(without(job(1, 16, 8, None), 3), Kind::Healthy, &[]).notes, ["No dump from rank 3"]);
    expect(without(hung(1, 16, 9), 3), Kind::Stuck, &[9]);
    assert_eq!(expect(without(hung(1, 16, 9), 9), Kind::Unknown, &[9]).hosts, ["node-001"]);
}

#[test]
fn an_old_dump_is_not_taken_for_a_stuck_rank() {
    let mut dumps = hung(1, 4, 2);
    dumps[1] = job(1, 4, 3, None).swap_remove(1);
    expect(dumps, Kind::Stuck, &[2]);
}

#[test]
fn a_dump_cut_anywhere_accuses_nobody_wrongly() {
    let folder = folder("cut");
    let files = write(&folder, &hung(1, 4, 2));
    let whole = std::fs::read(&files[1]).unwrap();
    let mut mended = 0;
    for length in (0..whole.len()).step_by(7) {
        std::fs::write(&files[1], &whole[..length]).unwrap();
        let mut input = Input::default();
        input.read(&folder).unwrap();
        let verdict = analyze(&input, &Options::default()).unwrap().verdict;
        assert_eq!((verdict.kind, &*verdict.ranks), (Kind::Stuck, &[2][..]), "{length}: {verdict:#?}");
        let noted = |words| verdict.notes.iter().any(|note| note.starts_with(words));
        assert!(noted("Only part of a dump from rank 1") || noted("Could not use 1 file"), "{verdict:#?}");
        mended += usize::from(noted("Only part"));
    }
    assert!(mended > whole.len() / 14);
}

#[test]
fn the_newest_job_is_judged_unless_another_is_named() {
    // The newer attempt lacks a dump, which the older must not fill in.
    let dumps = || hung(1, 4, 1).into_iter().chain(hung(2, 4, 3).into_iter().filter(|dump| dump.rank != 1));
    assert!(expect(dumps(), Kind::Stuck, &[3]).notes[1].contains("0100000000000000 (4 ranks, 60 min older)"));
    let (input, named) =
        (input(dumps()), |id: &str| Options { job: Some(id.to_owned()), ..Options::default() });
    assert_eq!(analyze(&input, &named("01")).unwrap().verdict.ranks, [1]);
    assert!(analyze(&input, &named("ff")).err().unwrap().to_string().contains("the jobs are 02"));
}

#[test]
fn a_restart_that_lacks_a_rank_is_told_from_the_run_before() {
    let waiting = job(2, 4, 0, None).into_iter().filter(|dump| dump.rank != 2).map(|mut dump| {
        let mut startup = Startup::default();
        (startup.rank, startup.world_size, startup.began) = (dump.rank, 4, dump.started);
        (dump.communicators, dump.startups, dump.time) =
            (Vec::new(), vec![startup], dump.started + 11 * SECOND);
        dump
    });
    expect(job(1, 4, 8, None).into_iter().chain(waiting), Kind::NeverJoined, &[2]);
}

#[test]
fn killing_a_hung_job_does_not_blame_the_first_to_die() {
    let mut dumps = hung(1, 4, 2);
    dumps[1..].iter_mut().for_each(|dump| fail(dump, &Cause::Dead { ranks: vec![0] }));
    expect(dumps, Kind::Stuck, &[2]);
}

#[test]
fn a_call_that_all_have_entered_blames_no_rank_for_being_late() {
    expect(hung(1, 4, usize::MAX), Kind::Stalled, &[]);
}

#[test]
fn a_mismatch_that_no_rank_has_noticed_is_found() {
    let mut dumps = job(1, 4, 8, None);
    Arc::make_mut(&mut dumps[3].communicators[0].collectives[5].shape).dtype = "i32".to_owned();
    assert!(
        expect(dumps, Kind::Mismatch, &[3]).evidence[1]
            .starts_with("Rank 3 called all-reduce #5 (16384 x i32")
    );
}

#[test]
fn ranks_of_a_group_with_its_own_start_up_get_the_numbers_of_the_job() {
    let mut dumps = job(1, 4, 8, None);
    for (dump, mut inner) in dumps[2..].iter_mut().zip(hung(1, 2, 1)) {
        let mut comm = inner.communicators.remove(0);
        (comm.id, comm.job, dump.time) = (Id(7), Id(7), inner.time);
        dump.communicators.push(comm);
    }
    assert_eq!(expect(dumps, Kind::Stuck, &[3]).waits[0].ranks, [2]);
}

#[test]
fn names_stay_text_and_a_large_job_fits_a_screen() {
    let mut dumps = hung(1, 512, 300);
    for dump in &mut dumps {
        dump.host += "\x1b[2J\n\u{202e}";
        dump.communicators[0].name = "</script><!--".to_owned();
    }
    let [text, json, page, _] = forms(&analyze(&input(dumps), &Options::default()).unwrap());
    assert!(text.starts_with("Rank 300 on node-037\\u{1b}[2J\\n\\u{202e} is stuck"), "{text}");
    assert!(text.lines().count() < 20 && text.lines().all(|line| line.len() < 160), "{text}");
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["hosts"][0], "node-037\x1b[2J\n\u{202e}");
    assert_eq!((page.matches("</script>").count(), page.matches("<!--").count()), (2, 0));
}

#[test]
fn a_dump_with_impossible_numbers_is_set_aside() {
    let edits: [fn(&mut Dump); 3] = [
        |dump| dump.world_size = 1 << 40,
        |dump| dump.communicators[0].job_size = 1 << 20,
        |dump| dump.rank = 5000,
    ];
    for edit in edits {
        let mut dumps = hung(1, 4, 2);
        edit(&mut dumps[1]);
        let notes = expect(dumps, Kind::Stuck, &[2]).notes;
        assert!(notes[0] == "No dump from rank 1" && notes[1].starts_with("Could not use"), "{notes:?}");
    }
}

#[test]
fn a_small_dump_cannot_ask_for_gigabytes() {
    let mut dump = job(1, 2, 0, None).remove(0);
    let mut comm = dump.communicators.remove(0);
    (comm.job_size, comm.members) = (1 << 18, (0..1 << 18).collect());
    for id in 1..=1000 {
        comm.id = Id(id);
        dump.communicators.push(comm.clone());
    }
    let error = analyze(&input([dump]), &Options::default()).err().unwrap().to_string();
    assert!(error.contains("262144000 members in all"), "{error}");
}

#[test]
fn names_stay_text_in_errors() {
    let mut dump = job(1, 2, 0, None).remove(0);
    (dump.host, dump.rank) = ("\x1b[2J".to_owned(), 9);
    let error = analyze(&input([dump]), &Options::default()).err().unwrap().to_string();
    assert!(error.contains("on \\u{1b}[2J: a job of 2 ranks has no rank 9"), "{error:?}");
}

#[test]
fn no_number_in_a_dump_causes_a_panic() {
    fn numbers(value: &mut Value) -> Vec<&mut Value> {
        match value {
            Value::Number(_) => vec![value],
            Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
            Value::Object(fields) => fields.values_mut().flat_map(numbers).collect(),
            _ => Vec::new(),
        }
    }
    let (mut random, mut judged) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..400 {
        let mut dumps = if round % 4 == 0 { job(1, 3, 8, Some(1)) } else { hung(1, 3, 1) };
        let late = Cause::Late { ranks: vec![1], waited: Default::default() };
        let call = oxcl_core::Signature::new(oxcl_core::CallKind::Barrier, oxcl_core::DataType::U8, 0);
        let causes = [None, None, Some(late), Some(Cause::mismatch([(0, call), (2, call)]))];
        causes[round % 4].iter().for_each(|cause| dumps.iter_mut().for_each(|dump| fail(dump, cause)));
        let damaged = dumps.iter().filter_map(|dump| {
            let mut value: Value = serde_json::from_str(&dump.to_json()).unwrap();
            for number in numbers(&mut value).into_iter().filter(|_| random.u8(..40) == 0).collect::<Vec<_>>()
            {
                *number = [0, 1, 5, i64::MAX as u64, u64::MAX][random.usize(..5)].into();
            }
            Dump::from_json(value.to_string().as_bytes()).ok()
        });
        judged +=
            usize::from(analyze(&input(damaged), &Options::default()).map(|report| forms(&report)).is_ok());
    }
    assert!(judged > 200, "{judged}");
}
