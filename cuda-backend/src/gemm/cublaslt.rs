//! cuBLASLt's descriptors, its heuristic and its launch.
//!
//! cuBLASLt is column-major, where our `out = a b` reads `out' = b' a'`. So its A is our `b`, and its B our `a`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::{mem, ptr};

use coc_core::{Activation, DType, Epilogue, Error, ErrorKind, Float, Gemm, Matrix, Result, Stream};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::{self, *};
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtContext, cublasLtEpilogue_t, cublasLtMatmulAlgo_t,
    cublasLtMatmulDescOpaque_t, cublasLtMatmulPreferenceOpaque_t, cublasLtMatrixLayoutOpaque_t,
    cublasLtReductionScheme_t, cudaDataType_t,
};

use crate::api::{Blas, HeuristicResult, call};

/// How many of cuBLASLt's suggestions a tuner may choose from.
pub(crate) const ALGORITHMS: u32 = 4;

/// How a GEMM is to run, beyond what it computes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct GemmConfig {
    /// The algorithm's place in cuBLASLt's ranking.
    pub(super) algorithm: u32,
    /// The multiprocessors to plan for; 0 for all.
    pub(super) multiprocessors: u32,
    pub(super) workspace_bytes: usize,
}

/// Which codes of an fp8 product share an f32 scale.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    None,
    Tensor,
    /// Each row of `a`, and each of the transposed `b`.
    Vectors,
    /// 128 columns of a row of `a`, as `[groups, m]`, and 128 x 128 of `b`, in rows that are padded to 4 scales.
    Blocks,
}

impl Scaling {
    /// The most rows, up to `rows`, that a product can have.
    pub(super) fn whole_rows(self, rows: usize) -> usize {
        // NVIDIA's manual asks for fours, but its TransformerEngine found that cuBLASLt needs eights.
        if self == Self::Blocks { rows / 8 * 8 } else { rows }
    }
}

/// The scales of a GEMM's `a` and `b`, aligned to 16 bytes.
#[derive(Clone, Copy)]
pub(super) struct Scales {
    pub(super) scaling: Scaling,
    pub(super) of_a: *mut u8,
    pub(super) of_b: *mut u8,
}

impl Scales {
    pub(super) const NONE: Self =
        Self { scaling: Scaling::None, of_a: ptr::null_mut(), of_b: ptr::null_mut() };
}

// cudarc has these only in its bindings for CUDA 12.8 or 12.9 and later. The stand-in takes them from the header.
const A_SCALE_MODE: u32 = 31;
const B_SCALE_MODE: u32 = 32;
const OUTER_VEC_32F: i32 = 3;
const VEC128_32F: i32 = 4;
const BLK128X128_32F: i32 = 5;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct MatrixLayout {
    dtype: DType,
    rows: usize,
    cols: usize,
    pitch: usize,
    batch_stride: usize,
    alignment: u32,
}

/// All that the descriptors and the choice of algorithm depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct GemmKey {
    /// cuBLASLt's A, B and D.
    layouts: [MatrixLayout; 3],
    transposed: [bool; 2],
    bias_alignment: Option<u32>,
    scaling: Scaling,
    batch_count: usize,
    config: GemmConfig,
}

/// Whether the descriptors can say all that `gemm` asks for. By NVIDIA's tables, both inputs have one dtype.
pub(super) fn is_expressible(gemm: &Gemm) -> bool {
    gemm.a.dtype == gemm.b.dtype
        && takes_epilogue(gemm.b.dtype, gemm.epilogue, gemm.out.dtype)
        && (gemm.epilogue.bias.is_none() || gemm.batch.count == 1)
}

/// Whether cuBLASLt can apply `epilogue` to a product of `inputs`. A bias has the output's dtype, but would be bf16
/// between fp8 and f32.
pub(super) fn takes_epilogue(inputs: DType, epilogue: Epilogue, out: DType) -> bool {
    // Every part is named, so that a new one cannot reach cuBLASLt and be ignored there.
    let Epilogue { bias, activation, gated } = epilogue;
    let bias_suits = |bias: Matrix| bias.dtype == out && (inputs, out) != (DType::F8E4M3, DType::F32);
    // cuBLASLt's own activations promise nothing about NaN, and its GELU is approximate.
    activation == Activation::None && !gated && bias.is_none_or(bias_suits)
}

