//! One call on a queueing device: its streams, events and memory.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use super::handles::{OwnedEvent, OwnedStream, Timeline};
use super::memory::{Access, Block, Pool};
use super::{Runtime, Vendor};
use crate::schedule::Buffers;
use crate::{Allocation, Collective, Error, Kernel, Matrix, Owner, Primitives, Result, Stream, StreamRole};

/// What the calls of one backend use in turn.
pub(super) struct Resources<R: Runtime> {
    /// Each lane's scratch, then the workspace.
    areas: [Option<Arc<Block<R>>>; WORKSPACE + 1],
    graphs: Vec<Graph>,
    /// Held until the call's end is on the timeline.
    held_for_call: Vec<Owner>,
    /// Owners of another make, held until the next synchronisation.
    pub foreign: HashMap<usize, Owner>,
    events: Vec<OwnedEvent<R>>,
    /// For the edges between lanes that are not a schedule's.
    handover: OwnedEvent<R>,
    side: OwnedStream<R>,
    comm: OwnedStream<R>,
    /// The thread counts, since one handle can name a stream for each thread.
    last_stream: Option<(Stream, ThreadId)>,
    timeline: Arc<Timeline<R>>,
    pool: Arc<Pool<R>>,
}

/// What a captured graph uses.
struct Graph {
    lifetime: Weak<()>,
    /// By address.
    memory: HashMap<usize, Owner>,
}

const WORKSPACE: usize = StreamRole::ALL.len();

impl<R: Runtime> Resources<R> {
    pub fn new(pool: &Arc<Pool<R>>, timeline: &Arc<Timeline<R>>) -> Result<Self> {
        Ok(Self {
            areas: Default::default(),
            graphs: Vec::new(),
            held_for_call: Vec::new(),
            foreign: HashMap::new(),
            events: Vec::new(),
            handover: OwnedEvent::new(&pool.runtime)?,
            side: OwnedStream::new(&pool.runtime, StreamRole::Side)?,
            comm: OwnedStream::new(&pool.runtime, StreamRole::Comm)?,
            last_stream: None,
            timeline: timeline.clone(),
            pool: pool.clone(),
        })
    }

    /// Lets go of the memory of graphs that can no longer run. Freeing it may wait for the device.
    pub fn release_dead_graphs(&mut self) {
        self.graphs.retain(|graph| graph.lifetime.strong_count() > 0);
    }

    fn graph_index(&mut self, lifetime: Weak<()>) -> usize {
        self.graphs.iter().rposition(|graph| graph.lifetime.ptr_eq(&lifetime)).unwrap_or_else(|| {
            self.graphs.push(Graph { lifetime, memory: HashMap::new() });
            self.graphs.len() - 1
        })
    }
}

/// One lane of a call in progress.
pub struct CallScope<'a, R: Runtime> {
    resources: &'a mut Resources<R>,
    main: Stream,
    lane: StreamRole,
    /// The index of the graph that the call is being captured into.
    graph: Option<usize>,
    pub(super) algorithm: u32,
    pub(super) overlapped: bool,
    /// The call has not reached its end: lanes may be unjoined.
    unfinished: bool,
    forked: [bool; StreamRole::ALL.len()],
}

impl<'a, R: Runtime> CallScope<'a, R> {
    /// Starts a call, after all earlier ones unless it is being captured.
    ///
    /// # Safety
    ///
    /// The stream must be valid until the call's work has ended.
    pub(super) unsafe fn begin(resources: &'a mut Resources<R>, stream: Option<Stream>) -> Result<Self> {
        let runtime = &resources.pool.runtime;
        let main = stream.unwrap_or(resources.pool.stream.raw);
        // SAFETY: the caller vouches for the stream.
        let capturing = stream.is_some() && unsafe { runtime.is_capturing(main)? };
        let current = Some((main, thread::current().id()));
        if !capturing && resources.last_stream != current {
            // SAFETY: as above.
            unsafe { runtime.check_stream(main)? };
            resources.timeline.hold_back(main)?;
            resources.last_stream = current;
        }
        // SAFETY: the caller vouches for the stream, which is being captured.
        let lifetime = capturing.then(|| unsafe { runtime.graph_lifetime(main) }).transpose()?;
        let graph = lifetime.map(|lifetime| resources.graph_index(lifetime));
        let (lane, forked) = (StreamRole::Main, Default::default());
        Ok(Self { resources, main, lane, graph, algorithm: 0, overlapped: false, unfinished: true, forked })
    }

