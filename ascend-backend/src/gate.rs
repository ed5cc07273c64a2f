//! Lets one thread at a time into HCCL on a device.
//!
//! HCCL demands that a device's communicators are formed one after another, and that its collectives are issued
//! so, even those of different communicators. A thread may wait for peers in there, so each wait here has a deadline.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use coc_core::{Error, ErrorKind, Link, Result, Stopwatch, all_gather, wait};
use parking_lot::Mutex;

/// How long `enter_together` tries for the gate in one round, and its longest pause between rounds.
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
        GATES.lock().entry(device).or_default().clone()
    }
}

#[derive(Clone, Default)]
pub struct Gate(Arc<AtomicBool>);

/// Keeps other threads out until it is dropped, on any thread.
pub struct Permit(Gate);

impl Gate {
    /// Whoever gets `true` must make the `Permit`, which opens the gate again.
    fn try_close(&self) -> bool {
        !self.0.swap(true, Ordering::Acquire)
    }

    pub fn enter(&self, link: &Weak<dyn Link>) -> Result<Permit> {
        if !self.try_close() {
            let link = link.upgrade().ok_or_else(|| Error::backend("the domain was left"))?;
            wait::poll(&*link, || Ok(self.try_close()))?;
        }
        Ok(Permit(self.clone()))
    }

    /// Collective: enters on all ranks or on none, for a call that waits for its peers.
    ///
    /// Two domains could otherwise each hold a gate that the other needs. All ranks must have met just before,
    /// so that no permit is held while a late one is awaited.
    pub fn enter_together(&self, link: &dyn Link) -> Result<Permit> {
        let mut stopwatch = Stopwatch::start();
        loop {
            let permit = wait::poll_for(ATTEMPT, |_| Ok(self.try_close()))?.then(|| Permit(self.clone()));
            let all = all_gather(link, &(permit.is_some(), stopwatch.elapsed() >= link.timeout()))?;
            let Some(rank) = all.iter().position(|&(has_entered, _)| !has_entered) else {
                return permit.ok_or_else(|| link.overdue());
            };
            drop(permit);
            if all.iter().any(|&(_, is_overdue)| is_overdue) {
                let message =
                    format!("on rank {rank}, another thread has been in HCCL for longer than the timeout");
                return Err(Error::new(ErrorKind::Timeout, message).with_rank_at_fault(rank));
            }
            // The pause is random, so that domains which collided do not collide again.
            thread::sleep(ATTEMPT * (getrandom::u32().unwrap_or(0) % 256) / 256);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.0.store(false, Ordering::Release);
    }
}
