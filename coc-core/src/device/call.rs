//! One call on a device: its streams, events and memory.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use super::handles::{CompletionEvent, OwnedEvent, OwnedStream};
use super::memory::{MemoryBlock, MemoryPool};
use super::runtime::Runtime;
use crate::{Access, Allocation, Matrix, Owner, Result, Strategy, Stream, StreamRole, require};

/// What the calls of one backend use, one call at a time.
pub(super) struct Resources<R: Runtime> {
    /// Each stream's scratch, each stream's staging, then the workspace.
    areas: [Option<Arc<MemoryBlock<R>>>; WORKSPACE + 1],
    /// The bytes of those, and of outgrown ones that a graph still uses.
    pub area_bytes: Arc<AtomicUsize>,
    graphs: Vec<GraphMemory>,
    /// Held until the call has recorded the completion event.
    held_for_call: Vec<Owner>,
    events: Vec<OwnedEvent<R>>,
    /// Orders two streams where the schedule has no event for that.
    handover: OwnedEvent<R>,
    side: OwnedStream<R>,
    comm: OwnedStream<R>,
    /// The last call's stream and thread. CUDA's per-thread handle names another stream on each thread.
    last_stream: Option<(Stream, ThreadId)>,
    completion: Arc<CompletionEvent<R>>,
    pool: Arc<MemoryPool<R>>,
}

/// What a captured graph uses.
struct GraphMemory {
    lifetime: Weak<()>,
    /// The stream of the last call that was captured into it.
    last_stream: Stream,
    /// By address.
    memory: HashMap<usize, Owner>,
}

const STAGING: usize = StreamRole::ALL.len();
const WORKSPACE: usize = 2 * STAGING;

impl<R: Runtime> Resources<R> {
    pub fn new(pool: &Arc<MemoryPool<R>>, completion: &Arc<CompletionEvent<R>>) -> Result<Self> {
        Ok(Self {
            areas: Default::default(),
            area_bytes: Arc::default(),
            graphs: Vec::new(),
            held_for_call: Vec::new(),
            events: Vec::new(),
            handover: OwnedEvent::new(&pool.runtime)?,
            side: OwnedStream::new(&pool.runtime, StreamRole::Side)?,
            comm: OwnedStream::new(&pool.runtime, StreamRole::Comm)?,
            last_stream: None,
            completion: completion.clone(),
            pool: pool.clone(),
        })
    }

    /// Lets go of the memory of graphs that can no longer run. Freeing it may wait for the device.
    pub fn release_dead_graphs(&mut self) {
        self.graphs.retain(|graph| graph.lifetime.strong_count() > 0);
    }

    pub fn has_live_graphs(&self) -> bool {
        self.graphs.iter().any(|graph| graph.lifetime.strong_count() > 0)
    }

    /// Returns the graph's index. A capture can fork, and calls on its streams share the workspace and the peers'
    /// channels, so `stream` first waits for the graph's last call.
    fn enter_graph(&mut self, lifetime: Weak<()>, stream: Stream) -> Result<usize> {
        let Some(index) = self.graphs.iter().rposition(|graph| graph.lifetime.ptr_eq(&lifetime)) else {
            self.graphs.push(GraphMemory { lifetime, last_stream: stream, memory: HashMap::new() });
            return Ok(self.graphs.len() - 1);
        };
        let last = std::mem::replace(&mut self.graphs[index].last_stream, stream);
        if last != stream {
            self.handover.record(last)?;
            self.handover.stream_wait(stream)?;
        }
        Ok(index)
    }
}

