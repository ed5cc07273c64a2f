//! Checks the shared-memory protocol under every interleaving and reordering that loom models.
//!
//! The code under test is `rounds.rs` and `signatures.rs` of `src/shm`, compiled over loom's atomics.
//! Each `Flaw` weakens it in one place, and must make the check fail.

#[path = "../src/shm/rounds.rs"]
mod rounds;
#[path = "../src/shm/signatures.rs"]
mod signatures;

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;

use coc_core::{Signature, StageStep};
use loom::cell::UnsafeCell;
use loom::sync::{Condvar, Mutex};

use rounds::{Bell, Flag, Rounds};
use signatures::{RingCounts, RingEntry, SignatureRing};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    RelaxedStore,
    RelaxedLoad,
    NoFences,
    OneStageFewer,
}

// Loom runs all of a model's threads on the test's own.
thread_local!(static FLAW: Cell<Flaw> = const { Cell::new(Flaw::None) });

/// What `rounds` takes for `std::sync::atomic`.
mod atomic {
    pub use std::sync::atomic::Ordering;

    use super::{FLAW, Flaw};

    fn unless(flaw: Flaw, order: Ordering) -> Ordering {
        if FLAW.get() == flaw { Ordering::Relaxed } else { order }
    }

    pub fn fence(order: Ordering) {
        if FLAW.get() != Flaw::NoFences {
            loom::sync::atomic::fence(order);
        }
    }

    #[derive(Default)]
    pub struct AtomicU32(loom::sync::atomic::AtomicU32);

    impl AtomicU32 {
        pub fn load(&self, order: Ordering) -> u32 {
            self.0.load(unless(Flaw::RelaxedLoad, order))
        }

        pub fn store(&self, value: u32, order: Ordering) {
            self.0.store(value, unless(Flaw::RelaxedStore, order));
        }
    }

    impl std::ops::Deref for AtomicU32 {
        type Target = loom::sync::atomic::AtomicU32;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }
}

struct Segment {
    flags: Vec<Flag>,
    bell: Bell,
    /// By stage and rank.
    slots: Vec<Vec<UnsafeCell<u32>>>,
    totals: Vec<Vec<UnsafeCell<u32>>>,
    rings: Vec<(RingCounts, [RingEntry; 2])>,
    /// The comparisons of posts that ranks have made.
    compared: Cell<usize>,
    futex: (Mutex<()>, Condvar),
}

struct Rank<'a> {
    segment: &'a Segment,
    rank: usize,
    /// A sleeper has no time limit here, so a lost wake-up shows.
    sleeps: bool,
    last_round: atomic::AtomicU32,
}

impl Rounds for Rank<'_> {
    type Error = Infallible;

    fn own_flag(&self) -> &Flag {
        &self.segment.flags[self.rank]
    }

    fn peers_flags(&self) -> impl Iterator<Item = &Flag> {
        self.segment.flags.iter().enumerate().filter(|&(rank, _)| rank != self.rank).map(|(_, flag)| flag)
    }

    fn bell(&self) -> &Bell {
        &self.segment.bell
    }

    fn last_round(&self) -> &atomic::AtomicU32 {
        &self.last_round
    }

    fn wake(&self) {
        drop(self.segment.futex.0.lock());
        self.segment.futex.1.notify_all();
    }

    fn wait(&self, round: u32) -> Result<(), Infallible> {
        for flag in self.peers_flags() {
            while !flag.has_reached(round) {
                if !self.sleeps {
                    loom::thread::yield_now();
                    continue;
                }
                self.sleep(round, |seen| {
                    let guard = self.segment.futex.0.lock().unwrap();
                    if self.bell().rings.load(atomic::Ordering::Relaxed) == seen {
                        drop(self.segment.futex.1.wait(guard));
                    }
                });
                loom::thread::yield_now();
            }
        }
        Ok(())
    }
}

