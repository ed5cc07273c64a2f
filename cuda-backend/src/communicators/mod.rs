//! One rank's NCCL communicators: the domain's, those of its grids, and those of overlapped plans.
//!
//! An overlapped plan leaves most multiprocessors to its GEMMs. NCCL can bound its blocks only for a whole
//! communicator, so such plans have communicators of their own, and the unfused plan keeps NCCL's full speed.

mod calls;
mod connections;
mod family;
mod handles;
mod helper;
mod warm_up;
mod window;

use std::sync::{Arc, OnceLock};

use coc_core::schedule::{Buffer, Buffers, Schedule};
use coc_core::{
    Collective, DeviceMemory, Group, Link, Message, Problem, Reduction, Result, Strategy, Stream, all_gather,
    vendor_memory,
};
use parking_lot::Mutex;

use crate::api::Nccl;
use crate::api::nccl::Config;
use crate::gpu::Gpu;
use calls::{GroupedCall, Transfer};
use connections::RequiredConnections;
use family::Family;
use handles::{BOUNDED_CTAS, CommId};
use window::{WINDOW_BYTES, Window};

/// The most multiprocessors that NCCL takes beside the GEMMs of `strategy`, on `ranks` ranks.
pub(crate) fn multiprocessors_for_nccl(strategy: Strategy, ranks: usize) -> u32 {
    match strategy {
        Strategy::Overlapped { window: true, .. } => window::ctas(ranks),
        Strategy::Overlapped { window: false, .. } => BOUNDED_CTAS,
        Strategy::Unfused | Strategy::Fused => 0,
    }
}

pub(crate) struct Communicators {
    /// It is set by the first plan that wants one, and to `None` if the ranks can have none.
    window: OnceLock<Option<Window>>,
    main: Family,
    /// The groups that have a bounded communicator.
    bounded: Mutex<Vec<Group>>,
    gpu: Arc<Gpu>,
}

impl Communicators {
    /// Collective.
    pub(crate) fn join(nccl: &Arc<Nccl>, gpu: &Arc<Gpu>, link: &Arc<dyn Link>) -> Result<Self> {
        let (main, window) =
            (Family::new(nccl, gpu, link).inspect_err(|error| link.close(error))?, OnceLock::new());
        let id = main.share_id()?;
        main.on_helper(move |comms| comms.init(id, Config::new()))?;
        if let Some(reason) =
            all_gather(&**link, &window::obstacle(nccl, gpu, &**link))?.into_iter().flatten().next()
        {
            tracing::info!("overlapped plans use ordinary buffers, not an NCCL window: {reason}");
            window.get_or_init(|| None);
        }
        Ok(Self { window, main, bounded: Mutex::default(), gpu: gpu.clone() })
    }

    /// Collective over the whole domain.
    pub(crate) fn connect(&self, group: Group) -> Result<()> {
        self.main.on_helper(move |comms| comms.split(CommId { group, is_bounded: false }))
    }

    fn live_window(&self) -> Option<&Window> {
        self.window.get()?.as_ref()
    }

    fn families(&self) -> impl Iterator<Item = &Family> {
        [&self.main].into_iter().chain(self.live_window().map(|window| &window.family))
    }

    /// The size of the window, unless it is known that there can be none.
    pub(crate) fn window_bytes(&self) -> Option<usize> {
        (!matches!(self.window.get(), Some(None))).then_some(WINDOW_BYTES)
    }

    pub(crate) fn window(&self) -> Option<*mut u8> {
        self.live_window().map(Window::memory)
    }

    /// The groups whose bounded communicators an overlapped `schedule` lacks, in the same order on all ranks.
    fn lacking_groups(&self, problem: &Problem, schedule: &Schedule) -> impl Iterator<Item = Group> {
        let is_in_window = schedule.window_bytes() > 0 && self.window_bytes().is_some();
        // Messages name their peers by their ranks in the whole domain.
        let world = (problem.place().reduction == Reduction::Exact).then_some(self.main.world());
        let groups = <[Group; 2]>::from(problem.groups()).into_iter().chain(world);
        groups.filter(move |group| !is_in_window && group.size > 1 && !self.bounded.lock().contains(group))
    }

