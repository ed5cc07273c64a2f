//! The aclnn operators that only quantised linears use. Element-wise ones stretch extents of 1.

use std::ptr::null_mut;

use atb_sys::aclnn::Aclnn;
use atb_sys::{DataType, Format};
use coc_core::{DType, Result};

use crate::launcher::{Launcher, run_aclnn};
use crate::libraries::Checked;
use crate::view::{View, vendor_types};

/// Covers the fixed part of the quantised matmuls' workspace, which is 64 MiB in a tiling for few rows.
const MATMUL_MARGIN: usize = 80 << 20;
/// The weight-only matmul expands codes into rows of a multiple of this many elements.
const EXPANDED_ALIGNMENT: usize = 256;

impl Launcher<'_, '_> {
    pub fn abs(&mut self, x: View, out: View) -> Result<()> {
        run_aclnn!(self, [x, out], aclnnAbsGetWorkspaceSize(x, out), aclnnAbs)
    }

    /// Ties go to even.
    pub fn round(&mut self, x: View, out: View) -> Result<()> {
        run_aclnn!(self, [x, out], aclnnRoundGetWorkspaceSize(x, out), aclnnRound)
    }

    pub fn floor(&mut self, x: View, out: View) -> Result<()> {
        run_aclnn!(self, [x, out], aclnnFloorGetWorkspaceSize(x, out), aclnnFloor)
    }

    /// Nothing says what becomes of a NaN.
    pub fn clamp(&mut self, x: View, [least, most]: [f32; 2], out: View) -> Result<()> {
        let aclnn = &self.npu.libraries.aclnn;
        let (least, most) = (aclnn.scalar(least).checked()?, aclnn.scalar(most).checked()?);
        run_aclnn!(self, [x, out], aclnnClampGetWorkspaceSize(x, least.raw(), most.raw(), out), aclnnClamp)
    }

    /// `x + factor * y`.
    pub fn add_multiple(&mut self, x: View, factor: f32, y: View, out: View) -> Result<()> {
        let factor = self.npu.libraries.aclnn.scalar(factor).checked()?;
        run_aclnn!(self, [x, y, out], aclnnAddGetWorkspaceSize(x, y, factor.raw(), out), aclnnAdd)
    }

    pub fn divide(&mut self, x: View, y: View, out: View) -> Result<()> {
        run_aclnn!(self, [x, y, out], aclnnDivGetWorkspaceSize(x, y, out), aclnnDiv)
    }

    /// Keeps the bits of `mask` in the integers `x`. The result is those bits, whatever `out`'s dtype.
    pub fn keep_bits(&mut self, x: View, mask: u32, out: View) -> Result<()> {
        let mask = self.npu.libraries.aclnn.scalar_of_bits(mask.into(), vendor_types(x.dtype).0).checked()?;
        let out = out.reinterpreted(x.dtype);
        run_aclnn!(
            self,
            [x, out],
            aclnnBitwiseAndScalarGetWorkspaceSize(x, mask.raw(), out),
            aclnnBitwiseAndScalar
        )
    }

    /// A column with the largest of each row. Nothing says what becomes of a NaN.
    pub fn row_maxima(&mut self, x: View) -> Result<View> {
        let axes = self.npu.libraries.aclnn.axes(&[2]).checked()?;
        let out = self.temporary(x.dtype, [x.dims[0], x.dims[1], 1])?;
        run_aclnn!(self, [x, out], aclnnAmaxGetWorkspaceSize(x, axes.raw(), true, out), aclnnAmax)
            .map(|()| out)
    }

    /// A column with the f32 sum of each row.
    pub fn row_sums(&mut self, x: View) -> Result<View> {
        let (axes, dtype) = (self.npu.libraries.aclnn.axes(&[2]).checked()?, DataType::FLOAT.0);
        let out = self.temporary(DType::F32, [x.dims[0], x.dims[1], 1])?;
        run_aclnn!(
            self,
            [x, out],
            aclnnReduceSumGetWorkspaceSize(x, axes.raw(), true, dtype, out),
            aclnnReduceSum
        )
        .map(|()| out)
    }

