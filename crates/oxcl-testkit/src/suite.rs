//! The `main` of a test binary that starts copies of itself as ranks.

use libtest_mimic::{Arguments, Completion, Trial};

pub(crate) const SCENARIO: &str = "TEST_SCENARIO";
pub(crate) const ARGUMENT: &str = "TEST_ARGUMENT";

/// The scenarios and tests of one binary.
#[derive(Default)]
pub struct Suite {
    trials: Vec<Trial>,
}

impl Suite {
    /// Declares what the ranks of a [`Job`](crate::Job) of this name do. They get the job's argument.
    ///
    /// In such a rank, this runs `rank` and exits.
    pub fn scenario(&mut self, name: &str, rank: impl FnOnce(&str)) {
        if std::env::var(SCENARIO).is_ok_and(|wanted| wanted == name) {
            rank(&std::env::var(ARGUMENT).unwrap_or_default());
            std::process::exit(0);
        }
    }

    /// The variables that make this program a rank of `scenario`, whoever starts it.
    pub fn variables<'a>(scenario: &'a str, argument: &'a str) -> [(&'static str, &'a str); 2] {
        [(SCENARIO, scenario), (ARGUMENT, argument)]
    }

    /// Adds a test, which fails by panicking.
    pub fn test(&mut self, name: impl Into<String>, test: impl FnOnce() + Send + 'static) {
        self.test_if(name, || Ok(()), test);
    }

    /// Adds a test that is skipped, with the reason, unless `possible` says that it can run here.
    pub fn test_if(
        &mut self,
        name: impl Into<String>,
        possible: impl FnOnce() -> Result<(), String> + Send + 'static,
        test: impl FnOnce() + Send + 'static,
    ) {
        self.trials.push(Trial::ignorable_test(name, move || match possible() {
            Ok(()) => {
                test();
                Ok(Completion::Completed)
            }
            Err(reason) => Ok(Completion::ignored_with(reason)),
        }));
    }

    /// Runs the tests that the command line asks for, and exits.
    pub fn run(self) -> ! {
        if let Ok(name) = std::env::var(SCENARIO) {
            panic!("there is no scenario {name:?}");
        }
        libtest_mimic::run(&Arguments::from_args(), self.trials).exit()
    }
}
