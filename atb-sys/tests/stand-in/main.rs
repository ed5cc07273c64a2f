//! The real shim against the stand-in libraries that `scripts/simulate ascend` provides.

mod dtypes;
mod guards;
mod harness;
mod loading;
mod operations;
mod quantised;
mod raw;
mod statuses;
