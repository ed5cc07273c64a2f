//! The Rust type of each float dtype.

use coc_core::Float;
use half::{bf16, f16};

/// Evaluates `$body` with `$element` as the Rust type of the float `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            coc_core::Float::F16 => {
                type $element = half::f16;
                $body
            }
            coc_core::Float::BF16 => {
                type $element = half::bf16;
                $body
            }
            coc_core::Float::F32 => {
                type $element = f32;
                $body
            }
        }
    };
}
pub(crate) use with_element;

/// A type that vectors can load and store.
pub trait FloatElement: Copy + Default {
    const DTYPE: Float;
}

impl FloatElement for f16 {
    const DTYPE: Float = Float::F16;
}

impl FloatElement for bf16 {
    const DTYPE: Float = Float::BF16;
}

impl FloatElement for f32 {
    const DTYPE: Float = Float::F32;
}

#[inline(always)]
pub const fn element_size(dtype: Float) -> usize {
    with_element!(dtype, T => size_of::<T>())
}

/// Whether an element is the top half of an f32, so that a shift and a mask widen the two in a lane.
#[inline(always)]
pub const fn widens_in_pairs(dtype: Float) -> bool {
    match dtype {
        Float::BF16 => true,
        Float::F16 | Float::F32 => false,
    }
}
