//! Composed and overlapped plans as data, written once for all devices.

mod builder;
mod compose;
mod cost;
mod print;
mod region;
#[cfg(test)]
mod tests;
mod transfers;

use std::ops::Range;

pub use cost::{BackendCaps, Rates};
pub use region::{Buffer, Buffers, Region};

use crate::{Collective, Error, Group, Kernel, Operands, Primitives, Problem, Result, Strategy, StreamRole};
use region::Scratch;

/// What one step does.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// A local computation.
    Kernel(Kernel<Region>),
    /// Communication.
    Collective(Collective),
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
    strategy: Strategy,
    steps: Vec<Step>,
    scratch: Vec<Scratch>,
    workspace_bytes: usize,
    events: usize,
}

impl Schedule {
    /// The alignment that the workspace must have. Each scratch buffer in it keeps that alignment.
    pub const ALIGNMENT: usize = 256;

    /// The schedule for `strategy`, or by the cost model if that is `None` or `Fused`.
    pub fn new(problem: &Problem, profile: &BackendCaps, strategy: Option<Strategy>) -> Self {
        compose::compose(problem, profile, profile.resolve(problem, strategy))
    }

    /// The arrangement that it follows.
    pub fn strategy(&self) -> Strategy {
        self.strategy
    }

    /// The steps.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The workspace that it needs.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The events that it needs, numbered from 0.
    pub fn events(&self) -> usize {
        self.events
    }

    /// The groups of its vendor collectives, with repeats.
    pub fn groups(&self) -> impl Iterator<Item = Group> {
        self.steps.iter().filter_map(|step| match step.action {
            Action::Collective(
                Collective::AllReduce { group, .. }
                | Collective::AllGather { group, .. }
                | Collective::ReduceScatter { group, .. },
            ) => Some(group),
            _ => None,
        })
    }

    /// A broken copy, with which tests show that a step is needed.
    pub fn without_step(&self, index: usize) -> Self {
        let mut broken = self.clone();
        broken.steps.remove(index);
        broken
    }

    /// Queues every step on `device`.
    ///
    /// # Safety
    ///
    /// `operands` must fit the problem, and `workspace` have `workspace_bytes` bytes that nothing
    /// else uses. All must be valid until the work has ended.
    pub unsafe fn run(
        &self,
        device: &mut dyn Primitives,
        operands: &mut Operands,
        workspace: *mut u8,
    ) -> Result<()> {
        let buffers = Buffers::new(operands, &self.scratch, workspace);
        for &Step { stream, ref action } in &self.steps {
            match action {
                Action::Kernel(kernel) => kernel
                    .map(|region| buffers.resolve(region))
                    // SAFETY: the regions lie within the buffers that the caller vouches for.
                    .without_empty_extents(|kernel| unsafe { device.launch(stream, kernel) })?,
                // SAFETY: as above.
                Action::Collective(collective) => unsafe {
                    device.communicate(stream, collective, &buffers)?
                },
                Action::UserKernel { rows, region, .. } => {
                    let visitor =
                        operands.visitor.as_mut().ok_or_else(|| Error::invalid("no kernel was given"))?;
                    visitor(device, rows.clone(), buffers.resolve(*region))?;
                }
                Action::Record(event) => device.record(stream, *event)?,
                Action::Wait(event) => device.wait(stream, *event)?,
            }
        }
        Ok(())
    }
}