/// The alignment to promise for `address`, in few classes so that the cache needs few keys.
fn alignment_of(address: usize) -> u32 {
    match 1 << (address | 256).trailing_zeros() {
        16..256 => 16,
        alignment => alignment,
    }
}

impl GemmKey {
    pub(super) fn of(gemm: &Gemm, scaling: Scaling, config: GemmConfig) -> Self {
        // Every field is named, so that a new one cannot be ignored. `launch` passes the two that are left out.
        let Gemm {
            a,
            a_transposed,
            b,
            b_transposed,
            panels_from: _,
            out,
            scale: _,
            accumulate: _,
            epilogue,
            batch,
        } = *gemm;
        let layout = |matrix: Matrix, stride: usize| {
            let Matrix { dtype, rows, cols, .. } = matrix;
            let pitch = if rows == 1 { cols } else { matrix.pitch };
            let batch_stride = if batch.count == 1 { 0 } else { stride };
            let alignment = alignment_of(matrix.ptr.addr() | (batch_stride * dtype.size()));
            MatrixLayout { dtype, rows, cols, pitch, batch_stride, alignment }
        };
        Self {
            layouts: [layout(b, batch.b_stride), layout(a, batch.a_stride), layout(out, batch.out_stride)],
            transposed: [b_transposed, a_transposed],
            bias_alignment: epilogue.bias.map(|bias| alignment_of(bias.ptr.addr())),
            scaling,
            batch_count: batch.count,
            config,
        }
    }
}

/// An object of cuBLASLt's, destroyed on drop.
struct LtObject<T> {
    raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: cuBLASLt's objects are not tied to a thread.
unsafe impl<T> Send for LtObject<T> {}

impl<T> LtObject<T> {
    fn new(
        create: impl FnOnce(*mut *mut T) -> Result<()>,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        create(&mut raw).map(|()| Self { raw, destroy })
    }

