//! Accepts one connection without blocking, even where the plugin's own `accept` does.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use oxcl_cuda::Device;

use super::comm::{Comm, Listener};
use super::load::Nic;
use crate::LinkError;

const RETRY: Duration = Duration::from_micros(200);

pub(super) struct Acceptor {
    /// Until a thread takes it.
    listener: Option<Listener>,
    may_block: bool,
    /// That thread's answer.
    answer: Option<Receiver<Result<Comm, LinkError>>>,
    /// The thread tries for as long as this lasts.
    wanted: Arc<()>,
}

impl Acceptor {
    pub fn new(nic: Nic, listener: Listener) -> Self {
        let may_block = nic.net.functions.may_block_in_accept();
        Self { listener: Some(listener), may_block, answer: None, wanted: Arc::default() }
    }

    pub fn accept(&mut self) -> Result<Option<Comm>, LinkError> {
        if let Some(listener) = self.listener.take_if(|_| self.may_block) {
            self.accept_aside(listener)?;
        }
        match &mut self.listener {
            Some(listener) => listener.accept(),
            None => self.answer.as_ref().and_then(|answer| answer.try_recv().ok()).transpose(),
        }
    }

    /// One thread makes all of a rank's links. If it blocked, a circle of ranks could wait for each other, and a
    /// dead peer would hold it for ever. So another does, which may be left behind.
    fn accept_aside(&mut self, mut listener: Listener) -> Result<(), LinkError> {
        let (sender, answer) = mpsc::channel();
        let (is_wanted, gpu) = (Arc::downgrade(&self.wanted), Device::in_use().ok().flatten());
        oxcl_core::spawn("oxcl-accept", move || {
            let _current = gpu.map(Device::enter);
            while is_wanted.strong_count() > 0 {
                match listener.accept().transpose() {
                    Some(outcome) => return drop(sender.send(outcome)),
                    None => std::thread::sleep(RETRY),
                }
            }
        })?;
        self.answer = Some(answer);
        Ok(())
    }
}
