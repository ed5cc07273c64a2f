//! One mocked rank: the faults that are due, and the record of its calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use coc_core::Call;
use parking_lot::Mutex;

use crate::{DType, ErrorKind, Op, Result, TensorView};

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
    /// The weight's shape, if the op has one.
    pub weight: Option<[usize; 2]>,
    /// The output's shape, if the op has one.
    pub output: Option<[usize; 2]>,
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

    /// Records `call`, and runs `body` with the fault that is due, after any delay.
    pub fn observe<T>(&self, call: &Call, body: impl FnOnce(Option<Fault>) -> Result<T>) -> Result<T> {
        let shape = |view: Option<TensorView>| view.map(|view| [view.rows(), view.cols()]);
        let recorded = RecordedCall {
            op: call.op,
            preparing: call.preparing,
            dtype: call.input.or(call.output).map(|view| view.dtype()),
            input: shape(call.input),
            weight: shape(call.linear.map(|linear| linear.parts().0)),
            output: shape(call.output),
            error: None,
        };
        let position = {
            let mut record = self.record.lock();
            record.push((self.rank, recorded));
            record.len() - 1
        };
        let index = self.entered.fetch_add(1, Ordering::Relaxed);
        let mut fatal = None;
        for &(_, _, fault) in
            self.faults.iter().filter(|(rank, call, _)| (*rank, *call) == (self.rank, index))
        {
            match fault {
                Fault::Delay(delay) => thread::sleep(delay),
                _ => fatal = Some(fault),
            }
        }
        body(fatal).inspect_err(|error| {
            if let Some((_, recorded)) = self.record.lock().get_mut(position) {
                recorded.error = Some(error.kind());
            }
        })
    }
}
