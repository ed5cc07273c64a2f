//! Calls with counts. Their blocks change on every call, so their steps are queued as they are composed.

use std::ptr;

use super::builder::Sink;
use super::ops::compose_into;
use super::{Action, BackendCaps, Buffers};
use crate::{Collective, Message, Operands, Primitives, Problem, Result, Strategy, StreamRole};

/// Runs calls with counts, without allocating. All their steps go to the main stream, which needs no events.
pub struct CountedCalls {
    caps: BackendCaps,
    message_lists: Vec<Vec<Message>>,
}

/// Hands each step to `run`, and keeps its lists of messages for the next.
struct Immediate<'a, F> {
    run: F,
    message_lists: &'a mut Vec<Vec<Message>>,
}

impl CountedCalls {
    /// For a domain of `size` ranks.
    pub fn new(caps: BackendCaps, size: usize) -> Self {
        let message_lists = vec![Vec::with_capacity(size), Vec::with_capacity(size)];
        Self { caps, message_lists }
    }

    /// The workspace that the call needs. A reservation for even blocks covers it. With no `strategy`, a call is
    /// cut into chunks only where the workspace must stay bounded.
    pub fn workspace_bytes(
        &mut self,
        problem: &Problem,
        strategy: Option<Strategy>,
        counts: Option<&[usize]>,
    ) -> usize {
        self.compose(problem, strategy, counts, |_| {})
    }

    /// Queues the call on `device`.
    ///
    /// # Safety
    ///
    /// As for [`Schedule::run`](super::Schedule::run).
    pub unsafe fn run(
        &mut self,
        problem: &Problem,
        strategy: Option<Strategy>,
        device: &mut dyn Primitives,
        operands: &mut Operands,
        workspace: *mut u8,
    ) -> Result<()> {
        let buffers =
            Buffers { operands: operands.matrices, workspace, window: ptr::null_mut(), is_overlapped: false };
        let mut result = Ok(());
        self.compose(problem, strategy, operands.counts, |action| {
            if result.is_ok() {
                // SAFETY: the step's regions lie within the operands and the workspace, which outlast the work.
                result = unsafe { action.run(StreamRole::Main, device, operands, &buffers) };
            }
        });
        result
    }

    fn compose(
        &mut self,
        problem: &Problem,
        strategy: Option<Strategy>,
        counts: Option<&[usize]>,
        run: impl FnMut(&Action),
    ) -> usize {
        let strategy = self.caps.resolve(problem, strategy);
        let mut sink = Immediate { run, message_lists: &mut self.message_lists };
        compose_into(&mut sink, problem, counts, &self.caps, strategy).0
    }
}

impl<F: FnMut(&Action)> Sink for Immediate<'_, F> {
    fn push(&mut self, _: StreamRole, action: Action) {
        (self.run)(&action);
        if let Action::Collective(Collective::SendRecv { sends, receives }) = action {
            self.message_lists.extend([sends, receives]);
        } else if let Action::Collective(Collective::Uneven { blocks, .. }) = action {
            self.message_lists.push(blocks);
        }
    }

    fn message_list(&mut self) -> Vec<Message> {
        let mut list = self.message_lists.pop().unwrap_or_default();
        list.clear();
        list
    }
}
