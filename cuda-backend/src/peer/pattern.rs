//! The test at the join. A driver can claim peer access that loses or garbles stores, as under some IOMMU settings.

use std::time::Duration;
use std::{mem, ptr};

use coc_core::device::Runtime;
use coc_core::wait::poll_for;
use coc_core::{DType, Direction, Epilogue, Error, Link, Matrix, Result, Stream, StreamRole, Sum, agree};

use super::Peers;
use crate::kernels::peer::SPARE_AT;

/// Four rounds of one block, so that both buffers are written twice.
const ELEMENTS: usize = 2048;
/// A broken link costs the join this long, or half the domain's timeout if that is less.
const LIMIT: Duration = Duration::from_secs(10);
/// How long the kernel may take to leave after an abort.
const ABORT_LIMIT: Duration = Duration::from_secs(2);

/// Whole numbers of either sign, whose sum over eight ranks is exact.
fn pattern(rank: usize, index: usize) -> f32 {
    (((rank * ELEMENTS + index + 1) as u32).wrapping_mul(0x9e37_79b9).cast_signed() >> 10) as f32
}

fn row_at(pointer: *mut u8) -> Matrix {
    Matrix::packed(pointer, DType::F32, 1, ELEMENTS)
}

impl Peers {
    /// Collective: zeroes the arenas, and has every rank push to every other.
    pub(super) fn tested(mut self, link: &dyn Link) -> Result<Self> {
        let gpu = self.gpu.clone();
        // SAFETY: the guard owns the stream, whose work may outlast it.
        let destroy = |stream| drop(unsafe { gpu.destroy_stream(stream) });
        let guard = gpu.create_stream(StreamRole::Main).map(|stream| scopeguard::guard(stream, destroy));
        let stream = guard.as_deref().copied().map_err(Error::clone);
        agree(link, stream.clone().and_then(|stream| self.prepare(stream)))?;
        let (stream, most_blocks) = (stream?, mem::replace(&mut self.most_blocks, 1));
        let sum = Sum::convert(self.row(), Epilogue::NONE, self.row());
        // SAFETY: the row lies in the arena, which is leaked below unless the work has ended.
        let launched = unsafe { self.sum(&sum, None, stream) };
        self.most_blocks = most_blocks;
        let limit = LIMIT.min(link.timeout() / 2);
        // SAFETY: the guard keeps the stream.
        let has_ended = || unsafe { self.gpu.is_idle(stream) };
        let in_time = poll_for(limit, |_| link.failure().map_or_else(has_ended, Err));
        let outcome = launched.and(in_time).and_then(|in_time| match in_time {
            true => self.compare(stream),
            false => Err(Error::backend(format!("some peer's stores did not arrive within {limit:?}"))),
        });
        if outcome.is_err() {
            self.abort();
        }
        let is_stuck = !poll_for(ABORT_LIMIT, |_| has_ended()).unwrap_or(false);
        let verdict = agree(link, outcome.map_err(|error| error.context("the pattern test failed")));
        let Err(error) = verdict else { return Ok(self) };
        if is_stuck {
            mem::forget(self);
        }
        Err(error)
    }

    fn row(&self) -> Matrix {
        row_at(ptr::without_provenance_mut(self.channels.arena + SPARE_AT))
    }

    fn prepare(&self, stream: Stream) -> Result<()> {
        let mut own = Vec::from_iter((0..ELEMENTS).map(|index| pattern(self.channels.rank, index)));
        // SAFETY: the arena has these bytes, no peer writes it yet, and the copy waits for the stream.
        unsafe {
            self.gpu.zero(ptr::without_provenance_mut(self.channels.arena), self.bytes(), stream)?;
            self.gpu.copy(row_at(own.as_mut_ptr().cast()), self.row(), Direction::Upload, stream)
        }
    }

    fn compare(&self, stream: Stream) -> Result<()> {
        let mut sums = vec![0f32; ELEMENTS];
        // SAFETY: both rows are valid, and the stream is idle.
        unsafe { self.gpu.copy(self.row(), row_at(sums.as_mut_ptr().cast()), Direction::Download, stream)? };
        let due = |index| (0..self.channels.ranks).map(|rank| pattern(rank, index)).sum::<f32>();
        match (0..ELEMENTS).filter(|&index| sums[index].to_bits() != due(index).to_bits()).count() {
            0 => Ok(()),
            wrong => Err(Error::backend(format!("{wrong} of {ELEMENTS} sums are wrong"))),
        }
    }
}