    /// `attribute` is of type `V`; `setter` is the function for this kind of object.
    unsafe fn set<A: Copy + std::fmt::Debug, V>(
        &self,
        blas: &Blas,
        setter: unsafe extern "C" fn(*mut T, A, *const c_void, usize) -> c_int,
        attribute: A,
        value: V,
    ) -> Result<()> {
        // SAFETY: it reads exactly the value's bytes.
        let status = unsafe { setter(self.raw, attribute, (&raw const value).cast(), size_of::<V>()) };
        blas.check("SetAttribute", status).map_err(|error| error.context(format_args!("{attribute:?}")))
    }
}

impl<T> Drop for LtObject<T> {
    fn drop(&mut self) {
        // SAFETY: this owns the object.
        unsafe { (self.destroy)(self.raw) };
    }
}

pub(super) struct Descriptors {
    operation: LtObject<cublasLtMatmulDescOpaque_t>,
    layouts: [LtObject<cublasLtMatrixLayoutOpaque_t>; 3],
}

impl Descriptors {
    pub(super) fn new(blas: &Blas, key: &GemmKey) -> Result<Self> {
        // Floats stay in f32 throughout: the other compute types allow TF32 or 16-bit sums.
        let (compute, scale) = if key.layouts[0].dtype == DType::I8 {
            (cublasComputeType_t::CUBLAS_COMPUTE_32I, cudaDataType_t::CUDA_R_32I)
        } else {
            (cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType_t::CUDA_R_32F)
        };
        // SAFETY: it writes one handle.
        let create = |raw| unsafe { call!(blas, cublasLtMatmulDescCreate(raw, compute, scale)) };
        let [a, b, d] = key.layouts.map(|layout| Self::layout(blas, layout, key.batch_count));
        let descriptors =
            Self { operation: LtObject::new(create, blas.cublasLtMatmulDescDestroy)?, layouts: [a?, b?, d?] };
        let epilogue = match key.bias_alignment {
            Some(_) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            None => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
        };
        descriptors.set(blas, CUBLASLT_MATMUL_DESC_TRANSA, u32::from(key.transposed[0]))?;
        descriptors.set(blas, CUBLASLT_MATMUL_DESC_TRANSB, u32::from(key.transposed[1]))?;
        descriptors.set(blas, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
        descriptors.set(blas, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, key.config.multiprocessors)?;
        match key.scaling {
            Scaling::None | Scaling::Tensor => {}
            Scaling::Vectors => descriptors.set_scale_modes(blas, [OUTER_VEC_32F; 2])?,
            Scaling::Blocks => descriptors.set_scale_modes(blas, [BLK128X128_32F, VEC128_32F])?,
        }
        Ok(descriptors)
    }

    fn layout(
        blas: &Blas,
        layout: MatrixLayout,
        batch_count: usize,
    ) -> Result<LtObject<cublasLtMatrixLayoutOpaque_t>> {
        let dtype = match layout.dtype.float() {
            Ok(Float::F16) => cudaDataType_t::CUDA_R_16F,
            Ok(Float::BF16) => cudaDataType_t::CUDA_R_16BF,
            Ok(Float::F32) => cudaDataType_t::CUDA_R_32F,
            Err(_) if layout.dtype == DType::I8 => cudaDataType_t::CUDA_R_8I,
            Err(_) if layout.dtype == DType::I32 => cudaDataType_t::CUDA_R_32I,
            Err(_) if layout.dtype == DType::F8E4M3 => cudaDataType_t::CUDA_R_8F_E4M3,
            Err(other) => return Err(other),
        };
        let batch_count = i32::try_from(batch_count).map_err(|_| Error::unsupported("too large a batch"))?;
        let (rows, cols, pitch) = (layout.cols as u64, layout.rows as u64, layout.pitch as i64);
        // SAFETY: it writes one handle; the attributes have these types.
        unsafe {
            let create = |raw| call!(blas, cublasLtMatrixLayoutCreate(raw, dtype, rows, cols, pitch));
            let handle = LtObject::new(create, blas.cublasLtMatrixLayoutDestroy)?;
            let (setter, stride) = (blas.cublasLtMatrixLayoutSetAttribute, layout.batch_stride as i64);
            handle.set(blas, setter, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch_count)?;
            handle.set(blas, setter, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride)?;
            Ok(handle)
        }
    }

    fn set<V>(&self, blas: &Blas, attribute: cublasLtMatmulDescAttributes_t, value: V) -> Result<()> {
        // SAFETY: cuBLASLt refuses a value of the wrong size, and only stores it.
        unsafe { self.operation.set(blas, blas.cublasLtMatmulDescSetAttribute, attribute, value) }
    }

    fn set_scale_modes(&self, blas: &Blas, [a, b]: [i32; 2]) -> Result<()> {
        type Setter<A> =
            unsafe extern "C" fn(*mut cublasLtMatmulDescOpaque_t, A, *const c_void, usize) -> c_int;
        // SAFETY: the enum is passed as its u32, and both attributes are i32.
        unsafe {
            let setter = mem::transmute::<Setter<cublasLtMatmulDescAttributes_t>, Setter<u32>>(
                blas.cublasLtMatmulDescSetAttribute,
            );
            self.operation.set(blas, setter, A_SCALE_MODE, a)?;
            self.operation.set(blas, setter, B_SCALE_MODE, b)
        }
    }

    fn set_pointers(&self, blas: &Blas, (gemm, scales): (&Gemm, Scales)) -> Result<()> {
        if scales.scaling != Scaling::None {
            self.set(blas, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales.of_b)?;
            self.set(blas, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales.of_a)?;
        }
        let Some(bias) = gemm.epilogue.bias else { return Ok(()) };
        self.set(blas, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.ptr)
    }
}

/// The heuristic's limits for `key`.
fn preference(blas: &Blas, key: &GemmKey) -> Result<LtObject<cublasLtMatmulPreferenceOpaque_t>> {
    let [a, b, d] = key.layouts.map(|layout| layout.alignment);
    // By default, a split GEMM may add its parts in 16 bits.
    let reduction = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    let (setter, workspace_bytes) = (blas.cublasLtMatmulPreferenceSetAttribute, key.config.workspace_bytes);
    // SAFETY: it writes one handle, and the attributes have these types.
    unsafe {
        let create = |raw| call!(blas, cublasLtMatmulPreferenceCreate(raw));
        let preference = LtObject::new(create, blas.cublasLtMatmulPreferenceDestroy)?;
        preference.set(blas, setter, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes as u64)?;
        preference.set(blas, setter, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction)?;
        preference.set(blas, setter, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a)?;
        preference.set(blas, setter, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b)?;
        preference.set(blas, setter, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, d)?;
        preference.set(blas, setter, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d)?;
        Ok(preference)
    }
}

/// `false` if cuBLASLt refused the call, and an error if it failed otherwise.
fn is_accepted(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
        result => result.map(|()| true),
    }
}

/// A `cublasLtHandle_t` and its library.
pub(super) struct LtHandle {
    handle: LtObject<cublasLtContext>,
    pub(super) blas: Arc<Blas>,
}

impl LtHandle {
    pub(super) fn new(blas: &Arc<Blas>) -> Result<Self> {
        // SAFETY: it writes one handle.
        let handle = LtObject::new(|raw| unsafe { call!(blas, cublasLtCreate(raw)) }, blas.cublasLtDestroy)?;
        Ok(Self { handle, blas: blas.clone() })
    }

