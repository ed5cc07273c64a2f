//! Quantised weights in float64, written from their definition. Only `prepare` uses code of the library.

mod input;
mod parts;
mod weight;

pub use input::Rows;
pub use parts::{QuantOptions, QuantTensors};
pub use weight::{QuantWeight, Sums};
