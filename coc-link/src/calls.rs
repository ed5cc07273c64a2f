//! Comparing a rank's call with its peers' calls.

use std::fmt;

use coc_core::{CallFlag, Error, ErrorKind, Link, Op, Result, Signature, Verdict, all_gather};

/// A rank's call, as it is compared.
pub struct OwnCall<'a> {
    /// What was called.
    pub op: Op,
    /// What the peers see of it.
    pub signature: Signature,
    /// The call in full. It travels only if the signatures differ and cannot say how.
    pub description: &'a dyn fmt::Display,
    /// Why this rank cannot make the call, if it cannot.
    pub fault: Option<&'a Error>,
}

/// What came of a comparison in which the calls did not differ.
pub enum Agreement {
    /// No peer stands in the way: each rank goes by its own verdict. All ranks may have refused.
    Unopposed,
    /// A rank's backend cannot compute the call. The domain stays usable.
    Unsupported(Error),
    /// A rank refused a call that others may be making. Whether it would retry or go on is unknown, so no later
    /// call may be paired, and the domain must be closed with this cause.
    Refused(Error),
}

impl OwnCall<'_> {
    /// Collective: has the call compared while it runs, so that a device's queue stays full. An error means
    /// that the calls differ or that the link failed, and the domain must be closed.
    pub fn post(&self, link: &dyn Link) -> Result<Agreement> {
        let signature = self.signature.with_verdict(self.verdict());
        match self.fault.filter(|_| signature.verdict() == Verdict::Refused) {
            Some(fault) => Ok(Agreement::Refused(self.as_seen_by_peers(link.rank(), fault))),
            None => link.post_signature(signature).map(|()| Agreement::Unopposed),
        }
    }

    /// As `post`, but it waits for every rank's signature, for which `all` has room. `post_too` says that a
    /// peer may be in a call that does not wait, and so sees only posts.
    pub fn compare(&self, link: &dyn Link, all: &mut [Signature], post_too: bool) -> Result<Agreement> {
        let signature = self.signature.with_verdict(self.verdict());
        if post_too {
            link.post_signature(signature.with_flag(CallFlag::Waits, true))?;
        }
        link.share_signature(signature, all)?;
        let first_with = |verdict| all.iter().position(|call| call.verdict() == verdict);
        if all.iter().all(|call| call.verdict() == Verdict::Refused) {
            return Ok(Agreement::Unopposed);
        }
        if let Some(rank) = first_with(Verdict::Refused) {
            return self.fault_of(link, rank).map(Agreement::Refused);
        }
        if let Some(rank) = all.iter().position(|call| call.hides_difference_from(&all[0])) {
            let descriptions = all_gather(link, &self.description.to_string())?;
            let hint = all[0].hint_about_bias(&all[rank]).unwrap_or_default();
            return Err(Error::different_calls((0, &descriptions[0]), (rank, &descriptions[rank]), hint));
        }
        Signature::compare(all)?;
        match first_with(Verdict::Unsupported) {
            Some(rank) => self.fault_of(link, rank).map(Agreement::Unsupported),
            None => Ok(Agreement::Unopposed),
        }
    }

    /// What this rank made of the call.
    pub fn verdict(&self) -> Verdict {
        match self.fault.map(Error::kind) {
            None => Verdict::Accepted,
            Some(ErrorKind::Unsupported) => Verdict::Unsupported,
            Some(_) => Verdict::Refused,
        }
    }

    /// Collective: the fault of `rank`, as its peers report it.
    fn fault_of(&self, link: &dyn Link, rank: usize) -> Result<Error> {
        let own = self.fault.map(|fault| self.as_seen_by_peers(link.rank(), fault));
        let fault = all_gather(link, &own)?.swap_remove(rank);
        fault.ok_or_else(|| {
            Error::new(ErrorKind::Mismatch, format!("rank {rank} gave no reason for its verdict"))
        })
    }

    fn as_seen_by_peers(&self, rank: usize, fault: &Error) -> Error {
        if fault.kind() == ErrorKind::Unsupported {
            return Error::unsupported(format!("on rank {rank}: {fault}"));
        }
        Error::new(ErrorKind::PeerFailed, format!("rank {rank} refused its {}: {fault}", self.op))
            .with_rank_at_fault(rank)
    }
}
