//! What a server holds: values, queues and open waits, and each request's effect on them. No I/O.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use super::PRESENCE;
use super::outbox::Outbox;
use crate::wire::{self, Request};

/// Charged for each key and each queued value besides its bytes, so that empty ones are limited too.
const ENTRY_COST: usize = 128;

pub type ClientId = usize;

#[derive(Default)]
pub struct Table {
    values: HashMap<Vec<u8>, Arc<Vec<u8>>>,
    queues: HashMap<Vec<u8>, VecDeque<Vec<u8>>>,
    waiters: HashMap<Vec<u8>, BTreeSet<ClientId>>,
    awaited: HashMap<ClientId, HashSet<Vec<u8>>>,
    /// Each client's presence key, and how many clients hold each.
    presence: HashMap<ClientId, Vec<u8>>,
    holders: HashMap<Vec<u8>, usize>,
    /// Clients whose wait has ended, and who have yet to be told.
    pub woken: Vec<ClientId>,
    bytes: usize,
    max_bytes: usize,
}

fn cost(key: &[u8], value: &[u8]) -> usize {
    ENTRY_COST + key.len() + value.len()
}

impl Table {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, ..Self::default() }
    }

    /// Carries out a request, or says why its client must be hung up on.
    pub fn apply(
        &mut self,
        client: ClientId,
        request: Request<'_>,
        reply: &mut Outbox,
    ) -> Result<(), String> {
        match request {
            Request::Validate => {}
            Request::Ping(nonce) => reply.raw(&nonce),
            Request::Set(key @ [b'/', rest @ ..], _) if rest.starts_with(PRESENCE.as_bytes()) => {
                self.hold(client, key)?
            }
            Request::Set(key, value) => self.set(key, value)?,
            Request::MultiSet(pairs) => {
                pairs.into_iter().try_for_each(|(key, value)| self.set(key, value))?
            }
            Request::Append(key, value) => self.append(key, value)?,
            Request::Get(key) => self.get(key, reply),
            Request::MultiGet(keys) => keys.into_iter().for_each(|key| self.get(key, reply)),
            Request::CompareSet { key, expected, desired } => match self.values.get(key) {
                Some(held) if **held != expected => reply.shared(held),
                None if !expected.is_empty() => reply.bytes(expected),
                _ => {
                    self.set(key, desired)?;
                    self.get(key, reply);
                }
            },
            Request::Add(key, delta) => {
                let parse = |text: &Arc<Vec<u8>>| str::from_utf8(text).ok()?.trim().parse().ok();
                let held: i64 =
                    self.values.get(key).map_or(Some(0), parse).ok_or("a sum with a non-number")?;
                let sum = held.wrapping_add(delta);
                self.set(key, sum.to_string().as_bytes())?;
                reply.raw(&sum.to_le_bytes());
            }
            Request::Delete(key) => reply.count(self.delete(key).into()),
            Request::Check(keys) => reply.raw(&[u8::from(!keys.iter().all(|key| self.has(key)))]),
            Request::Wait(keys) => self.wait(client, keys, reply)?,
            Request::CancelWait => {
                self.cancel_wait(client);
                reply.raw(&[wire::WAIT_CANCELLED]);
            }
            Request::NumKeys => reply.count(self.values.len()),
            Request::ListKeys => {
                reply.count(self.values.len());
                self.values.keys().for_each(|key| reply.bytes(key));
            }
            Request::QueuePush(key, value) => {
                self.charge(0, cost(key, value))?;
                self.queues.entry(key.to_vec()).or_default().push_back(value.to_vec());
                // One value, one waiter: PyTorch's client fails if it is woken and finds the queue empty.
                self.wake(key, 1);
            }
            Request::QueuePop(key) => self.pop(key, reply),
            Request::QueueLen(key) => reply.count(self.queues.get(key).map_or(0, VecDeque::len)),
        }
        Ok(())
    }

    fn charge(&mut self, freed: usize, taken: usize) -> Result<(), String> {
        let bytes = self.bytes - freed + taken;
        if bytes > self.max_bytes {
            return Err(format!("the store is full: its limit is {} bytes", self.max_bytes));
        }
        self.bytes = bytes;
        Ok(())
    }

    fn has(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key) || self.holders.contains_key(key)
    }

    pub fn value(&self, key: &[u8]) -> &[u8] {
        self.values.get(key).map_or(&[], |value| value)
    }

    fn get(&self, key: &[u8], reply: &mut Outbox) {
        match self.values.get(key) {
            Some(value) => reply.shared(value),
            None => reply.bytes(&[]),
        }
    }

    pub fn set(&mut self, key: &[u8], value: &[u8]) -> Result<(), String> {
        self.charge(self.values.get(key).map_or(0, |old| cost(key, old)), cost(key, value))?;
        self.values.insert(key.to_vec(), Arc::new(value.to_vec()));
        self.wake(key, usize::MAX);
        Ok(())
    }

    pub fn append(&mut self, key: &[u8], more: &[u8]) -> Result<(), String> {
        let Some(held) = self.values.get(key) else { return self.set(key, more) };
        if held.len() + more.len() > wire::MAX_VALUE {
            return Err(format!("a value would grow past the limit of {} bytes", wire::MAX_VALUE));
        }
        self.charge(0, more.len())?;
        if let Some(held) = self.values.get_mut(key) {
            Arc::make_mut(held).extend_from_slice(more);
        }
        Ok(())
    }

    pub fn delete(&mut self, key: &[u8]) -> bool {
        self.values.remove(key).inspect(|value| self.bytes -= cost(key, value)).is_some()
    }

    fn pop(&mut self, key: &[u8], reply: &mut Outbox) {
        let Some(queue) = self.queues.get_mut(key) else { return reply.count(0) };
        reply.count(queue.len());
        if let Some(value) = queue.pop_front() {
            self.bytes -= cost(key, &value);
            reply.bytes(&value);
        }
        if queue.is_empty() {
            self.queues.remove(key);
        }
    }

    fn wait(&mut self, client: ClientId, keys: Vec<&[u8]>, reply: &mut Outbox) -> Result<(), String> {
        self.cancel_wait(client);
        let absent: HashSet<_> = keys.into_iter().filter(|key| !self.has(key)).map(<[u8]>::to_vec).collect();
        if absent.is_empty() {
            reply.raw(&[wire::WAIT_OVER]);
            return Ok(());
        }
        self.charge(0, absent.iter().map(|key| cost(key, key)).sum())?;
        for key in &absent {
            self.waiters.entry(key.clone()).or_default().insert(client);
        }
        self.awaited.insert(client, absent);
        Ok(())
    }

    fn hold(&mut self, client: ClientId, key: &[u8]) -> Result<(), String> {
        self.release(client);
        self.charge(0, cost(key, key))?;
        self.presence.insert(client, key.to_vec());
        *self.holders.entry(key.to_vec()).or_default() += 1;
        Ok(())
    }

    fn release(&mut self, client: ClientId) {
        let Some(key) = self.presence.remove(&client) else { return };
        self.bytes -= cost(&key, &key);
        if let Some(others @ 1..) = self.holders.remove(&key).map(|holders| holders - 1) {
            self.holders.insert(key, others);
        }
    }

    /// Forgets a client whose connection has closed.
    pub fn leave(&mut self, client: ClientId) {
        self.cancel_wait(client);
        self.release(client);
    }

    fn cancel_wait(&mut self, client: ClientId) {
        for key in self.awaited.remove(&client).unwrap_or_default() {
            self.stop_waiting(client, &key);
        }
    }

    fn stop_waiting(&mut self, client: ClientId, key: &[u8]) {
        self.bytes -= cost(key, key);
        if self.waiters.get_mut(key).is_some_and(|clients| clients.remove(&client) && clients.is_empty()) {
            self.waiters.remove(key);
        }
    }

    fn wake(&mut self, key: &[u8], at_most: usize) {
        let clients: Vec<_> = self.waiters.get(key).into_iter().flatten().take(at_most).copied().collect();
        for client in clients {
            self.stop_waiting(client, key);
            if self.awaited.get_mut(&client).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.awaited.remove(&client);
                self.woken.push(client);
            }
        }
    }
}