/// A call in progress, pointed at one of its streams.
pub struct CallScope<'a, R: Runtime> {
    resources: &'a mut Resources<R>,
    pub(super) main: Stream,
    role: StreamRole,
    /// The index of the graph that the call is being captured into.
    graph: Option<usize>,
    /// The plan's GEMM algorithm.
    pub algorithm: u32,
    /// The plan's arrangement, which tells whether collectives may be running beside this stream.
    pub strategy: Strategy,
    /// Whether a product may be rounded to the tensors' dtype before its activation or gate, as in `fast` mode.
    pub may_round_early: bool,
    /// Whether memory grows by more than is asked for, so that calls that were not reserved seldom allocate.
    pub(super) grows_ahead: bool,
    /// Until the call reaches its end, the main stream may not have waited for the others.
    unfinished: bool,
    /// By role: whether this call has made the stream wait for another, and so must join it.
    forked: [bool; StreamRole::ALL.len()],
}

impl<'a, R: Runtime> CallScope<'a, R> {
    /// Starts a call, after all earlier ones or, if it is being captured, after those of its graph.
    ///
    /// # Safety
    ///
    /// The stream must be valid until the call's work has ended.
    pub(super) unsafe fn begin(resources: &'a mut Resources<R>, stream: Option<Stream>) -> Result<Self> {
        let runtime = &resources.pool.runtime;
        let main = stream.unwrap_or(resources.pool.stream.raw);
        // SAFETY: the caller gives a valid stream, or else it is the pool's.
        let capturing = stream.is_some() && unsafe { runtime.is_capturing(main)? };
        let current = Some((main, thread::current().id()));
        if !capturing && resources.last_stream != current {
            // SAFETY: the stream is the caller's valid one, or the pool's.
            unsafe { runtime.check_stream(main)? };
            resources.completion.stream_wait(main)?;
            resources.last_stream = current;
        }
        // SAFETY: the caller gives a valid stream, which is being captured.
        let lifetime = capturing.then(|| unsafe { runtime.graph_lifetime(main) }).transpose()?;
        let graph = lifetime.map(|lifetime| resources.enter_graph(lifetime, main)).transpose()?;
        let (role, algorithm, forked) = (StreamRole::Main, 0, Default::default());
        Ok(Self {
            resources,
            main,
            role,
            graph,
            algorithm,
            strategy: Strategy::Unfused,
            may_round_early: false,
            grows_ahead: true,
            unfinished: true,
            forked,
        })
    }

    /// Ends a call whose main stream has waited for the others.
    pub(super) fn finish(mut self) -> Result<()> {
        self.mark_end()?;
        self.unfinished = false;
        Ok(())
    }

    /// Records the completion event behind all that is on the main stream so far.
    pub(super) fn mark_end(&self) -> Result<()> {
        if self.is_capturing() { Ok(()) } else { self.resources.completion.record(self.main) }
    }

    /// Which of the call's streams this is.
    pub fn stream_role(&self) -> StreamRole {
        self.role
    }

    /// That stream's handle.
    pub fn stream(&self) -> Stream {
        match self.role {
            StreamRole::Main => self.main,
            StreamRole::Side => self.resources.side.raw,
            StreamRole::Comm => self.resources.comm.raw,
        }
    }

    /// Whether the call is being captured into a graph.
    pub fn is_capturing(&self) -> bool {
        self.graph.is_some()
    }

    /// Memory that only this stream uses, aligned to 256. Asking again may give the same bytes.
    pub fn scratch(&mut self, bytes: usize) -> Result<*mut u8> {
        self.area(self.role as usize, bytes)
    }

    /// As `scratch`, but other bytes: for operands that one kernel stages for another, which may use the scratch.
    pub fn staging(&mut self, bytes: usize) -> Result<*mut u8> {
        self.area(STAGING + self.role as usize, bytes)
    }

    /// The call's workspace, aligned to 256. Only a fused kernel and `reserve` may ask for it, on the main stream.
    pub fn workspace(&mut self, bytes: usize) -> Result<*mut u8> {
        self.area(WORKSPACE, bytes)
    }

    /// An error if the call is being captured, for something that a graph cannot do.
    pub fn refuse_during_capture(&self, what: impl std::fmt::Display) -> Result<()> {
        require!(!self.is_capturing(), "cannot {what} during graph capture: call reserve before capturing")
    }

