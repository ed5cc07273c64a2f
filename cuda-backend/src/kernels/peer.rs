//! Launches the kernel of `peer.cu`. The constants and the structs here have twins there.

use coc_core::{Matrix, Result, Stream, Sum};

use super::arguments::{Operand, SumArguments, WIDE_BYTES, has_aligned_rows};
use super::module::{Grid, WARP_THREADS};
use super::{Function, KernelModule};

pub(crate) const MAX_RANKS: usize = 8;
pub(crate) const MAX_BLOCKS: usize = 128;
const THREADS: usize = 128;
/// The most blocks that share a row for its norm.
const MAX_TEAM: usize = 32;
/// What a thread sends to each peer in a round.
const PAYLOAD_BYTES: usize = 16;
/// One sender's part of an arena: two buffers, in which tags double the bytes.
pub(crate) const INBOX_BYTES: usize = 2 * 2 * MAX_BLOCKS * THREADS * PAYLOAD_BYTES;
/// Where an arena has room that the kernel does not use.
pub(crate) const SPARE_AT: usize = INBOX_BYTES / 2;
/// The bit of the pulse that makes the kernel stop waiting.
pub(crate) const ABORTED: u32 = 1;

/// A rank's place among its peers, which is the same for all its launches.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Channels {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) arena: usize,
    pub(crate) outboxes: [usize; MAX_RANKS - 1],
    pub(crate) pulse: usize,
    pub(crate) gave_up: usize,
    pub(crate) patience_nanos: u64,
}

#[repr(C)]
struct PeerArguments {
    sum: SumArguments,
    weight: Operand,
    eps: f32,
    offset: f32,
    team: usize,
    is_aligned: usize,
    replay_word: usize,
    channels: Channels,
}

/// Where `sender` has its inbox in the arena of `receiver`. The receiver's own state comes first.
pub(crate) fn inbox_at(sender: usize, receiver: usize) -> usize {
    (sender + usize::from(sender < receiver)) * INBOX_BYTES
}

impl KernelModule {
    /// Queues `sum` on all ranks' parts, of which it names this rank's. The grid rests only on the shape, the part's
    /// dtype and `most_blocks`, so it is the same on all ranks.
    ///
    /// # Safety
    ///
    /// The operands, the stream and all memory that `channels` and `replay_word` name must be valid until the work has
    /// ended. No other launch on these channels may run beside it.
    pub(crate) unsafe fn peer_sum(
        &self,
        sum: &Sum,
        channels: Channels,
        most_blocks: usize,
        replay_word: Option<usize>,
        stream: Stream,
    ) -> Result<()> {
        let Sum { first, epilogue, residual, norm, out, .. } = *sum;
        let (Matrix { rows, cols, .. }, each) = (out, PAYLOAD_BYTES / first.dtype.size());
        let (segments, length, most_team) = if norm.is_some() {
            (rows, cols, MAX_TEAM.min(most_blocks))
        } else {
            (1, rows * cols, most_blocks)
        };
        let threads = length.div_ceil(each);
        let team = threads.div_ceil(THREADS).min(most_team);
        let grid = Grid {
            blocks: team * segments.min(most_blocks / team),
            block_threads: threads.next_multiple_of(WARP_THREADS).min(THREADS),
        };
        let weight = norm.map(|norm| norm.weight);
        let is_aligned =
            |operand: Matrix| has_aligned_rows(operand, WIDE_BYTES.min(each * operand.dtype.size()));
        let mut operands = [Some(first), Some(out), epilogue.bias, residual, weight].into_iter().flatten();
        let (eps, offset) = norm.map_or((0.0, 0.0), |norm| (norm.eps, norm.offset));
        let arguments = PeerArguments {
            sum: SumArguments::new(sum)?,
            weight: Operand::optional(weight)?,
            eps,
            offset,
            team,
            is_aligned: (cols.is_multiple_of(each) && operands.all(is_aligned)).into(),
            replay_word: replay_word.unwrap_or(0),
            channels,
        };
        // SAFETY: the caller keeps all memory valid, and wide accesses are allowed only on aligned operands.
        unsafe { self.launch(Function::PeerSum, arguments, grid, stream) }
    }
}
