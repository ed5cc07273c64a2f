//! All-reduces by a kernel of ours, over memory that the ranks of one host map from each other.

mod arena;
mod pattern;

use std::process;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use coc_core::{Error, ErrorKind, Link, Result, Stream, Sum, agree, all_gather};

use crate::gpu::{Gpu, per_thread_stream};
use crate::kernels::KernelModule;
use crate::kernels::peer::{ABORTED, Channels, MAX_RANKS, inbox_at};
use crate::mapped_word::MappedWord;
use arena::{Arenas, arena_bytes};

/// The kernel gives up by itself only this long after twice the domain's timeout.
const GRACE: Duration = Duration::from_secs(60);

pub(crate) struct Peers {
    arenas: Arenas,
    channels: Channels,
    most_blocks: usize,
    /// It changes while the watchdog runs, and its lowest bit is set by an abort.
    pulse: MappedWord,
    /// Not zero once a thread of the kernel has stopped waiting.
    gave_up: MappedWord,
    kernels: Arc<KernelModule>,
    gpu: Arc<Gpu>,
    /// Weak, since all this is leaked if work is stuck, and the link must not go with it.
    link: Weak<dyn Link>,
}

impl Peers {
    /// Refuses a domain that cannot have arenas, by what all its ranks know.
    pub(crate) fn check_possible(link: &dyn Link) -> Result<()> {
        match link.size() {
            1 => Err(Error::unsupported("the domain has one rank")),
            _ if !link.on_one_host() => Err(Error::unsupported("the ranks are not on one host")),
            size if size > MAX_RANKS => {
                Err(Error::unsupported(format!("the peer kernel takes up to {MAX_RANKS} ranks, not {size}")))
            }
            _ => Ok(()),
        }
    }

    /// Collective, where it is possible: maps the arenas and tests them. An error that leaves the link open is every rank's.
    pub(crate) fn join(
        gpu: &Arc<Gpu>,
        kernels: &Arc<KernelModule>,
        most_blocks: usize,
        link: &Arc<dyn Link>,
    ) -> Result<Self> {
        let words = MappedWord::new(gpu).and_then(|pulse| Ok((pulse, MappedWord::new(gpu)?)));
        agree(&**link, words.as_ref().map(drop).map_err(Error::clone))?;
        let ((pulse, gave_up), arenas) = (words?, Arenas::map(gpu, link)?);
        let (rank, ranks) = (link.rank(), link.size());
        // Each rank starts with its next neighbour, so that they do not all push to one at a time.
        let mut outboxes = [0; MAX_RANKS - 1];
        for (outbox, peer) in outboxes.iter_mut().zip((1..ranks).map(|step| (rank + step) % ranks)) {
            *outbox = arenas.addresses[peer] + inbox_at(rank, peer);
        }
        let patience = link.timeout().saturating_mul(2).saturating_add(GRACE);
        let channels = Channels {
            rank,
            ranks,
            arena: arenas.addresses[rank],
            outboxes,
            pulse: pulse.address(),
            gave_up: gave_up.address(),
            patience_nanos: patience.as_nanos().try_into().unwrap_or(u64::MAX),
        };
        let (kernels, gpu) = (kernels.clone(), gpu.clone());
        Self { arenas, channels, most_blocks, pulse, gave_up, kernels, gpu, link: Arc::downgrade(link) }
            .tested(&**link)
    }

    pub(crate) fn bytes(&self) -> usize {
        arena_bytes(self.channels.ranks)
    }

    /// Queues `sum` on all ranks' parts. With a `replay_word`, the stream is being captured.
    ///
    /// # Safety
    ///
    /// The operands, the word and the stream must be valid until the work has ended, and it must be ordered with all
    /// other sums of this rank.
    pub(crate) unsafe fn sum(
        &self,
        sum: &Sum,
        replay_word: Option<&MappedWord>,
        stream: Stream,
    ) -> Result<()> {
        let word = replay_word.map(MappedWord::address);
        // SAFETY: the caller keeps its own memory valid and the sums in order, and `self` outlasts the work.
        let launch = || unsafe { self.kernels.peer_sum(sum, self.channels, self.most_blocks, word, stream) };
        if !self.arenas.has_shared_context || word.is_some() {
            return launch();
        }
        // Freeing memory or loading a kernel waits for all work in a CUDA context, and can hold up its other threads'
        // launches. So no rank may do either while only some of the kernels have been launched.
        let link = self.link.upgrade().ok_or_else(|| Error::backend("the domain is gone"))?;
        self.meet_on_own_streams(&*link, stream)?;
        let launched = launch();
        link.all_gather(&[]).and(launched)
    }

    /// Collective. On one stream, a rank's kernel would wait for one that is queued behind it.
    fn meet_on_own_streams(&self, link: &dyn Link, stream: Stream) -> Result<()> {
        // The handles 0 and 1 both name the context's default stream.
        let name = (process::id(), self.gpu.context_id(), stream.as_raw().addr().max(1));
        let names = all_gather(link, &(stream != per_thread_stream()).then_some(name))?;
        for (rank, name) in names.iter().enumerate().filter(|(_, name)| name.is_some()) {
            if let Some(other) = names[..rank].iter().position(|other| other == name) {
                return Err(Error::invalid(format!(
                    "rank {other} and rank {rank} share a GPU and a stream, and each needs a stream of its own"
                )));
            }
        }
        Ok(())
    }

    /// The watchdog asks this at every look, which a waiting kernel learns from the pulse.
    pub(crate) fn health(&self) -> Result<()> {
        self.pulse.fetch_add(2 * ABORTED, Ordering::Relaxed);
        match self.gave_up.load(Ordering::Acquire) {
            0 => Ok(()),
            _ => {
                Err(Error::new(ErrorKind::Timeout, "the peer kernel gave up waiting for another rank's data"))
            }
        }
    }

    pub(crate) fn abort(&self) {
        self.pulse.fetch_or(ABORTED, Ordering::Release);
    }
}
