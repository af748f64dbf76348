//! A thread that runs jobs in order, and exists only while they keep coming.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use oxcl_core::lock;

use crate::Result;

const LINGER: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Inbox {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    is_served: bool,
}

#[derive(Default)]
pub(super) struct Helper(Arc<(Mutex<Inbox>, Condvar)>);

impl Helper {
    pub fn give(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut inbox = lock(&self.0.0);
        if !inbox.is_served {
            let this = Self(self.0.clone());
            oxcl_core::spawn("oxcl-helper", move || {
                while let Some(job) = this.next() {
                    _ = catch_unwind(AssertUnwindSafe(job));
                }
            })?;
            inbox.is_served = true;
        }
        inbox.jobs.push_back(Box::new(job));
        drop(inbox);
        self.0.1.notify_one();
        Ok(())
    }

    fn next(&self) -> Option<Box<dyn FnOnce() + Send>> {
        let woken = self.0.1.wait_timeout_while(lock(&self.0.0), LINGER, |inbox| inbox.jobs.is_empty());
        let mut inbox = woken.unwrap_or_else(PoisonError::into_inner).0;
        let job = inbox.jobs.pop_front();
        inbox.is_served = job.is_some();
        job
    }
}
