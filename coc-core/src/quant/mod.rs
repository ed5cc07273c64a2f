//! Prepared and quantised weights.
//!
//! ```text
//! Weight (the caller's tensors) -> HostWeight (checked) -> Backend::pack -> PreparedWeight
//! ```
//!
//! Only the backend knows how its bytes are laid out. All other code goes by the [`Packing`].

mod check;
mod format;
mod host;
mod kernels;
mod panels;
mod prepared;
mod slabs;
mod weight;

pub use format::{Codes, Format, InputCodes, InputFormat, InputQuant, Packing, RowLayout};
pub use host::{HostWeight, Packed, zeroed_bytes};
pub use kernels::{QuantGemm, Quantise};
pub use panels::{PANEL, Panels, SMALLEST_SAFE_BF16, has_tiny_bf16};
pub use prepared::PreparedWeight;
pub use slabs::{SlabStep, Slabs};
pub use weight::Weight;
