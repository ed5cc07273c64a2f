//! The few aclnn operators that fill ATB's gaps: strided copies, f32 forms that ATB lacks, RMSNorm, SwiGLU, and
//! those that quantise and multiply codes.
//!
//! Each takes two calls. The first gives the workspace's size and an executor, which the second uses up.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::acl::{Acl, Stream};
use crate::library::{GetText, Library, functions};
use crate::{Api, DataType, Error, Format, Result};

/// An `aclTensor *`, an `aclScalar *` or an `aclIntArray *`.
pub type Operand = *mut c_void;
/// An `aclOpExecutor *`.
pub type Executor = *mut c_void;

/// The `cubeMathType` that forbids a product any loss of precision.
pub const KEEP_DTYPE: i8 = 0;

type CreateTensor =
    unsafe extern "C" fn(*const i64, u64, i32, *const i64, i64, i32, *const i64, u64, *mut c_void) -> Operand;
type CreateScalar = unsafe extern "C" fn(*mut c_void, i32) -> Operand;
type CreateIntArray = unsafe extern "C" fn(*const i64, u64) -> Operand;
type Destroy = unsafe extern "C" fn(Operand) -> i32;

/// `libopapi.so` and `libnnopbase.so`.
pub struct Aclnn {
    library: Library,
    functions: Functions,
    create_tensor: CreateTensor,
    destroy_tensor: Destroy,
    create_scalar: CreateScalar,
    destroy_scalar: Destroy,
    create_int_array: CreateIntArray,
    destroy_int_array: Destroy,
    recent_error: GetText,
}

/// The description of a tensor, a scalar or a list of axes, which is freed on drop. The data are not touched.
pub struct Descriptor {
    handle: NonNull<c_void>,
    destroy: Destroy,
}