    fn area(&mut self, index: usize, bytes: usize) -> Result<*mut u8> {
        let present = self.resources.areas[index].as_ref().map_or(0, |block| block.bytes);
        if bytes > present {
            self.refuse_during_capture(format_args!("grow the workspace from {present} to {bytes} bytes"))?;
            self.resources.release_dead_graphs();
            let bytes = if self.grows_ahead { bytes.max(present + present / 2) } else { bytes };
            let grown = self.resources.pool.allocate(bytes, &self.resources.area_bytes)?;
            grown.record_use(&self.resources.completion, Access::Write, self.stream())?;
            let outgrown = self.resources.areas[index].replace(grown);
            self.resources.held_for_call.extend(outgrown.map(|block| block as Owner));
        }
        let Some(block) = &self.resources.areas[index] else { return Ok(std::ptr::null_mut()) };
        if let Some(graph) = self.graph {
            self.resources.graphs[graph].memory.entry(block.ptr().addr()).or_insert_with(|| block.clone());
        }
        Ok(block.ptr())
    }

    pub(super) fn on(&mut self, role: StreamRole) -> &mut Self {
        self.role = role;
        self
    }

    pub(super) fn prepare_events(&mut self, count: usize) -> Result<()> {
        let Resources { events, pool, .. } = &mut *self.resources;
        (events.len()..count).try_for_each(|_| OwnedEvent::new(&pool.runtime).map(|event| events.push(event)))
    }

    pub(super) fn record(&self, event: usize) -> Result<()> {
        self.resources.events[event].record(self.stream())
    }

    pub(super) fn stream_wait(&mut self, event: usize) -> Result<()> {
        self.forked[self.role as usize] = true;
        self.resources.events[event].stream_wait(self.stream())
    }

    /// `use_tensor` for a tensor that the caller's kernel brings, and may drop before the call has ended.
    pub(super) fn retain(&mut self, owner: &Owner, output: Matrix) -> Result<()> {
        self.resources.held_for_call.push(owner.clone());
        self.use_tensor(owner, &[output])
    }

    /// Orders this call, which writes `outputs`, after the tensor's other users. The memory is kept until
    /// this call has ended. An owner that is not a block is a `BorrowedWorkspace`, which needs neither.
    pub(super) fn use_tensor(&mut self, owner: &Owner, outputs: &[Matrix]) -> Result<()> {
        if let Some(graph) = self.graph {
            let memory = &mut self.resources.graphs[graph].memory;
            memory.entry(Arc::as_ptr(owner).addr()).or_insert_with(|| owner.clone());
        } else if let Some(block) = (&**owner as &dyn Any).downcast_ref::<MemoryBlock<R>>() {
            block.record_use(&self.resources.completion, block.access(outputs), self.main)?;
        }
        Ok(())
    }

    /// Makes `later` wait for the point that `earlier` has reached.
    pub(super) fn order(&mut self, earlier: StreamRole, later: StreamRole) -> Result<()> {
        let [from, to] = [earlier, later].map(|role| self.on(role).stream());
        self.resources.handover.record(from)?;
        self.forked[later as usize] = true;
        self.resources.handover.stream_wait(to)
    }

    /// Joins the streams of a call that failed half-way, so that the completion event covers what it queued.
    fn join_streams(&mut self) -> Result<()> {
        for role in [StreamRole::Side, StreamRole::Comm] {
            if self.forked[role as usize] {
                self.order(role, StreamRole::Main)?;
            }
        }
        self.mark_end()
    }

    pub(super) fn mark_stuck(&self) {
        self.resources.completion.mark_stuck();
    }
}

impl<R: Runtime> Drop for CallScope<'_, R> {
    fn drop(&mut self) {
        if self.unfinished && self.join_streams().is_err() && !self.is_capturing() {
            self.mark_stuck();
        }
        self.resources.held_for_call.clear();
    }
}
