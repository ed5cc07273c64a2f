//! Lets one thread at a time into HCCL on a device.
//!
//! HCCL demands that a device's communicators are formed one after another, and that its collectives are issued
//! so, even those of different communicators. A thread may wait for peers in there, so each wait here has a deadline.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use coc_core::device::lock;
use coc_core::wait;
use coc_core::{Error, ErrorKind, Link, Result, Stopwatch};

/// How long ranks that must all pass try before they let go, and the longest pause before they try again.
const ATTEMPT: Duration = Duration::from_millis(20);

static GATES: Mutex<BTreeMap<usize, Gates>> = Mutex::new(BTreeMap::new());

/// The gates of one device, for all contexts of the process.
#[derive(Clone, Default)]
pub struct Gates {
    pub forming: Gate,
    pub issuing: Gate,
}

impl Gates {
    pub fn of(device: usize) -> Self {
        lock(&GATES).entry(device).or_default().clone()
    }
}

#[derive(Clone, Default)]
pub struct Gate(Arc<AtomicBool>);

/// Keeps other threads out until it is dropped, on any thread.
pub struct Permit(Gate);

impl Gate {
    pub fn try_enter(&self) -> Option<Permit> {
        (!self.0.swap(true, Ordering::Acquire)).then(|| Permit(self.clone()))
    }

    pub fn enter(&self, link: &dyn Link) -> Result<Permit> {
        let mut permit = None;
        wait::poll(link, || {
            permit = self.try_enter();
            Ok(permit.is_some())
        })?;
        permit.ok_or_else(|| link.overdue())
    }

    /// Collective: enters on all ranks or on none, for a call that waits for its peers.
    ///
    /// Two domains could otherwise each hold a gate that the other needs. All ranks must have met just before,
    /// so that no permit is held while a late one is awaited.
    pub fn enter_together(&self, link: &dyn Link) -> Result<Permit> {
        let mut stopwatch = Stopwatch::start();
        loop {
            let mut permit = None;
            wait::poll_for(ATTEMPT, |_| {
                permit = self.try_enter();
                Ok(permit.is_some())
            })?;
            let all =
                link.all_gather(&[permit.is_some(), stopwatch.elapsed() >= link.timeout()].map(u8::from))?;
            let Some(rank) = all.iter().position(|state| state.first() != Some(&1)) else {
                return permit.ok_or_else(|| link.overdue());
            };
            drop(permit);
            if all.iter().any(|state| state.get(1) == Some(&1)) {
                let message =
                    format!("on rank {rank}, another thread has been in HCCL for longer than the timeout");
                return Err(Error::new(ErrorKind::Timeout, message).with_rank_at_fault(rank));
            }
            // Domains that collided must not come back in step.
            thread::sleep(ATTEMPT * u32::from(RandomState::new().hash_one(rank) as u8) / 256);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.0.store(false, Ordering::Release);
    }
}