    /// Ends a call whose lanes are joined.
    pub(super) fn finish(mut self) -> Result<()> {
        self.mark_end()?;
        self.unfinished = false;
        Ok(())
    }

    /// Puts what has been queued on the main lane so far on the timeline.
    pub(super) fn mark_end(&self) -> Result<()> {
        if self.is_capturing() { Ok(()) } else { self.resources.timeline.extend(self.main) }
    }

    /// The lane.
    pub fn lane(&self) -> StreamRole {
        self.lane
    }

    /// The lane's stream.
    pub fn stream(&self) -> Stream {
        match self.lane {
            StreamRole::Main => self.main,
            StreamRole::Side => self.resources.side.raw,
            StreamRole::Comm => self.resources.comm.raw,
        }
    }

    /// Whether the call is being captured into a graph.
    pub fn is_capturing(&self) -> bool {
        self.graph.is_some()
    }

    /// The plan's matmul algorithm.
    pub fn algorithm(&self) -> u32 {
        self.algorithm
    }

    /// Whether collectives may be running beside this lane.
    pub fn is_overlapped(&self) -> bool {
        self.overlapped
    }

    /// Memory that only this lane uses, aligned to 256. Asking again may give the same bytes.
    pub fn scratch(&mut self, bytes: usize) -> Result<*mut u8> {
        self.area(self.lane as usize, bytes)
    }

    /// The call's workspace, aligned to 256. Only a fused kernel and `reserve` may ask for it, on the main lane.
    pub fn workspace(&mut self, bytes: usize) -> Result<*mut u8> {
        self.area(WORKSPACE, bytes)
    }

    /// An error if the call is being captured, for something that a graph cannot do.
    pub fn refuse_during_capture(&self, what: impl std::fmt::Display) -> Result<()> {
        if !self.is_capturing() {
            return Ok(());
        }
        Err(Error::invalid(format!("cannot {what} during graph capture: call reserve before capturing")))
    }

    fn area(&mut self, index: usize, bytes: usize) -> Result<*mut u8> {
        let present = self.resources.areas[index].as_ref().map_or(0, |block| block.bytes);
        if bytes > present {
            self.refuse_during_capture(format_args!("grow the workspace from {present} to {bytes} bytes"))?;
            self.resources.release_dead_graphs();
            let grown = self.resources.pool.allocate(bytes.max(present + present / 2))?;
            grown.pass_to(&self.resources.timeline, Access::Write, self.stream())?;
            let outgrown = self.resources.areas[index].replace(grown);
            self.resources.held_for_call.extend(outgrown.map(|block| block as Owner));
        }
        let Some(block) = &self.resources.areas[index] else { return Ok(std::ptr::null_mut()) };
        if let Some(graph) = self.graph {
            self.resources.graphs[graph].memory.entry(block.ptr().addr()).or_insert_with(|| block.clone());
        }
        Ok(block.ptr())
    }

    pub(super) fn on(&mut self, lane: StreamRole) -> &mut Self {
        self.lane = lane;
        self
    }

    pub(super) fn prepare_events(&mut self, count: usize) -> Result<()> {
        let Resources { events, pool, .. } = &mut *self.resources;
        (events.len()..count).try_for_each(|_| OwnedEvent::new(&pool.runtime).map(|event| events.push(event)))
    }

