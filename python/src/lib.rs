//! The native half of the Python package `coc_ops`.
//!
//! | File | Job |
//! |---|---|
//! | `rank`, `board` | a rank's life: meeting the others, status, leaving |
//! | `ops`, `linear`, `sequence`, `case` | the operations' arguments |
//! | `call` | the path of a call: describe the tensors, release the GIL, run or refuse |
//! | `torch`, `dlpack` | a producer's tensor as a `strided::Strided` |
//! | `logs` | the library's log records in Python's `logging` |
//! | `mock` | mocked domains |
//! | `wait` | waits that Ctrl-C ends, and errors as exceptions |
#![cfg(feature = "extension")]

mod board;
mod call;
mod case;
mod dlpack;
mod linear;
mod logs;
mod mock;
mod ops;
mod rank;
mod sequence;
mod strided;
mod torch;
mod wait;

#[pyo3::pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::case::save_case;
    #[pymodule_export]
    use crate::logs::flush_logs;
    #[pymodule_export]
    use crate::mock::Mock;
    #[pymodule_export]
    use crate::ops::{collective, matmul, refuse, reserve, reserve_collective, tune};
    #[pymodule_export]
    use crate::rank::{Options, Rank, note_fork};
    #[pymodule_export]
    use crate::sequence::sequence_parallel;

    #[pymodule_export]
    const TOOK_TURN: &str = crate::call::TOOK_TURN;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn row_block(rows: usize, ranks: usize, rank: usize) -> (usize, usize) {
        let block = coc_ops::row_block(rows, ranks, rank);
        (block.start, block.end)
    }
}
