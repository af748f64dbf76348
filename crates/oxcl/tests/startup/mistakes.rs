//! Jobs that were started wrongly: every rank must hear who is at fault, long before its timeout.

use oxcl::store::{Store, StoreOptions, TcpStore};
use oxcl_core::settings::{Config, Hints};
use oxcl_store::{JoinRequest, Launch};

use crate::*;

pub fn register(suite: &mut Suite) {
    suite.scenario("other_release", other_release);
    suite.scenario("two_at_once", two_at_once);
    tests!(suite;
        a_duplicate_rank_takes_the_place_of_another,
        a_duplicate_rank_0,
        world_sizes_differ,
        a_surplus_rank_comes_first,
        a_surplus_rank_comes_last,
        a_second_program_is_no_surplus_rank,
        settings_differ,
        a_setting_does_not_parse,
        versions_differ,
        a_timeout_lists_who_is_missing,
        a_busy_port_is_named,
        communicators_made_at_once_need_names,
    );
}

fn outcome(claims: &[(usize, usize)]) -> Vec<Finished> {
    by_hand("sum", &own_address(), claims).spawn().wait()
}

fn a_duplicate_rank_takes_the_place_of_another() {
    assert_refused(
        &outcome(&[(0, 3), (1, 3), (1, 3)]),
        &["blames [1]", "duplicate rank 1", "rank 2 is missing"],
    );
}

fn a_duplicate_rank_0() {
    assert_refused(&outcome(&[(0, 3), (0, 3), (2, 3)]), &["blames [0]", "duplicate rank 0"]);
    let under_a_launcher = Job::new("sum", 3).env_by_rank("RANK", |at| at / 2).deadline(BEFORE_TIMEOUT);
    assert_refused(&under_a_launcher.spawn().wait(), &["blames [0]", "duplicate rank 0"]);
}

fn world_sizes_differ() {
    assert_refused(&outcome(&[(0, 3), (1, 2), (2, 3)]), &["blames [1]", "3 on ranks 0, 2; 2 on rank 1"]);
    assert_refused(&outcome(&[(0, 3), (1, 3), (2, 4)]), &["blames [2]", "3 on ranks 0, 1; 4 on rank 2"]);
}

/// The ranks of a whole group, one more, and what is wrong with that one.
type Surplus = (&'static [(usize, usize)], (usize, usize), &'static str);
const SURPLUS: [Surplus; 2] =
    [(&[(0, 3), (1, 3), (2, 3)], (1, 3), "duplicate rank 1"), (&[(0, 2), (1, 2)], (2, 3), "WORLD_SIZE")];

fn a_surplus_rank_comes_first() {
    for (group, extra, fault) in SURPLUS {
        let address = own_address();
        let early = by_hand("sum", &address, &[group[0], extra]).spawn();
        let store =
            TcpStore::connect(&format!("{}:{}", address.0, address.1), StoreOptions::default()).unwrap();
        // A ticket each for rank 0, the knock and the application.
        store.get("oxcl/join/3/note", BEFORE_TIMEOUT).unwrap();
        let mut ranks = by_hand("sum", &address, &group[1..]).spawn().wait();
        ranks.extend(early.wait());
        assert_refused(&ranks, &[&format!("blames [{}]", extra.0), fault]);
    }
}

fn a_surplus_rank_comes_last() {
    for (group, extra, fault) in SURPLUS {
        let address = own_address();
        let mut running = by_hand("sum", &address, group).argument("stay").spawn();
        (0..group.len()).for_each(|rank| running.expect(rank, "is right"));
        let blame = format!("blames [{}]", extra.0);
        assert_refused(
            &by_hand("sum", &address, &[extra]).spawn().wait(),
            &[&blame, fault, "already running"],
        );
    }
}

/// Each rank of a script runs one program and then another, and rank 0 is slow to finish the first.
fn a_second_program_is_no_surplus_rank() {
    let address = own_address();
    let rank = |rank| by_hand("sum", &address, &[(rank, 2)]);
    let slow = rank(0).argument("stay").spawn();
    let mut first = rank(1).argument("stay").spawn();
    first.expect(0, "is right");
    drop(first);
    let mut second = rank(1).spawn();
    std::thread::sleep(Duration::from_secs(1));
    drop(slow);
    rank(0).run();
    second.expect(0, "is right");
}