    /// Orders this call, which writes `outputs`, after the tensor's other users. The memory is kept until
    /// this call has ended.
    pub(super) fn use_tensor(&mut self, owner: &Owner, outputs: &[Matrix]) -> Result<()> {
        let allocation: &dyn Any = &**owner;
        let holders = match (self.graph, allocation.downcast_ref::<Block<R>>()) {
            (Some(graph), _) => &mut self.resources.graphs[graph].memory,
            (None, Some(block)) => {
                return block.pass_to(&self.resources.timeline, block.access(outputs), self.main);
            }
            (None, None) => &mut self.resources.foreign,
        };
        holders.entry(Arc::as_ptr(owner).addr()).or_insert_with(|| owner.clone());
        Ok(())
    }

    /// Holds back `later` until the point that `earlier` has reached.
    fn order(&mut self, earlier: StreamRole, later: StreamRole) -> Result<()> {
        let [from, to] = [earlier, later].map(|lane| self.on(lane).stream());
        self.resources.handover.record(from)?;
        self.forked[later as usize] = true;
        self.resources.handover.hold_back(to)
    }

    /// Joins the lanes of a call that failed half-way, so that the timeline covers what it queued.
    fn join_lanes(&mut self) -> Result<()> {
        for lane in [StreamRole::Side, StreamRole::Comm] {
            if self.forked[lane as usize] {
                self.order(lane, StreamRole::Main)?;
            }
        }
        self.mark_end()
    }

    pub(super) fn mark_stuck(&self) {
        self.resources.timeline.mark_stuck();
    }
}

impl<R: Runtime> Drop for CallScope<'_, R> {
    fn drop(&mut self) {
        if self.unfinished && self.join_lanes().is_err() && !self.is_capturing() {
            self.mark_stuck();
        }
        self.resources.held_for_call.clear();
    }
}

/// A call as the schedules see it.
pub(super) struct Lanes<'a, 'b, V: Vendor> {
    pub vendor: &'a V,
    pub queue: &'a mut CallScope<'b, V::Runtime>,
    /// What went wrong in `retain`, which cannot say so itself.
    pub deferred: Result<()>,
}

impl<V: Vendor> Primitives for Lanes<'_, '_, V> {
    unsafe fn launch(&mut self, lane: StreamRole, kernel: &Kernel) -> Result<()> {
        self.deferred.clone()?;
        // SAFETY: the caller's promise.
        unsafe { self.vendor.launch(kernel, self.queue.on(lane)) }
    }

    unsafe fn communicate(
        &mut self,
        lane: StreamRole,
        collective: &Collective,
        buffers: &Buffers,
    ) -> Result<()> {
        if lane == StreamRole::Main && !self.vendor.can_communicate_on(self.queue.main) {
            self.queue.order(StreamRole::Main, StreamRole::Comm)?;
            // SAFETY: the caller's promise, and the two events give it the same place in the main lane's order.
            unsafe { self.communicate(StreamRole::Comm, collective, buffers)? };
            return self.queue.order(StreamRole::Comm, StreamRole::Main);
        }
        // SAFETY: the caller's promise.
        unsafe { self.vendor.communicate(collective, buffers, self.queue.on(lane).stream()) }
            // A thread of the vendor's may still put it on the stream.
            .inspect_err(|_| self.queue.mark_stuck())
    }

    fn record(&mut self, lane: StreamRole, event: usize) -> Result<()> {
        let stream = self.queue.on(lane).stream();
        self.queue.resources.events[event].record(stream)
    }

    fn wait(&mut self, lane: StreamRole, event: usize) -> Result<()> {
        let stream = self.queue.on(lane).stream();
        self.queue.forked[lane as usize] = true;
        self.queue.resources.events[event].hold_back(stream)
    }

    fn retain(&mut self, owner: &Owner, output: Matrix) {
        self.queue.resources.held_for_call.push(owner.clone());
        if let Err(error) = self.queue.use_tensor(owner, &[output]) {
            self.deferred = Err(error);
        }
    }

    fn stream(&self) -> Option<Stream> {
        Some(self.queue.main)
    }
}
