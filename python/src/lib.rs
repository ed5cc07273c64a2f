//! The native half of the Python package `coc_ops`. It only translates.
//!
//! | File | Job |
//! |---|---|
//! | `rank` | a rank's life: meeting the others, status, leaving |
//! | `ops`, `linear`, `sequence`, `case` | the operations' arguments |
//! | `call` | the path of a call: describe the tensors, release the GIL, run or refuse |
//! | `torch`, `dlpack` | a producer's tensor as a `strided::Strided` |
//! | `mock` | mocked domains |
//! | `wait` | waits that Ctrl-C ends, and errors as exceptions |
#![cfg(feature = "extension")]

mod call;
mod case;
mod dlpack;
mod linear;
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
    use crate::mock::Mock;
    #[pymodule_export]
    use crate::ops::{collective, matmul, refuse, reserve, reserve_collective, tune};
    #[pymodule_export]
    use crate::rank::{Options, Rank, note_fork};
    #[pymodule_export]
    use crate::sequence::sequence_parallel;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn row_block(rows: usize, ranks: usize, rank: usize) -> (usize, usize) {
        let block = coc_ops::row_block(rows, ranks, rank);
        (block.start, block.end)
    }
}
