//! What ranks on several hosts tell each other between rounds: how far each has come, and its calls' signatures.
//!
//! A report replaces all earlier ones from its rank, so a channel need only deliver the latest.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use coc_core::{Result, Signature};
use serde::{Deserialize, Serialize};

/// Room for the calls that are made between two reports, so that posting one does not allocate.
const USUAL_BACKLOG: usize = 1 << 14;

/// One rank's state, as it tells it to all others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The collective calls that it has entered.
    pub calls: u64,
    /// It grows when its device ends work that peers wait for.
    pub progress: u64,
    /// How often it has asked for reports.
    pub asked: u64,
    /// By rank: the last question that it had read when it sent this.
    pub answered: Vec<u64>,
    /// The posted calls that it has compared with every peer's.
    pub compared: u64,
    /// The posted calls before `signatures`, which all ranks have compared.
    pub first: u64,
    pub signatures: Vec<Signature>,
}

/// This rank's state, and the latest report of each rank.
pub struct Reports {
    rank: usize,
    /// How long news may wait, so that a busy rank sends few reports.
    interval: Duration,
    /// By rank. This rank's is the last that it sent.
    latest: Vec<Report>,
    /// By rank: the posted calls that were compared with its own.
    compared: Vec<u64>,
    first: u64,
    signatures: VecDeque<Signature>,
    asked: u64,
    pub progress: u64,
    last_sent: Instant,
    /// The call that this rank was last seen in, and since when.
    seen_in: (u64, Instant),
}

impl Reports {
    pub fn new(rank: usize, size: usize, interval: Duration) -> Self {
        Self {
            rank,
            interval,
            latest: vec![Report::default(); size],
            compared: vec![0; size],
            first: 0,
            signatures: VecDeque::with_capacity(USUAL_BACKLOG),
            asked: 0,
            progress: 0,
            last_sent: Instant::now(),
            seen_in: (0, Instant::now()),
        }
    }

    pub fn of(&self, rank: usize) -> &Report {
        &self.latest[rank]
    }

    pub fn post(&mut self, signature: Signature) {
        self.signatures.push_back(signature);
    }

    pub fn receive(&mut self, rank: usize, report: Report) {
        self.latest[rank] = report;
    }

    /// Compares the calls that both this rank and a peer have posted, and forgets those that nobody needs.
    pub fn compare(&mut self) -> Result<()> {
        let size = self.latest.len();
        for rank in self.peers() {
            let (report, compared) = (&self.latest[rank], &mut self.compared[rank]);
            let index = |call: u64, first| usize::try_from(call.checked_sub(first)?).ok();
            while let Some(own) = index(*compared, self.first).and_then(|index| self.signatures.get(index))
                && let Some(theirs) =
                    index(*compared, report.first).and_then(|index| report.signatures.get(index))
            {
                Signature::compare_posts((self.rank, *own), (rank, *theirs), size)?;
                *compared += 1;
            }
        }
        let by_all =
            self.peers().map(|rank| self.latest[rank].compared).fold(self.compared_with_all(), u64::min);
        self.signatures.drain(..by_all.saturating_sub(self.first) as usize);
        self.first = self.first.max(by_all);
        Ok(())
    }

    pub fn is_confirmed(&self) -> bool {
        self.compared_with_all() == self.posted()
    }

    /// Counts a question, which the next report carries.
    pub fn ask(&mut self) -> u64 {
        self.asked += 1;
        self.asked
    }

    pub fn has_answered(&self, rank: usize, question: u64) -> bool {
        self.latest[rank].answered.get(self.rank).is_some_and(|&answered| answered >= question)
    }

    pub fn peers_progress(&self) -> u64 {
        self.peers().fold(0, |sum, rank| sum.wrapping_add(self.latest[rank].progress))
    }

    pub fn has_unsent_signatures(&self) -> bool {
        let sent = &self.latest[self.rank];
        sent.first + sent.signatures.len() as u64 != self.posted()
    }

    /// Whether the peers need a report now from this rank, which has entered `calls` calls.
    pub fn is_due(&mut self, calls: u64) -> bool {
        if self.seen_in.0 != calls {
            self.seen_in = (calls, Instant::now());
        }
        let sent = &self.latest[self.rank];
        let owes_answer =
            |rank: usize| self.latest[rank].asked > sent.answered.get(rank).copied().unwrap_or(0);
        let has_news = self.has_unsent_signatures() || self.progress != sent.progress;
        // A rank that stays in one call says so, so that a timeout can name the others.
        let is_stalled = sent.calls != calls && self.seen_in.1.elapsed() >= self.interval;
        self.asked != sent.asked
            || self.peers().any(owes_answer)
            || is_stalled
            || (has_news && self.last_sent.elapsed() >= self.interval)
    }

    /// The report to send now.
    pub fn make(&mut self, calls: u64) -> Report {
        self.last_sent = Instant::now();
        self.latest[self.rank] = Report {
            calls,
            progress: self.progress,
            asked: self.asked,
            answered: self.latest.iter().map(|report| report.asked).collect(),
            compared: self.compared_with_all(),
            first: self.first,
            signatures: self.signatures.iter().copied().collect(),
        };
        self.latest[self.rank].clone()
    }

    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank;
        (0..self.latest.len()).filter(move |&rank| rank != own)
    }

    fn posted(&self) -> u64 {
        self.first + self.signatures.len() as u64
    }

    fn compared_with_all(&self) -> u64 {
        self.peers().map(|rank| self.compared[rank]).fold(self.posted(), u64::min)
    }
}

#[cfg(test)]
mod tests {
    use coc_core::{ErrorKind, Op};

    use super::*;

    /// Ranks post, report and read in a random order, and most reports are replaced before they are read.
    fn run(seed: u64, odd_call: Option<u64>) -> Result<Vec<Reports>> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut ranks: Vec<_> = (0..3).map(|rank| Reports::new(rank, 3, Duration::ZERO)).collect();
        let mut sent = vec![Report::default(); 3];
        for _ in 0..3000 {
            let (rank, other) = (rng.usize(..3), rng.usize(..3));
            let reports = &mut ranks[rank];
            let call = reports.posted();
            match rng.u8(..3) {
                0 if call < 100 => {
                    let is_odd = rank == 1 && odd_call == Some(call);
                    reports.post(Signature::of_op(Op::ALL[(call as usize + usize::from(is_odd)) % 7]));
                }
                1 => sent[rank] = coc_core::decode(&coc_core::encode(&reports.make(call))).unwrap(),
                _ if other != rank => reports.receive(other, sent[other].clone()),
                _ => {}
            }
            reports.compare()?;
            assert!(odd_call.is_none_or(|odd| reports.posted() <= odd || !reports.is_confirmed()));
        }
        Ok(ranks)
    }

    #[test]
    fn equal_calls_are_confirmed_and_forgotten_and_one_odd_call_never_is() {
        for seed in 0..20 {
            for reports in run(seed, None).unwrap() {
                assert!(reports.is_confirmed());
                assert_eq!((reports.first, reports.signatures.len()), (100, 0));
            }
            assert_eq!(run(seed, Some(seed * 5)).err().unwrap().kind(), ErrorKind::Mismatch);
        }
    }
}
