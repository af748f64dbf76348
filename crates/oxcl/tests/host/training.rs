//! The training context, in records and errors.

use oxcl::{Call, Communicator, training};
use oxcl_testkit::{Job, Suite};

fn labelled(_: &str) {
    let comm = Communicator::from_env().unwrap();
    comm.barrier().unwrap();
    training::set_job("two\nlines").unwrap();
    training::set_step(0);
    let pending = comm.start(Call::barrier());
    training::set_step(1);
    training::set_field("phase", Some("eval")).unwrap();
    pending.wait().1.unwrap();
    comm.barrier().unwrap();
    let contexts: Vec<_> = comm.recent_calls().iter().map(|record| record.training.to_string()).collect();
    assert_eq!(contexts, ["", r#"job "two\nlines", step 0"#, r#"job "two\nlines", step 1, phase="eval""#]);

    comm.abort("enough");
    let error = comm.barrier().unwrap_err().to_string();
    assert!(error.contains(&contexts[2]), "{error}");

    assert!(
        training::set_field("long", Some(&"x".repeat(1025)))
            .unwrap_err()
            .to_string()
            .contains("limit of 1024")
    );
    assert_eq!((0..100).find(|key| training::set_field(&key.to_string(), Some("")).is_err()), Some(63));
    training::clear();
    assert_eq!(training::current().to_string(), "");
}

pub fn register(suite: &mut Suite) {
    suite.scenario("labelled", labelled);
    suite.test("records_and_errors_carry_the_training_context", || _ = Job::new("labelled", 1).run());
}