    /// Up to `wanted` algorithms, the best first. There are none if cuBLASLt refuses the shape.
    pub(super) fn suggest(
        &self,
        descriptors: &Descriptors,
        key: &GemmKey,
        operands: (&Gemm, Scales),
        wanted: u32,
    ) -> Result<impl Iterator<Item = cublasLtMatmulAlgo_t> + use<>> {
        // The heuristic reads the bias's alignment from its address.
        descriptors.set_pointers(&self.blas, operands)?;
        let [a, b, d] = descriptors.layouts.each_ref().map(|layout| layout.raw);
        let (mut results, mut found) = ([HeuristicResult::EMPTY; ALGORITHMS as usize], 0);
        // SAFETY: the handles are live, and at most `ALGORITHMS` results are written.
        let asked = preference(&self.blas, key).and_then(|preference| unsafe {
            call! { self.blas, cublasLtMatmulAlgoGetHeuristic(
                self.handle.raw, descriptors.operation.raw, a, b, d, d, preference.raw,
                wanted.min(ALGORITHMS) as c_int, results.as_mut_ptr().cast(), &mut found
            ) }
        });
        let results = results.into_iter().take(if is_accepted(asked)? { found as usize } else { 0 });
        Ok(results.filter(|result| result.status == 0).map(|result| result.algorithm))
    }

    /// Queues `gemm` and returns true, or returns false if cuBLASLt refuses it.
    ///
    /// # Safety
    ///
    /// The descriptors are those of `gemm`. Its operands, the workspace and the stream are valid until it has
    /// ended.
    pub(super) unsafe fn launch(
        &self,
        descriptors: &Descriptors,
        algorithm: &cublasLtMatmulAlgo_t,
        (gemm, scales): (&Gemm, Scales),
        (workspace, workspace_bytes): (*mut u8, usize),
        stream: Stream,
    ) -> Result<bool> {
        // For int8 these are i32.
        let [alpha, beta] = match gemm.b.dtype == DType::I8 {
            true => [1, u32::from(gemm.accumulate)],
            false => [gemm.scale, f32::from(gemm.accumulate)].map(f32::to_bits),
        };
        let [a, b, d] = descriptors.layouts.each_ref().map(|layout| layout.raw);
        let out = gemm.out.ptr.cast();
        // SAFETY: the layouts describe the operands, which the caller keeps valid with the workspace and the stream.
        is_accepted(descriptors.set_pointers(&self.blas, (gemm, scales)).and_then(|()| unsafe {
            call! { self.blas, cublasLtMatmul(
                self.handle.raw, descriptors.operation.raw,
                (&raw const alpha).cast(), gemm.b.ptr.cast(), a, gemm.a.ptr.cast(), b,
                (&raw const beta).cast(), out, d, out, d,
                algorithm, workspace.cast(), workspace_bytes, stream.as_raw().cast()
            ) }
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::alignment_of;

    #[test]
    fn no_more_alignment_is_promised_than_an_address_has() {
        let addresses = [0x1002, 0x1004, 0x1008, 0x1010, 0x1080, 0x1100, 0x2000];
        assert_eq!(addresses.map(alignment_of), [2, 4, 8, 16, 16, 256, 256]);
    }
}
