//! Dense tensors as ATB takes them.

use std::ffi::c_void;
use std::{fmt, ptr};

use crate::{Error, Result, ffi};

/// An `aclDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataType(pub i32);

#[allow(missing_docs)]
impl DataType {
    pub const UNDEFINED: Self = Self(-1);
    pub const FLOAT: Self = Self(0);
    pub const FLOAT16: Self = Self(1);
    pub const INT8: Self = Self(2);
    pub const INT32: Self = Self(3);
    pub const INT16: Self = Self(6);
    pub const INT64: Self = Self(9);
    pub const UINT64: Self = Self(10);
    pub const BF16: Self = Self(27);

    /// The bytes of an element, for the types above.
    pub fn size(self) -> Option<u64> {
        match self {
            Self::INT8 => Some(1),
            Self::FLOAT16 | Self::BF16 | Self::INT16 => Some(2),
            Self::FLOAT | Self::INT32 => Some(4),
            Self::INT64 | Self::UINT64 => Some(8),
            _ => None,
        }
    }
}

/// An `aclFormat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format(pub i32);

impl Format {
    /// Row-major.
    pub const ND: Self = Self(2);
    /// The cube unit's tiled layout, for weights.
    pub const FRACTAL_NZ: Self = Self(29);

    /// The rows and columns of a `FRACTAL_NZ` tile of int8. A matrix is stored as strips of that many columns, each
    /// row-major.
    pub const INT8_TILE: [usize; 2] = [16, 32];
}

/// A dense tensor: its dtype, format and shape, and perhaps its device address.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Tensor(pub(crate) ffi::coc_atb_tensor);

impl Tensor {
    /// What holds the place of an optional input, such as a quantisation offset.
    pub const ABSENT: Self = Self(ffi::coc_atb_tensor {
        dtype: DataType::UNDEFINED.0,
        format: Format::ND.0,
        dim_count: 0,
        dims: [0; ffi::COC_ATB_MAX_DIMS as usize],
        data: ptr::null_mut(),
        bytes: 0,
    });

    /// A row-major tensor at `data`, which may be null if only its shape matters.
    pub fn new(data: *mut c_void, dtype: DataType, dims: &[usize]) -> Result<Self> {
        let refuse = |why: &str| Error::Refused(format!("a tensor of {dtype:?} and shape {dims:?} {why}"));
        let mut raw =
            ffi::coc_atb_tensor { dtype: dtype.0, data, dim_count: dims.len() as u64, ..Self::ABSENT.0 };
        if !(1..=raw.dims.len()).contains(&dims.len()) {
            return Err(refuse("does not have 1 to 8 dimensions"));
        }
        raw.bytes = dtype.size().ok_or_else(|| refuse("has an unknown dtype"))?;
        for (slot, &extent) in raw.dims.iter_mut().zip(dims) {
            // ATB's kernels narrow extents to 32 bits before they check them.
            *slot = i32::try_from(extent).map_err(|_| refuse("has an extent of 2^31 or more"))?.into();
            raw.bytes = raw.bytes.checked_mul(extent as u64).ok_or_else(|| refuse("is too large"))?;
        }
        Ok(Self(raw))
    }

    /// The same tensor in another format.
    pub fn with_format(self, format: Format) -> Self {
        Self(ffi::coc_atb_tensor { format: format.0, ..self.0 })
    }

    /// The elements' type.
    pub fn dtype(&self) -> DataType {
        DataType(self.0.dtype)
    }

    /// How the elements are laid out.
    pub fn format(&self) -> Format {
        Format(self.0.format)
    }

    /// The extents.
    pub fn dims(&self) -> &[i64] {
        &self.0.dims[..self.0.dim_count as usize]
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {:?}", self.dims(), self.dtype())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_that_atb_would_narrow_or_overflow_are_refused() {
        let tensor = |dims: &[usize]| Tensor::new(ptr::null_mut(), DataType::BF16, dims);
        assert_eq!(tensor(&[3, 5]).unwrap().0.bytes, 30);
        for (dims, why) in [
            (&[(1 << 32) + 64, 256][..], "2^31 or more"),
            (&[1 << 30; 3], "too large"),
            (&[1; 9], "1 to 8 dimensions"),
            (&[], "1 to 8 dimensions"),
        ] {
            assert!(tensor(dims).unwrap_err().to_string().contains(why), "{dims:?}");
        }
    }
}
