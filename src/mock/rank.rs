//! One mocked rank: the faults that are due, and the record of its calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use coc_core::{Request, Role};
use parking_lot::Mutex;

use crate::{DType, Error, ErrorKind, Op, TensorView};

/// What happens to a rank as it enters a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// It is this late. Past the timeout, that is an error on every rank.
    Delay(Duration),
    /// It drops out of the domain, as if its process had been killed.
    Drop,
    /// Its call fails, as if its device had.
    Fail,
}

/// A call that a rank made. Shapes are `[rows, columns]`, as stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecordedCall {
    /// The operation.
    pub op: Op,
    /// Whether the call only reserved or tuned for it.
    pub preparing: bool,
    /// The dtype of its input, or else of its output.
    pub dtype: Option<DType>,
    /// The input's shape, if the op has one.
    pub input: Option<[usize; 2]>,
    /// The weight's shape, if the op has one. A quantised weight's is `[N, K]`.
    pub weight: Option<[usize; 2]>,
    /// The output's shape, if the op has one.
    pub output: Option<[usize; 2]>,
    /// The output's dtype, if the op has one.
    pub output_dtype: Option<DType>,
    /// Whether the linear is gated.
    pub gated: bool,
    /// The residual's shape, if the call has one.
    pub residual: Option<[usize; 2]>,
    /// The norm weight's shape, if the call has one.
    pub norm_weight: Option<[usize; 2]>,
    /// Each rank's rows, if the caller gave them.
    pub counts: Option<Vec<usize>>,
    /// How it failed, if it did.
    pub error: Option<ErrorKind>,
}

/// The calls of all ranks of a set, each with the rank that made it.
pub(super) type Record = Arc<Mutex<Vec<(usize, RecordedCall)>>>;

/// A context's tie to its mock.
#[derive(Clone)]
pub(crate) struct MockRank {
    rank: usize,
    entered: Arc<AtomicUsize>,
    /// Each with its rank, and the index of the call that it befalls.
    faults: Arc<[(usize, usize, Fault)]>,
    record: Record,
}

impl MockRank {
    pub(super) fn new(rank: usize, faults: &[(usize, usize, Fault)], record: Record) -> Self {
        Self { rank, entered: Arc::default(), faults: faults.into(), record }
    }

    /// Records `call`, which `rank` makes on one of its domains, and sleeps for any delay that is due.
    pub fn enter(&self, call: Call, rank: usize) -> Recording<'_> {
        let request = if let Call::Run(request) = call { Some(request) } else { None };
        let operand = |role| request?.operand(role);
        let shape = |role| operand(role).map(|view| [view.rows(), view.cols()]);
        let packing = request.and_then(|request| request.options.packing);
        let recorded = RecordedCall {
            op: call.op(),
            preparing: matches!(call, Call::Prepare(_)),
            dtype: operand(Role::Input).or(operand(Role::Output)).map(TensorView::dtype),
            input: shape(Role::Input),
            weight: packing.map(|it| [it.n as usize, it.k as usize]).or(shape(Role::Weight)),
            output: shape(Role::Output),
            output_dtype: operand(Role::Output).map(TensorView::dtype),
            gated: request.is_some_and(|request| request.options.gated),
            residual: shape(Role::Residual),
            norm_weight: shape(Role::NormWeight),
            counts: request.and_then(|request| request.counts).map(<[usize]>::to_vec),
            error: None,
        };
        let mut record = self.record.lock();
        let mut recording = Recording { record: &self.record, position: record.len(), injected: None };
        record.push((self.rank, recorded));
        drop(record);
        let due = (self.rank, self.entered.fetch_add(1, Ordering::Relaxed));
        for &(_, _, fault) in self.faults.iter().filter(|&&(rank, call, _)| (rank, call) == due) {
            let error = match fault {
                Fault::Delay(delay) => {
                    thread::sleep(delay);
                    continue;
                }
                Fault::Drop => Error::new(ErrorKind::PeerFailed, format!("rank {rank} died (injected)")),
                Fault::Fail => Error::backend("the device failed (injected)"),
            };
            recording.injected = Some(error.with_rank_at_fault(rank));
        }
        recording
    }
}

/// A call as it enters a context.
#[derive(Clone, Copy)]
pub(crate) enum Call<'a> {
    /// An op on tensors.
    Run(&'a Request<'a>),
    /// Reserving or tuning for an op.
    Prepare(Op),
    /// An op on the host, or one that was refused before it had operands.
    Bare(Op),
}

impl Call<'_> {
    pub fn op(self) -> Op {
        match self {
            Self::Run(request) => request.op,
            Self::Prepare(op) | Self::Bare(op) => op,
        }
    }
}

/// A call that is under way.
pub(crate) struct Recording<'a> {
    record: &'a Record,
    position: usize,
    /// The error with which the call is to fail.
    pub injected: Option<Error>,
}

impl Recording<'_> {
    pub fn note_error(self, error: &Error) {
        if let Some((_, recorded)) = self.record.lock().get_mut(self.position) {
            recorded.error = Some(error.kind());
        }
    }
}
