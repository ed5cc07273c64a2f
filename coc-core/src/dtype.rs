//! Element types.

use half::{bf16, f16};

use crate::Result;

crate::named_enum! {
    /// The type of a tensor's elements.
    pub enum DType ("dtype", exhaustive as Scalar) {
        /// IEEE half precision.
        F16 = "f16",
        /// bfloat16.
        BF16 = "bf16",
        /// IEEE single precision.
        F32 = "f32",
    }
}

impl DType {
    /// The bytes that one element takes.
    pub const fn size(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
        }
    }

    /// Fails for a dtype that can be moved, but not multiplied or added.
    #[doc(hidden)]
    pub fn float(self) -> Result<Float> {
        match self {
            Self::F16 => Ok(Float::F16),
            Self::BF16 => Ok(Float::BF16),
            Self::F32 => Ok(Float::F32),
        }
    }
}

/// The dtypes that GEMMs, sums and epilogues compute on. Code that does arithmetic matches on this, so a
/// dtype that is only moved never reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Float {
    F16,
    BF16,
    F32,
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for half::f16 {}
    impl Sealed for half::bf16 {}
    impl Sealed for f32 {}
}

/// A Rust type that tensors can hold: `f32`, `f16` or `bf16`.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The matching [`DType`].
    const DTYPE: DType;
}

impl Element for f16 {
    const DTYPE: DType = DType::F16;
}

impl Element for bf16 {
    const DTYPE: DType = DType::BF16;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;
}
