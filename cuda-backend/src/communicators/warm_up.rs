//! Runs collectives on scratch, so that NCCL connects now and not in a call.

use coc_core::CollectiveKind::{AllGather, AllReduce, ReduceScatter};
use coc_core::{DType, Matrix, NativeCollective, Result, Stream};

use super::calls::GroupedCall;
use super::connections::{RequiredConnections, SMALLEST_CLASS_BYTES, sizes_up_to};
use super::family::Family;
use super::handles::CommId;

impl Family {
    /// Collective.
    ///
    /// # Safety
    ///
    /// `scratch` must give device memory of the size asked for, valid like the stream until the work has ended.
    pub(super) unsafe fn warm_up(
        &self,
        required: &RequiredConnections,
        is_bounded: bool,
        mut scratch: impl FnMut(usize) -> Result<*mut u8>,
        stream: Stream,
    ) -> Result<()> {
        let dtype = DType::BF16;
        let mut blocks = |count: usize, bytes: usize| -> Result<Matrix> {
            // The peers have gone on into NCCL, and wait there.
            let memory = scratch(count * bytes).or_else(|error| Err(self.link()?.fail(error)))?;
            Ok(Matrix::packed(memory, dtype, count, bytes / dtype.size()))
        };
        for (&kind, &(group, largest)) in &required.collectives {
            // The largest comes first, so that the scratch grows only once.
            for bytes in sizes_up_to(largest.next_multiple_of(dtype.size())) {
                if self.connections.lock().covers(kind, CommId { group, is_bounded }, bytes) {
                    continue;
                }
                let all = blocks(if kind == AllReduce { 1 } else { group.size }, bytes)?;
                let own = || all.slice_rows(group.index..group.index + 1);
                let (send, receive) = match kind {
                    AllGather => (own(), all),
                    ReduceScatter => (all, own()),
                    AllReduce => (all, all),
                };
                // SAFETY: both lie in the scratch, whose contents do not matter.
                unsafe {
                    self.collective(NativeCollective { kind, group, send, receive }, is_bounded, stream)?
                };
            }
        }
        for is_message in [false, true] {
            let mut transfers =
                Vec::from_iter(required.transfers.iter().filter(|it| it.is_message() == is_message));
            transfers
                .retain(|&&transfer| !self.connections.lock().transfers.contains(&(transfer, is_bounded)));
            // One connection serves every size.
            let all = blocks(transfers.len(), SMALLEST_CLASS_BYTES)?;
            let call =
                |(row, &&transfer)| GroupedCall { transfer, block: all.slice_rows(row..row + 1), own: None };
            // SAFETY: each call has a row of the scratch, whose contents do not matter.
            unsafe { self.grouped(transfers.iter().enumerate().map(call), is_bounded, stream)? };
        }
        Ok(())
    }
}