functions!(Aclnn -> Api::Acl {
    fn aclnnInplaceCopyGetWorkspaceSize(to: Operand, from: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnInplaceCopy(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnInplaceFillScalarGetWorkspaceSize(to: Operand, value: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnInplaceFillScalar(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnInplaceTrilGetWorkspaceSize(matrices: Operand, diagonal: i64, bytes: *mut u64, executor: *mut Executor);
    fn aclnnInplaceTril(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnInplaceTriuGetWorkspaceSize(matrices: Operand, diagonal: i64, bytes: *mut u64, executor: *mut Executor);
    fn aclnnInplaceTriu(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnSigmoidGetWorkspaceSize(x: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnSigmoid(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnReluGetWorkspaceSize(x: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnRelu(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnMulsGetWorkspaceSize(x: Operand, factor: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnMuls(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnLeakyReluGetWorkspaceSize(x: Operand, slope: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnLeakyRelu(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnMulGetWorkspaceSize(x: Operand, y: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnMul(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnMatmulGetWorkspaceSize(a: Operand, b: Operand, out: Operand, math: i8, bytes: *mut u64, executor: *mut Executor);
    fn aclnnMatmul(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnAddsGetWorkspaceSize(x: Operand, term: Operand, factor: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnAdds(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnSwiGluGetWorkspaceSize(x: Operand, axis: i64, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnSwiGlu(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnRmsNormGetWorkspaceSize(x: Operand, gamma: Operand, eps: f64, out: Operand, rstd: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnRmsNorm(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnAddRmsNormGetWorkspaceSize(x: Operand, y: Operand, gamma: Operand, eps: f64, out: Operand, rstd: Operand, sum: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnAddRmsNorm(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnAbsGetWorkspaceSize(x: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnAbs(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnRoundGetWorkspaceSize(x: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnRound(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnFloorGetWorkspaceSize(x: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnFloor(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnClampGetWorkspaceSize(x: Operand, least: Operand, most: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnClamp(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnAddGetWorkspaceSize(x: Operand, y: Operand, factor: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnAdd(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnDivGetWorkspaceSize(x: Operand, y: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnDiv(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnBitwiseAndScalarGetWorkspaceSize(x: Operand, mask: Operand, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnBitwiseAndScalar(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnAmaxGetWorkspaceSize(x: Operand, axes: Operand, keep_axes: bool, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnAmax(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    fn aclnnReduceSumGetWorkspaceSize(x: Operand, axes: Operand, keep_axes: bool, dtype: i32, out: Operand, bytes: *mut u64, executor: *mut Executor);
    fn aclnnReduceSum(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    optional fn aclnnInplaceAddRmsNormGetWorkspaceSize(x_and_out: Operand, y_and_sum: Operand, gamma: Operand, eps: f64, rstd: Operand, bytes: *mut u64, executor: *mut Executor);
    optional fn aclnnInplaceAddRmsNorm(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    optional fn aclnnNanToNumGetWorkspaceSize(x: Operand, nan: f32, infinity: f32, minus_infinity: f32, out: Operand, bytes: *mut u64, executor: *mut Executor);
    optional fn aclnnNanToNum(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    optional fn aclnnDynamicQuantGetWorkspaceSize(x: Operand, smoothing: Operand, codes: Operand, scales: Operand, bytes: *mut u64, executor: *mut Executor);
    optional fn aclnnDynamicQuant(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    optional fn aclnnQuantMatmulV5GetWorkspaceSize(x: Operand, weight: Operand, x_scale: Operand, weight_scale: Operand, out_scale: Operand, x_offset: Operand, weight_offset: Operand, out_offset: Operand, bias: Operand, transpose_x: bool, transpose_weight: bool, group_size: i64, out: Operand, bytes: *mut u64, executor: *mut Executor);
    optional fn aclnnQuantMatmulV5(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    optional fn aclnnQuantMatmulWeightNzGetWorkspaceSize(x: Operand, weight: Operand, x_scale: Operand, weight_scale: Operand, out_scale: Operand, x_offset: Operand, weight_offset: Operand, out_offset: Operand, bias: Operand, transpose_x: bool, transpose_weight: bool, group_size: i64, out: Operand, bytes: *mut u64, executor: *mut Executor);
    optional fn aclnnQuantMatmulWeightNz(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
    optional fn aclnnWeightQuantBatchMatmulV2GetWorkspaceSize(x: Operand, weight: Operand, scale: Operand, offset: Operand, out_scale: Operand, out_offset: Operand, bias: Operand, group_size: i32, out: Operand, bytes: *mut u64, executor: *mut Executor);
    optional fn aclnnWeightQuantBatchMatmulV2(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
});

impl Aclnn {
    /// Opens both libraries in `$ASCEND_HOME_PATH/lib64`.
    pub fn load(acl: &Acl) -> Result<Self> {
        let base = Library::under("ASCEND_HOME_PATH", "lib64/libnnopbase.so")?;
        let library = Library::under("ASCEND_HOME_PATH", "lib64/libopapi.so")?;
        // SAFETY: the types are those of Huawei's manual.
        unsafe {
            Ok(Self {
                functions: Functions::load(&library)?,
                library,
                create_tensor: base.symbol("aclCreateTensor")?,
                destroy_tensor: base.symbol("aclDestroyTensor")?,
                create_scalar: base.symbol("aclCreateScalar")?,
                destroy_scalar: base.symbol("aclDestroyScalar")?,
                create_int_array: base.symbol("aclCreateIntArray")?,
                destroy_int_array: base.symbol("aclDestroyIntArray")?,
                recent_error: acl.recent_error,
            })
        }
    }

    /// Whether this release has `aclnnInplaceAddRmsNorm`, as CANN 8.3 does.
    pub fn has_inplace_add_rms_norm(&self) -> bool {
        self.functions.aclnnInplaceAddRmsNormGetWorkspaceSize.is_ok()
            && self.functions.aclnnInplaceAddRmsNorm.is_ok()
    }

    /// Whether this release has `aclnnDynamicQuant`, and `aclnnNanToNum` to mend its scales.
    pub fn has_dynamic_quant(&self) -> bool {
        self.functions.aclnnDynamicQuant.is_ok() && self.functions.aclnnNanToNum.is_ok()
    }

    /// Whether this release multiplies int8 with a weight in `format`: by `aclnnQuantMatmulWeightNz` if that is
    /// `FRACTAL_NZ`, and otherwise by `aclnnQuantMatmulV5`.
    pub fn has_quant_matmul(&self, format: Format) -> bool {
        match format {
            Format::FRACTAL_NZ => self.functions.aclnnQuantMatmulWeightNz.is_ok(),
            _ => self.functions.aclnnQuantMatmulV5.is_ok(),
        }
    }

    /// Whether this release has `aclnnWeightQuantBatchMatmulV2`.
    pub fn has_weight_quant_matmul(&self) -> bool {
        self.functions.aclnnWeightQuantBatchMatmulV2.is_ok()
    }

    /// Describes a strided tensor at `data`. Strides count elements.
    pub fn tensor<const N: usize>(
        &self,
        data: NonNull<c_void>,
        dtype: DataType,
        dims: [i64; N],
        strides: [i64; N],
    ) -> Result<Descriptor> {
        let span = dims.iter().zip(strides).try_fold(1_i64, |span, (&extent, stride)| {
            (extent > 0 && stride >= 0).then(|| span.checked_add((extent - 1).checked_mul(stride)?))?
        });
        let span =
            span.ok_or_else(|| Error::Refused(format!("bad extents {dims:?} or strides {strides:?}")))?;
        self.describe(data, dtype, [&dims, &strides], Format::ND, &[span])
    }

    /// Describes an int8 matrix in `FRACTAL_NZ`, whose extents are whole numbers of tiles.
    pub fn tiled_codes(&self, data: NonNull<c_void>, [rows, cols]: [i64; 2]) -> Result<Descriptor> {
        let [height, width] = Format::INT8_TILE.map(|extent| extent as i64);
        if rows <= 0 || cols <= 0 || rows % height != 0 || cols % width != 0 {
            return Err(Error::Refused(format!("[{rows}, {cols}] is no whole number of int8 tiles")));
        }
        let storage = [cols / width, rows / height, height, width];
        self.describe(data, DataType::INT8, [&[rows, cols], &[cols, 1]], Format::FRACTAL_NZ, &storage)
    }

    fn describe<const N: usize>(
        &self,
        data: NonNull<c_void>,
        dtype: DataType,
        [dims, strides]: [&[i64; N]; 2],
        format: Format,
        storage: &[i64],
    ) -> Result<Descriptor> {
        let (dims, strides, data) = (dims.as_ptr(), strides.as_ptr(), data.as_ptr());
        let (stored, stored_rank) = (storage.as_ptr(), storage.len() as u64);
        // SAFETY: the arrays have the stated lengths and are copied; `data` is only recorded.
        let handle = unsafe {
            (self.create_tensor)(dims, N as u64, dtype.0, strides, 0, format.0, stored, stored_rank, data)
        };
        Descriptor::new("aclCreateTensor", handle, self.destroy_tensor)
    }

    /// Describes an f32 scalar.
    pub fn scalar(&self, value: f32) -> Result<Descriptor> {
        self.scalar_of_bits(value.to_bits().into(), DataType::FLOAT)
    }

    /// Describes a scalar that has the low bits of `bits`.
    pub fn scalar_of_bits(&self, bits: u64, dtype: DataType) -> Result<Descriptor> {
        dtype.size().ok_or_else(|| Error::Refused(format!("a scalar has the unknown {dtype:?}")))?;
        let mut value = bits.to_le();
        // SAFETY: no known dtype is larger than the value, which is copied.
        let handle = unsafe { (self.create_scalar)((&raw mut value).cast(), dtype.0) };
        Descriptor::new("aclCreateScalar", handle, self.destroy_scalar)
    }

    /// Describes the axes of a reduction.
    pub fn axes(&self, axes: &[i64]) -> Result<Descriptor> {
        // SAFETY: the array has the stated length and is copied.
        let handle = unsafe { (self.create_int_array)(axes.as_ptr(), axes.len() as u64) };
        Descriptor::new("aclCreateIntArray", handle, self.destroy_int_array)
    }
}

impl Descriptor {
    fn new(call: &str, handle: Operand, destroy: Destroy) -> Result<Self> {
        let handle = NonNull::new(handle).ok_or_else(|| Error::Refused(format!("{call} returned null")))?;
        Ok(Self { handle, destroy })
    }

    /// The handle that operators take.
    pub fn raw(&self) -> Operand {
        self.handle.as_ptr()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the handle came from the matching constructor and is freed once.
        unsafe { (self.destroy)(self.raw()) };
    }
}