    pub(crate) fn lacks_overlap(&self, problem: &Problem, schedule: &Schedule) -> bool {
        (schedule.window_bytes() > 0 && self.window.get().is_none())
            || self.lacking_groups(problem, schedule).next().is_some()
    }

    /// Collective over the whole domain, with no work queued.
    pub(crate) fn connect_overlap(&self, problem: &Problem, schedule: &Schedule) -> Result<()> {
        if schedule.window_bytes() > 0 && self.window.get().is_none() {
            let window = Window::open(self.main.nccl(), &self.gpu, &self.main.link()?)?;
            self.window.get_or_init(|| window);
            // An abort that came just now has missed the window.
            self.main.check_open().inspect_err(|_| self.abort())?;
        }
        for group in self.lacking_groups(problem, schedule) {
            self.main.on_helper(move |comms| comms.split(CommId { group, is_bounded: true }))?;
            self.bounded.lock().push(group);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The regions and the stream must be valid until the work has ended.
    pub(crate) unsafe fn run(
        &self,
        collective: &Collective,
        buffers: &Buffers,
        stream: Stream,
    ) -> Result<()> {
        let (at, is_bounded) = (|region| buffers.resolve(region), buffers.is_overlapped);
        let grouped = |transfer: fn(usize) -> Transfer, own| {
            move |message: &Message| GroupedCall {
                transfer: transfer(message.peer),
                block: at(message.region),
                own,
            }
        };
        // SAFETY: the matrices are the caller's valid regions.
        unsafe {
            match collective {
                Collective::Native(call) => {
                    match self.live_window().filter(|_| matches!(call.send.buffer, Buffer::Window { .. })) {
                        Some(window) => window.family.collective(call.map(at), false, stream),
                        None => self.main.collective(call.map(at), is_bounded, stream),
                    }
                }
                Collective::Uneven { kind, own, blocks } => self.main.grouped(
                    blocks.iter().map(grouped(Transfer::rooted(*kind), Some(at(*own)))),
                    is_bounded,
                    stream,
                ),
                Collective::SendRecv { sends, receives } => {
                    let sends = sends.iter().map(grouped(Transfer::Send, None));
                    self.main.grouped(
                        sends.chain(receives.iter().map(grouped(Transfer::Recv, None))),
                        is_bounded,
                        stream,
                    )
                }
            }
        }
    }

    /// Collective: connects what `schedules` need at their own sizes and all smaller ones.
    ///
    /// # Safety
    ///
    /// `scratch` must give device memory of the size asked for, valid like the stream until the work has ended.
    pub(crate) unsafe fn warm_up(
        &self,
        schedules: &[Schedule],
        mut scratch: impl FnMut(usize) -> Result<*mut u8>,
        stream: Stream,
    ) -> Result<()> {
        let window = self.live_window();
        let is_in_window = |schedule: &&Schedule| window.is_some() && schedule.window_bytes() > 0;
        let others = schedules.iter().filter(|schedule| !is_in_window(schedule));
        let is_overlapped = others.clone().any(|schedule| schedule.strategy().is_overlapped());
        // A chunk may take any path that a whole call takes.
        let required = RequiredConnections::of(others);
        // SAFETY: the caller gives the scratch and the stream, and the window holds the blocks of its own schedules.
        unsafe {
            for is_bounded in [false].into_iter().chain(is_overlapped.then_some(true)) {
                self.main.warm_up(&required, is_bounded, &mut scratch, stream)?;
            }
            window.map_or(Ok(()), |window| {
                let required = RequiredConnections::of(schedules.iter().filter(is_in_window));
                window.family.warm_up(&required, false, |_| Ok(window.memory()), stream)
            })
        }
    }

    pub(crate) fn memory(&self) -> DeviceMemory {
        let (ours, nccls) =
            self.live_window().map_or((0, 0), |window| (WINDOW_BYTES, window.library_bytes()));
        vendor_memory(ours, nccls + self.main.connection_bytes())
    }

    pub(crate) fn is_in_call(&self) -> bool {
        self.families().any(Family::is_in_call)
    }

    pub(crate) fn health(&self) -> Result<()> {
        self.families().try_for_each(Family::health)
    }

    /// It does not wait, because NCCL then waits for other work on the GPU and for graphs to be destroyed.
    pub(crate) fn abort(&self) {
        self.main.abort();
        self.live_window().inspect(|window| window.family.abort());
    }
}
