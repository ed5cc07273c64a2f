//! A schedule's steps, and how they are queued.

use std::ops::Range;

use super::{Buffers, Region};
use crate::{Collective, Error, Kernel, Operands, Primitives, Result, Strategy, StreamRole, Sum};

/// What one step does.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// A local computation.
    Kernel(Kernel<Region>),
    /// Communication.
    Collective(Collective),
    /// A sum with a part on each rank, of which it names this rank's. One kernel of the backend's moves the parts,
    /// adds them in rank order and finishes them.
    PeerSum(Sum<Region>),
    /// The caller's kernel, always on the main stream.
    UserKernel {
        /// Which of the M rows `region` stands for.
        rows: Range<usize>,
        /// What it reads or writes.
        region: Region,
        /// Whether it writes partials, rather than reading gathered rows.
        writes: bool,
    },
    /// Marks this point of the stream.
    Record(usize),
    /// Holds the stream back until a marked point.
    Wait(usize),
}

/// An action on a stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// Where it is queued.
    pub stream: StreamRole,
    /// What it does.
    pub action: Action,
}

/// One rank's steps for one problem, in the order in which they are queued.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    pub(super) strategy: Strategy,
    pub(super) steps: Vec<Step>,
    pub(super) workspace_bytes: usize,
    pub(super) window_bytes: usize,
    pub(super) events: usize,
}

impl Schedule {
    /// The alignment that the workspace must have. Each buffer in it keeps that alignment.
    pub const ALIGNMENT: usize = 256;

    /// The arrangement that it follows.
    pub fn strategy(&self) -> Strategy {
        self.strategy
    }

    /// The steps.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Whether it has a step of [`Action::PeerSum`], which is then its last and its only one that waits for peers.
    pub fn has_peer_sum(&self) -> bool {
        self.steps.last().is_some_and(|step| matches!(step.action, Action::PeerSum(_)))
    }

    /// The workspace that it needs on a device that has no window.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes + self.window_bytes
    }

    /// The end of that workspace, which a window replaces.
    pub fn window_bytes(&self) -> usize {
        self.window_bytes
    }

    /// The events that it needs, numbered from 0.
    pub fn events(&self) -> usize {
        self.events
    }

    /// Queues every step on `device`.
    ///
    /// # Safety
    ///
    /// `operands` must fit the problem, and `workspace` have `workspace_bytes` bytes, less those in the device's
    /// window, that nothing else uses. All must be valid until the work has ended.
    pub unsafe fn run(
        &self,
        device: &mut dyn Primitives,
        operands: &mut Operands,
        workspace: *mut u8,
    ) -> Result<()> {
        let window = device.window().unwrap_or(workspace.wrapping_add(self.workspace_bytes));
        let is_overlapped = self.strategy.is_overlapped();
        let buffers = Buffers { operands: operands.matrices, workspace, window, is_overlapped };
        // SAFETY: the steps' regions lie within the operands and the workspace, which outlast the work.
        self.steps
            .iter()
            .try_for_each(|step| unsafe { step.action.run(step.stream, device, operands, &buffers) })
    }
}

impl Action {
    /// # Safety
    ///
    /// Its regions, as `buffers` resolves them, must be valid until the work has ended.
    pub(super) unsafe fn run(
        &self,
        stream: StreamRole,
        device: &mut dyn Primitives,
        operands: &mut Operands,
        buffers: &Buffers,
    ) -> Result<()> {
        match self {
            Self::Kernel(kernel) => kernel
                .map(|region| buffers.resolve(region))
                // SAFETY: the regions outlast the work, and the composer keeps the kernel's rules.
                .without_empty_extents(|kernel| unsafe { device.launch(stream, kernel) }),
            // SAFETY: the regions outlast the work.
            Self::Collective(collective) => unsafe { device.communicate(stream, collective, buffers) },
            Self::PeerSum(sum) => {
                let sum = sum.map_with_access(|region, _| buffers.resolve(region));
                // SAFETY: the regions outlast the work, and the composer keeps the kernel's rules.
                unsafe { device.peer_sum(stream, &sum) }
            }
            Self::UserKernel { rows, region, .. } => {
                let kernel =
                    operands.user_kernel.as_mut().ok_or_else(|| Error::invalid("no kernel was given"))?;
                kernel(device, rows.clone(), buffers.resolve(*region))
            }
            Self::Record(event) => device.record(stream, *event),
            Self::Wait(event) => device.wait(stream, *event),
        }
    }
}
