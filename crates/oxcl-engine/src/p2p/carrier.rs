//! Lets another library move the bytes of a large message, once its send and receive have been matched here.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use oxcl_core::Backend;
use oxcl_transport::Doorbell;

use super::Transfer;

/// A library that moves messages between the host memory of two ranks.
pub trait Carrier: Send + Sync {
    /// Which backend it is.
    fn name(&self) -> Backend;

    /// Starts one end of the pair's message `number`, without waiting. If that fails, so does the communicator.
    ///
    /// It must drop `receipt` soon after the communicator has failed, whatever the peer does.
    ///
    /// # Safety
    /// `transfer` names its peer, and its buffer is host memory that is the carrier's until `receipt` is gone.
    unsafe fn carry(&self, transfer: &Transfer, number: u64, receipt: Receipt);
}

/// Says that a carrier may still touch a buffer.
pub struct Receipt {
    arrived: Sender<()>,
    doorbell: Arc<Doorbell>,
}

impl Receipt {
    /// Reports that the message has been sent or received whole.
    pub fn sign(self) {
        _ = self.arrived.send(());
        self.doorbell.ring();
    }
}

/// A message in a carrier's hands. Dropping it waits until the carrier has let go of the buffer.
pub(super) struct Carriage(Receiver<()>);

impl Carriage {
    pub fn new(doorbell: Arc<Doorbell>) -> (Self, Receipt) {
        let (arrived, news) = mpsc::channel();
        (Self(news), Receipt { arrived, doorbell })
    }

    /// True once.
    pub fn has_arrived(&self) -> bool {
        self.0.try_recv().is_ok()
    }
}

impl Drop for Carriage {
    fn drop(&mut self) {
        _ = self.0.recv();
    }
}
