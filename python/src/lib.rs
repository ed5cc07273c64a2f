//! The native half of the Python package `coc_ops`.
//!
//! | File | Job |
//! |---|---|
//! | `ops`, `reserve`, `prepare` | the functions that the package calls; `ops::execute` shows a whole call |
//! | `request`, `counts` | Python's arguments as a `Request` |
//! | `values`, `prepared` | the tensors and numbers that `prepare` takes, and the weight that it gives |
//! | `packed` | that weight as the arguments of a PyTorch operator |
//! | `checkpoint` | a rank's shards of a safetensors checkpoint |
//! | `call` | the steps of a call: add the tensors, release the GIL, run or refuse |
//! | `argument`, `strided` | one tensor as a view, packed if its strides need that |
//! | `importer`, `torch`, `dlpack`, `numpy`, `dtypes` | where a producer's tensor is, and of what type |
//! | `parts` | gathers of elements that are wider than the library's |
//! | `member`, `store`, `mock` | joining and leaving a domain, real or mocked |
//! | `wait`, `errors`, `logs` | waits that Ctrl-C ends, exceptions, and Python's `logging` |
#![cfg(feature = "extension")]

mod argument;
mod call;
mod checkpoint;
mod counts;
mod dlpack;
mod dtypes;
mod errors;
mod importer;
mod logs;
mod member;
mod mock;
mod numpy;
mod ops;
mod packed;
mod parts;
mod prepare;
mod prepared;
mod request;
mod reserve;
mod store;
mod strided;
mod torch;
mod values;
mod wait;

#[pyo3::pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        checkpoint::Checkpoint,
        logs::flush_logs,
        member::{JoinOptions, Member, note_fork},
        mock::Mock,
        ops::{execute, kernel, refuse, save_case},
        packed::Packing,
        prepare::prepare,
        prepared::PreparedWeight,
        reserve::outline,
    };

    #[pymodule_export]
    const COUNTED: &str = crate::errors::COUNTED;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn row_block(rows: usize, ranks: usize, rank: usize) -> (usize, usize) {
        let block = coc_ops::row_block(rows, ranks, rank);
        (block.start, block.end)
    }
}
