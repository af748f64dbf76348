//! A list of things under way, each of which is on it for as long as its owner says.

use std::sync::{Arc, Mutex};

use oxcl_core::lock;

struct Places<T> {
    all: Vec<Option<T>>,
    free: Vec<usize>,
}

/// The list. Its places are reused, so it allocates only as it grows.
pub struct Roster<T>(Arc<Mutex<Places<T>>>);

/// A place on a [`Roster`]. Dropping it takes the entry off.
pub struct Listing<T> {
    roster: Roster<T>,
    place: Option<usize>,
}

impl<T> Default for Roster<T> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Places { all: Vec::new(), free: Vec::new() })))
    }
}

impl<T: Clone> Roster<T> {
    /// Adds `entry`.
    pub fn list(&self, entry: T) -> Listing<T> {
        let mut places = lock(&self.0);
        let place = places.free.pop().unwrap_or_else(|| {
            places.all.push(None);
            places.all.len() - 1
        });
        places.all[place] = Some(entry);
        Listing { roster: Self(self.0.clone()), place: Some(place) }
    }

    /// The entries, in no order.
    pub fn entries(&self) -> Vec<T> {
        lock(&self.0).all.iter().flatten().cloned().collect()
    }
}

impl<T> Listing<T> {
    /// Replaces the entry.
    pub fn update(&self, entry: T) {
        if let Some(place) = self.place {
            lock(&self.roster.0).all[place] = Some(entry);
        }
    }

    /// Leaves the entry on the list for good.
    pub fn keep(mut self) {
        self.place = None;
    }
}

impl<T> Drop for Listing<T> {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            let mut places = lock(&self.roster.0);
            places.all[place] = None;
            places.free.push(place);
        }
    }
}
