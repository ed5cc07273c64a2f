//! The few aclnn operators that fill ATB's gaps: strided copies, f32 forms that ATB lacks, RMSNorm and SwiGLU.
//!
//! Each takes two calls. The first gives the workspace's size and an executor, which the second uses up.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::acl::{Acl, Stream};
use crate::library::{GetText, Library, functions};
use crate::{Api, DataType, Error, Format, Result};

/// An `aclTensor *` or an `aclScalar *`.
pub type Operand = *mut c_void;
/// An `aclOpExecutor *`.
pub type Executor = *mut c_void;

/// The `cubeMathType` that forbids a product any loss of precision.
pub const KEEP_DTYPE: i8 = 0;

type CreateTensor =
    unsafe extern "C" fn(*const i64, u64, i32, *const i64, i64, i32, *const i64, u64, *mut c_void) -> Operand;
type CreateScalar = unsafe extern "C" fn(*mut c_void, i32) -> Operand;
type Destroy = unsafe extern "C" fn(Operand) -> i32;

/// `libopapi.so` and `libnnopbase.so`.
pub struct Aclnn {
    library: Library,
    functions: Functions,
    create_tensor: CreateTensor,
    destroy_tensor: Destroy,
    create_scalar: CreateScalar,
    destroy_scalar: Destroy,
    recent_error: GetText,
}

/// The description of a tensor or a scalar, which is freed on drop. The data are not touched.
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
    optional fn aclnnInplaceAddRmsNormGetWorkspaceSize(x_and_out: Operand, y_and_sum: Operand, gamma: Operand, eps: f64, rstd: Operand, bytes: *mut u64, executor: *mut Executor);
    optional fn aclnnInplaceAddRmsNorm(workspace: *mut c_void, bytes: u64, executor: Executor, stream: Stream);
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
                recent_error: acl.recent_error,
            })
        }
    }

    /// Whether this release has `aclnnInplaceAddRmsNorm`, as CANN 8.3 does.
    pub fn has_inplace_add_rms_norm(&self) -> bool {
        self.functions.aclnnInplaceAddRmsNormGetWorkspaceSize.is_ok()
            && self.functions.aclnnInplaceAddRmsNorm.is_ok()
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
        // SAFETY: the arrays have the stated lengths and are copied; `data` is only recorded.
        let handle = unsafe {
            let (dims, strides, format) = (dims.as_ptr(), strides.as_ptr(), Format::ND.0);
            (self.create_tensor)(dims, N as u64, dtype.0, strides, 0, format, &span, 1, data.as_ptr())
        };
        Descriptor::new("aclCreateTensor", handle, self.destroy_tensor)
    }

    /// Describes an f32 scalar.
    pub fn scalar(&self, mut value: f32) -> Result<Descriptor> {
        // SAFETY: the value has the stated type and is copied.
        let handle = unsafe { (self.create_scalar)((&raw mut value).cast(), DataType::FLOAT.0) };
        Descriptor::new("aclCreateScalar", handle, self.destroy_scalar)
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