impl Rank<'_> {
    /// As a fused op does.
    fn pass_tiles(&self, tiles: usize, reduces: bool) {
        let Self { segment, rank, .. } = *self;
        let work = |step, _, round: u32| {
            let fewer = FLAW.get() == Flaw::OneStageFewer;
            let stage = if fewer { round as usize % (rounds::STAGES - 1) } else { rounds::stage_of(round) };
            let (slots, totals) = (&segment.slots[stage], &segment.totals[stage]);
            let (read, written) = match step {
                StageStep::Fill => (&[][..], Some(&slots[rank])),
                StageStep::Reduce => (&slots[..], Some(&totals[rank])),
                StageStep::Drain => (if reduces { &totals[..] } else { &slots[..] }, None),
            };
            // SAFETY: loom panics before any access that the protocol has not ordered.
            unsafe {
                read.iter().for_each(|slot| assert_eq!(slot.with(|slot| *slot), round));
                written.inspect(|slot| slot.with_mut(|slot| *slot = round));
            }
            Ok(())
        };
        let Ok(()) = if reduces { self.run_ahead_reducing(tiles, work) } else { self.run_ahead(tiles, work) };
    }

    /// As the comparison of calls does. One word shows what all would.
    fn compare_calls(&self) {
        let own = self.next_round();
        let Ok(round) = self.exchange([own; _]);
        assert!(
            self.segment.flags.iter().all(|flag| flag.read_payload(round) == [own; _]),
            "a stale payload"
        );
    }

    /// As two ranks' calls on a device do.
    fn post_calls(&self, calls: u32) {
        let [own, peer] = [self.rank, 1 - self.rank].map(|rank| {
            let (counts, entries) = &self.segment.rings[rank];
            SignatureRing { counts, entries }
        });
        for call in 1..=calls {
            while own.is_a_lap_ahead_of(&peer) {
                loom::thread::yield_now();
            }
            let Ok(()) = own.post(Signature::from_words([call; _]), [(0, peer)].into_iter(), |_, theirs| {
                assert_eq!(theirs.to_words(), [call; _], "a stale post");
                self.segment.compared.update(|count| count + 1);
                Ok::<(), Infallible>(())
            });
        }
        while !own.is_confirmed_by(&peer) {
            loom::thread::yield_now();
        }
        assert!(self.segment.compared.get() >= calls as usize, "a call that nobody compared");
    }
}

fn check(flaw: Flaw, size: usize, preemptions: usize, sleeps: bool, program: fn(&Rank)) {
    FLAW.set(flaw);
    let mut model = loom::model::Builder::new();
    // LOOM_MAX_PREEMPTIONS searches deeper.
    model.preemption_bound.get_or_insert(preemptions);
    model.check(move || {
        let cells = || (0..rounds::STAGES).map(|_| (0..size).map(|_| UnsafeCell::new(0)).collect()).collect();
        let flags = (0..size).map(|_| Flag::default()).collect();
        let rings = (0..size).map(|_| Default::default()).collect();
        let (bell, compared, futex) = Default::default();
        let segment =
            Rc::new(Segment { flags, bell, slots: cells(), totals: cells(), rings, compared, futex });
        let run =
            move |rank| program(&Rank { segment: &segment, rank, sleeps, last_round: Default::default() });
        let spawn = |rank| {
            let run = run.clone();
            loom::thread::spawn(move || run(rank))
        };
        let peers: Vec<_> = (1..size).map(spawn).collect();
        run(0);
        peers.into_iter().for_each(|peer| peer.join().unwrap());
    });
}

/// Enough tiles to come back to the first stage.
fn stream(flaw: Flaw) {
    check(flaw, 2, 3, false, |rank| rank.pass_tiles(rounds::STAGES + 1, false));
}

fn sleep_and_wake(flaw: Flaw) {
    check(flaw, 2, 4, true, |rank| rank.pass_tiles(1, false));
}

#[test]
fn stages_are_read_after_they_are_written_and_before_they_are_reused() {
    stream(Flaw::None);
}

#[test]
fn totals_are_read_after_they_are_written_and_before_they_are_reused() {
    check(Flaw::None, 2, 1, false, |rank| rank.pass_tiles(rounds::STAGES + 1, true));
    check(Flaw::None, 2, 1, false, |rank| {
        [(1, false), (2, true), (2, false)]
            .into_iter()
            .for_each(|(tiles, reduces)| rank.pass_tiles(tiles, reduces));
    });
}

#[test]
fn three_ranks_see_each_others_slots() {
    check(Flaw::None, 3, 1, true, |rank| rank.pass_tiles(1, false));
}

#[test]
fn payloads_are_neither_stale_nor_overwritten() {
    check(Flaw::None, 2, 2, false, |rank| {
        (0..3).for_each(|_| rank.compare_calls());
    });
    check(Flaw::None, 2, 2, false, |rank| {
        rank.compare_calls();
        rank.pass_tiles(1, false);
        rank.compare_calls();
    });
}

#[test]
fn every_post_is_compared_and_none_is_stale_or_overwritten() {
    check(Flaw::None, 2, 2, false, |rank| rank.post_calls(3));
}

#[test]
#[should_panic = "a call that nobody compared"]
fn posting_needs_the_fence() {
    check(Flaw::NoFences, 2, 2, false, |rank| rank.post_calls(1));
}

#[test]
fn no_wake_up_is_lost() {
    sleep_and_wake(Flaw::None);
}

#[test]
#[should_panic = "Causality violation"]
fn publishing_must_release() {
    stream(Flaw::RelaxedStore);
}

#[test]
#[should_panic = "Causality violation"]
fn waiting_must_acquire() {
    stream(Flaw::RelaxedLoad);
}

#[test]
#[should_panic = "Causality violation"]
fn every_stage_is_needed() {
    stream(Flaw::OneStageFewer);
}

#[test]
#[should_panic = "deadlock"]
fn sleeping_needs_the_fences() {
    sleep_and_wake(Flaw::NoFences);
}