    /// Rounds each dense row to int8, and returns the scales, which are all finite.
    ///
    /// The kernel divides by a row's largest magnitude, so a row of zeros gets any codes. Its scale is 0.
    pub fn dynamic_quant(&mut self, x: View, codes: View) -> Result<View> {
        let [raw, finite] = self.temporaries(DType::F32, [1, 1, x.dims[1]])?.map(View::as_vector);
        let (x, codes) = (x.as_matrix(), codes.as_matrix());
        run_aclnn!(
            self,
            [x, codes, raw],
            aclnnDynamicQuantGetWorkspaceSize(x, null_mut(), codes, raw),
            aclnnDynamicQuant
        )?;
        run_aclnn!(
            self,
            [raw, finite],
            aclnnNanToNumGetWorkspaceSize(raw, 0.0, 0.0, 0.0, finite),
            aclnnNanToNum
        )
        .map(|()| finite)
    }

    /// The product of dense int8 `x` and `weight`, which is `[N, K]`. With `row_scales` it is multiplied by those and
    /// by `scales`, and rounded once to 16 bits. Without, `out` takes the i32 sums.
    pub fn multiply_codes(
        &mut self,
        x: View,
        row_scales: Option<View>,
        weight: View,
        scales: View,
        out: View,
    ) -> Result<()> {
        if self.set_aside(MATMUL_MARGIN + out.elements() * DType::I32.size())? {
            return Ok(());
        }
        let (x, row_scales, scales) = (x.as_matrix(), row_scales.map(View::as_vector), scales.as_vector());
        let (out, none) = (out.as_matrix(), null_mut());
        macro_rules! run {
            ($plan:ident, $run:ident) => {
                run_aclnn!(
                    self,
                    [x, weight, row_scales, scales, out],
                    $plan(x, weight, row_scales, scales, none, none, none, none, none, false, true, 0, out),
                    $run
                )
            };
        }
        match weight.format() {
            Format::ND => run!(aclnnQuantMatmulV5GetWorkspaceSize, aclnnQuantMatmulV5),
            _ => run!(aclnnQuantMatmulWeightNzGetWorkspaceSize, aclnnQuantMatmulWeightNz),
        }
    }

    /// The product of dense `x` and `(weight + offsets) * scales`, all in `x`'s dtype. The weight is `[N, K]`, or i32
    /// with eight int4 codes each. The tables are `[N, groups]`, or `[N, 1]` if all groups are alike.
    pub fn multiply_weight_only(
        &mut self,
        x: View,
        weight: View,
        (offsets, scales): (Option<View>, View),
        group: usize,
        out: View,
    ) -> Result<()> {
        let dims = [1, out.dims[2], x.dims[2].div_ceil(group)];
        let mut stretched = |table: View| {
            if table.dims == dims {
                return Ok(table);
            }
            let whole = self.temporary(table.dtype, dims)?;
            self.copy(table, whole).map(|()| whole)
        };
        let (offsets, scales) = (offsets.map(&mut stretched).transpose()?, stretched(scales)?);
        // One tiling keeps up to twice the weight in `x`'s dtype.
        let expanded = x.dims[2].next_multiple_of(EXPANDED_ALIGNMENT) * out.dims[2] * x.dtype.size();
        if self.set_aside(MATMUL_MARGIN + 2 * expanded + out.elements() * DType::F32.size())? {
            return Ok(());
        }
        // The kernel takes a table to be transposed whenever the weight is, whatever its strides say.
        let table = |view: View| view.as_matrix().transposed_if(true);
        let (weight, offsets, scales) = (weight.transposed_if(true), offsets.map(table), table(scales));
        let (x, out, none) = (x.as_matrix(), out.as_matrix(), null_mut());
        run_aclnn!(
            self,
            [x, weight, scales, offsets, out],
            aclnnWeightQuantBatchMatmulV2GetWorkspaceSize(
                x,
                weight,
                scales,
                offsets,
                none,
                none,
                none,
                group as i32,
                out
            ),
            aclnnWeightQuantBatchMatmulV2
        )
    }
}
