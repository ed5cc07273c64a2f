//! The layers against their unsharded forms, on the backend that `COC_TEST_BACKEND` names.

mod array;
mod attention;
mod batched;
mod checkpoint;
mod fixtures;
mod heads;
#[path = "../support/heap.rs"]
mod heap;
mod linear;
mod mesh;
mod prepared;
mod quantised;
mod ranks;
mod sequence;
mod sharded;
mod warm;
