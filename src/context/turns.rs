//! Comparing a call with the peers' calls.

use std::fmt;
use std::hash::{DefaultHasher, Hasher};

use coc_core::{Signature, Verdict};

use super::Shared;
use crate::{Device, Error, ErrorKind, Op, Result};

/// How a call is compared across ranks.
pub(super) enum Comparison<'a> {
    /// Before it starts. The slice has room for every rank's signature.
    Wait(&'a mut [Signature]),
    /// While it runs, so that a device's queue stays full.
    Post,
}

/// Hashes text without keeping it.
pub(super) fn digest(text: fmt::Arguments) -> u64 {
    struct Digest(DefaultHasher);
    impl fmt::Write for Digest {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.write(text.as_bytes());
            Ok(())
        }
    }
    let mut digest = Digest(DefaultHasher::new());
    let _ = fmt::write(&mut digest, text);
    digest.0.finish()
}

impl Shared {
    /// Whether every call waits for the peers' signatures. All ranks of a domain say the same.
    pub(super) fn waits_to_compare(&self) -> bool {
        self.mode.checked
            || self.place.device == Device::Cpu
            || self.place.size == 1
            || !self.link.carries_posts()
    }

    /// The comparison of a call that need not wait on the host.
    pub(super) fn comparison<'a>(&self, all: &'a mut [Signature]) -> Comparison<'a> {
        if self.waits_to_compare() { Comparison::Wait(all) } else { Comparison::Post }
    }

    /// The text travels only if the digests differ.
    pub(super) fn compare_descriptions(&self, own: fmt::Arguments, all: &mut [Signature]) -> Result<()> {
        self.link.share_signature(Signature::of_layer(digest(own)), all)?;
        if all.iter().all(|other| *other == all[0]) {
            return Ok(());
        }
        let texts = self.link.all_gather(own.to_string().as_bytes())?;
        let Some(rank) = texts.iter().position(|text| *text != texts[0]) else { return Ok(()) };
        let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(&texts[rank]));
        let message =
            format!("the ranks made different calls: rank 0 called {first}, but rank {rank} called {other}");
        Err(Error::new(ErrorKind::Mismatch, message))
    }

    /// Counts the call, whatever `own` is, so that it cannot pair with the peers' next one, and
    /// compares the ranks' calls. Returns `own` if all can go ahead.
    pub(super) fn sync_call<T>(
        &self,
        op: Op,
        signature: Signature,
        own: Result<T>,
        comparison: Comparison,
    ) -> Result<T> {
        self.link.enter(op);
        self.backend.mark_awaited();
        let verdict = match &own {
            Ok(_) => Verdict::Accepted,
            Err(error) if error.kind() == ErrorKind::Unsupported => Verdict::Unsupported,
            Err(_) => Verdict::Refused,
        };
        let signature = signature.with_verdict(verdict);
        let post = |signature| self.link.post_signature(signature).map_err(|error| self.fail(error));
        let Comparison::Wait(all) = comparison else {
            match (verdict, &own) {
                (Verdict::Refused, Err(reason)) => self.give_up(refusal(self.place.rank, op, reason)),
                _ => post(signature)?,
            }
            return own;
        };
        if !self.waits_to_compare() {
            // A peer may be in a call that does not wait, and then sees only the posts.
            post(signature.waiting())?;
        }
        self.link.share_signature(signature, all).map_err(|error| self.fail(error))?;
        let first_with = |verdict| all.iter().position(|call| call.verdict() == verdict);
        let (refuser, unable) = (first_with(Verdict::Refused), first_with(Verdict::Unsupported));
        if refuser.is_none() {
            Signature::compare(all).map_err(|error| self.fail(error))?;
        }
        let Some(rank) = refuser.or(unable) else { return own };
        if all.iter().all(|call| call.verdict() == Verdict::Refused) {
            return own;
        }
        let reason = own.as_ref().err().map(|reason| match verdict {
            Verdict::Refused => refusal(self.place.rank, op, reason).to_string(),
            _ => format!("on rank {}: {reason}", self.place.rank),
        });
        let reasons =
            self.link.all_gather(reason.unwrap_or_default().as_bytes()).map_err(|error| self.fail(error))?;
        let reason = String::from_utf8_lossy(&reasons[rank]);
        if refuser.is_none() {
            return own.and(Err(Error::unsupported(reason)));
        }
        // Whether a rank would retry or go on is unknown, so no later call may be paired.
        let cause = self.fail(Error::new(ErrorKind::PeerFailed, reason).with_rank_at_fault(rank));
        if verdict == Verdict::Refused { own } else { Err(cause) }
    }
}

fn refusal(rank: usize, op: Op, reason: &Error) -> Error {
    Error::new(ErrorKind::PeerFailed, format!("rank {rank} refused its {op}: {reason}"))
        .with_rank_at_fault(rank)
}
