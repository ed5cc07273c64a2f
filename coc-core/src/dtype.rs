//! Element types.

use half::{bf16, f16};

use crate::{Error, F8E4M3, Result, name_all};

crate::named_enum! {
    /// The type of a tensor's elements. Gathers and copies take any; the other ops take [`DType::FLOATS`].
    pub enum DType ("dtype", exhaustive as Scalar) {
        /// IEEE half precision.
        F16 = "f16",
        /// bfloat16.
        BF16 = "bf16",
        /// IEEE single precision.
        F32 = "f32",
        /// IEEE double precision.
        F64 = "f64",
        /// A signed byte.
        I8 = "i8",
        /// A signed integer of 16 bits.
        I16 = "i16",
        /// A signed integer of 32 bits.
        I32 = "i32",
        /// A signed integer of 64 bits.
        I64 = "i64",
        /// An unsigned byte.
        U8 = "u8",
        /// An unsigned integer of 16 bits.
        U16 = "u16",
        /// An unsigned integer of 32 bits.
        U32 = "u32",
        /// An unsigned integer of 64 bits.
        U64 = "u64",
        /// An 8-bit float, as [`F8E4M3`] holds it.
        F8E4M3 = "f8_e4m3",
    }
}

impl DType {
    /// The dtypes that can be multiplied and added.
    pub const FLOATS: &'static [Self] = &[Self::F16, Self::BF16, Self::F32];

    /// The bytes that one element takes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Fails for a dtype that can be moved, but not multiplied or added.
    #[doc(hidden)]
    pub fn float(self) -> Result<Float> {
        match self {
            Self::F16 => Ok(Float::F16),
            Self::BF16 => Ok(Float::BF16),
            Self::F32 => Ok(Float::F32),
            Self::F64
            | Self::I8
            | Self::I16
            | Self::I32
            | Self::I64
            | Self::U8
            | Self::U16
            | Self::U32
            | Self::U64
            | Self::F8E4M3 => Err(self.cannot_compute()),
        }
    }

    #[cold]
    fn cannot_compute(self) -> Error {
        let floats = name_all(Self::FLOATS, "or");
        Error::invalid(format!("{self} can only be gathered or copied: products and sums need {floats}"))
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
}

/// A Rust type that tensors can hold: `f32`, `f16`, `bf16`, [`F8E4M3`] or an integer.
///
/// `f64` is not one, so that a literal such as `1.0` is an `f32`. Gather it as `u64`.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The matching [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f16 => F16, bf16 => BF16, f32 => F32, F8E4M3 => F8E4M3);
elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
