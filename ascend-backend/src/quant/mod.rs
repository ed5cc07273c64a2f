//! Quantised weights: their layout on the device, the rounding of inputs, and the products.

mod codes;
mod operators;
mod product;
mod rows;
mod weight;

pub use product::multiply;
pub use rows::{Rows, quantise};
pub use weight::{StoredWeight, is_w8a8, pack, weight_only_group};