fn one_differs(odd_rank: usize, variable: &str, value: &str) -> Vec<Finished> {
    let job = by_hand("sum", &own_address(), &[(0, 3), (1, 3), (2, 3)]);
    job.env_by_rank(variable, |rank| if rank == odd_rank { value } else { "" }).spawn().wait()
}

fn settings_differ() {
    let sides = r#"OXCL_TRANSPORT: "auto" on ranks 0, 1; "tcp" on rank 2"#;
    assert_refused(&one_differs(2, "OXCL_TRANSPORT", "tcp"), &["blames [2]", sides]);
    assert_refused(&one_differs(0, "OXCL_ALGORITHM", "ring"), &["blames [0]", "OXCL_ALGORITHM"]);
}

fn a_setting_does_not_parse() {
    for (odd_rank, variable) in [(0, "OXCL_TRANSPORT"), (2, "OXCL_TIMEOUT")] {
        let mut ranks = one_differs(odd_rank, variable, "soon");
        assert_refused(&ranks, &[&format!("{variable}=\"soon\"")]);
        ranks.remove(odd_rank);
        assert_refused(&ranks, &[&format!("blames [{odd_rank}]")]);
    }
}

/// Applies as a later release would.
fn other_release(_: &str) {
    or_exit(|| {
        let (launch, config) = (Launch::from_env()?, Config::capture(&Hints::default())?);
        let shared = config.shared().map(|(name, value, text)| (name.to_owned(), value, text.to_owned()));
        let version = ("the version of oxcl".into(), "99.0.0".into(), "99.0.0".into());
        let request = JoinRequest {
            rank: launch.rank,
            world_size: launch.world_size,
            card: Ok(b"a card of another form".into()),
            agreed: shared.chain([version]).collect(),
            secret: None,
            timeout: BEFORE_TIMEOUT,
            name: None,
            fixed_ranks: false,
        };
        oxcl_store::join(&*launch.open_store(None, BEFORE_TIMEOUT)?.store, &request).map(drop)
    });
}

fn versions_differ() {
    let address = own_address();
    let _other = by_hand("other_release", &address, &[(1, 3)]).spawn();
    let ranks = by_hand("sum", &address, &[(0, 3), (2, 3)]).spawn().wait();
    assert_refused(&ranks, &["blames [1]", "version", oxcl::VERSION, "\"99.0.0\" on rank 1"]);
}

fn a_timeout_lists_who_is_missing() {
    let job = by_hand("sum", &own_address(), &[(0, 5), (1, 5), (3, 5)]);
    let ranks = job.env_by_rank("OXCL_TIMEOUT", |at| [120, 120, 3][at]).spawn().wait();
    assert_refused(&ranks, &["blames [2, 4]", "ranks 2, 4 are missing"]);
}

fn a_busy_port_is_named() {
    let address = own_address();
    let in_use = format!("port {} is in use", address.1);
    let other_program = TcpListener::bind((&*address.0, address.1)).unwrap();
    assert_refused(&by_hand("sum", &address, &[(0, 2)]).spawn().wait(), &[&in_use]);
    drop(other_program);

    let mut other_job = by_hand("sum", &address, &[(0, 2), (1, 2)]).argument("stay").spawn();
    (0..2).for_each(|rank| other_job.expect(rank, "is right"));
    let ranks = by_hand("sum", &address, &[(0, 2), (1, 2)]).spawn().wait();
    assert_refused(&ranks[..1], &[&in_use]);
    assert_refused(&ranks[1..], &["already running"]);
}

/// Starts two communicators, in an order that depends on the rank, and then waits for both.
fn two_at_once(named: &str) {
    let rank: u32 = std::env::var("RANK").unwrap().parse().unwrap();
    let start = |salt: u32| match named {
        "named" => Communicator::builder().name(format!("group {salt}")).start(),
        _ => Communicator::builder().start(),
    };
    or_exit(|| {
        let order = [rank % 2, 1 - rank % 2];
        let mut both = order.map(|salt| (salt, start(salt)));
        both.sort_by_key(|(salt, _)| *salt);
        both.into_iter().try_for_each(|(salt, started)| check_sums(&started?.wait()?, 1000, salt * 100))
    });
}

fn communicators_made_at_once_need_names() {
    by_hand("two_at_once", &own_address(), &[(0, 3), (1, 3), (2, 3)]).argument("named").run();
    let address = own_address();
    let _leader = by_hand("sum", &address, &[(0, 3)]).spawn();
    assert_refused(&by_hand("two_at_once", &address, &[(1, 3)]).spawn().wait(), &["Builder::name"]);
}
