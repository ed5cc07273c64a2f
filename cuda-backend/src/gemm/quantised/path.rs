//! Which way a product with a quantised weight takes.

use coc_core::DType;
use coc_core::quant::QuantGemm;

use crate::api::Blas;
use crate::gemm::cublaslt::{Scaling, takes_epilogue};
use crate::gemm::staging::Staging;
use crate::gpu::DeviceProps;
use crate::kernels::quantised::{FP8_BLOCK, Layout, Native, TILE_ROWS, few_rows_limit};
use crate::kernels::{WIDE_BYTES, has_aligned_rows};

/// cuBLAS 13.0 refuses more rows of int8.
const MAX_BLAS_ROWS: usize = 1 << 16;
/// Rows of 16-bit results are then multiples of 16 bytes.
const BLAS_FEATURE_GRAIN: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Path {
    /// cuBLASLt multiplies the codes, applies the scales and writes the output.
    Direct(Scaling),
    /// cuBLASLt multiplies the codes into f32 or i32, and our kernel does the rest.
    Staged(Scaling),
    FewRows,
    /// Slabs of the weight are widened for the float GEMM.
    General,
}

/// What cuBLASLt can do with codes on this GPU.
#[derive(Clone, Copy)]
pub(in crate::gemm) struct Support {
    int8: bool,
    fp8: bool,
    /// Scales for each row and column, and for blocks.
    fp8_tables: bool,
}

impl Support {
    pub(in crate::gemm) fn new(props: &DeviceProps, blas: &Blas) -> Self {
        let version = blas.version_code();
        Self {
            // The first release of cuBLAS 13 can give wrong int8 products.
            int8: !(130000..130002).contains(&version),
            fp8: props.architecture >= 89,
            fp8_tables: props.architecture == 90 && version >= 120900,
        }
    }

    /// The paths that suit `gemm` at some number of rows, the best first. cuBLASLt may still refuse its own.
    pub(super) fn paths(self, gemm: &QuantGemm) -> impl Iterator<Item = Path> + use<> {
        let [direct, staged] = self.scalings(gemm);
        let is_direct = takes_epilogue(DType::F8E4M3, gemm.epilogue, gemm.out.dtype)
            && has_aligned_rows(gemm.out, WIDE_BYTES)
            && gemm.epilogue.bias.is_none_or(|bias| has_aligned_rows(bias, WIDE_BYTES));
        let few_rows = (few_rows_limit(gemm) > 0).then_some(Path::FewRows);
        let direct = direct.filter(|_| is_direct).map(Path::Direct);
        [direct, staged.map(Path::Staged), few_rows, Some(Path::General)].into_iter().flatten()
    }

    /// What cuBLASLt would be given on the direct path, and on the staged one.
    fn scalings(self, gemm: &QuantGemm) -> [Option<Scaling>; 2] {
        let (format, n) = (gemm.packing.format, gemm.packing.n as usize);
        // Tensor cores add fp8 products with about 14 bits, which is too few for an f32 input's tolerance.
        let fp8 = self.fp8 && gemm.dtype != DType::F32;
        // Gathered rows have their owners' scales, which may differ.
        let has_two_scales = format.block_size(n) == n && gemm.given.is_some() && !gemm.has_quantised_rows();
        let is_aligned = gemm.extents().2.is_multiple_of(BLAS_FEATURE_GRAIN);
        match Layout::of(&gemm.packing).native.filter(|_| is_aligned) {
            Some(Native::Int8) if self.int8 => [None, Some(Scaling::None)],
            Some(Native::Fp8) if fp8 && has_two_scales => [Some(Scaling::Tensor), Some(Scaling::None)],
            Some(Native::Fp8) if fp8 => [self.fp8_tables.then_some(Scaling::Vectors), Some(Scaling::None)],
            Some(Native::Fp8Blocks) if fp8 && self.fp8_tables && gemm.first_col.is_multiple_of(FP8_BLOCK) => {
                [Some(Scaling::Blocks); 2]
            }
            _ => [None; 2],
        }
    }
}

impl Path {
    /// The most rows that it takes at a time, which bounds its memory.
    pub(super) fn most_rows(self, gemm: &QuantGemm) -> usize {
        let (_, k, n) = gemm.extents();
        let fitting = |row_bytes: usize| Staging::new(DType::U8, usize::MAX, row_bytes).rows;
        let quantised_bytes = gemm.packing.row_layout().map(|layout| layout.bytes);
        let rows = quantised_bytes.map_or(usize::MAX, fitting);
        match self {
            Self::Direct(_) => rows.min(MAX_BLAS_ROWS),
            Self::Staged(_) => rows.min(MAX_BLAS_ROWS).min(fitting(n * size_of::<f32>())),
            Self::FewRows => few_rows_limit(gemm),
            Self::General => quantised_bytes.map_or(rows, |_| rows.min(fitting(k * gemm.dtype.size()))),
        }
    }

    /// How many of the rows of `gemm` it takes next. With 0 it leaves them to a later path.
    pub(super) fn next_rows(self, gemm: &QuantGemm) -> usize {
        let (left, most) = (gemm.out.rows, self.most_rows(gemm));
        match self {
            // Odd rows would be left over, and read the weight again.
            Self::Direct(Scaling::Blocks) | Self::Staged(Scaling::Blocks) if left <= TILE_ROWS => 0,
            Self::Direct(scaling) | Self::Staged(scaling) => scaling.whole_rows(left.min(most)),
            Self::FewRows if left > most => 0,
            Self::FewRows | Self::General => left.min(most),
        }
    }
}
