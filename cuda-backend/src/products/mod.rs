//! Matrix products by cuBLASLt, with descriptors and an algorithm kept for each shape.
//!
//! cuBLASLt is column-major, where our `out = a b` reads `out' = b' a'`. So its A is our `b`, and its B our `a`.

mod preload;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use coc_core::{DType, Error, ErrorKind, Gemm, Matrix, Result, Stream};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::{
    self, CUBLASLT_MATMUL_DESC_BIAS_POINTER, CUBLASLT_MATMUL_DESC_EPILOGUE,
    CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB,
};
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::{
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
};
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::{
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
};
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtContext, cublasLtEpilogue_t, cublasLtMatmulAlgo_t,
    cublasLtMatmulDescOpaque_t, cublasLtMatrixLayoutOpaque_t, cublasLtReductionScheme_t, cudaDataType_t,
};

use crate::api::{Blas, HeuristicResult, call};
pub(crate) use preload::GemmClass;

/// How many of cuBLASLt's suggestions a tuner may choose from.
pub(crate) const ALGORITHMS: u32 = 4;

/// About half a kilobyte each, of host memory only: a graph needs none of it.
const MAX_SHAPES: usize = 1 << 16;

/// How a product is to run, beyond what it computes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Tuning {
    /// The place in cuBLASLt's ranking.
    pub(crate) algorithm: u32,
    /// The multiprocessors to plan for; 0 for all.
    pub(crate) multiprocessors: u32,
    pub(crate) workspace_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Layout {
    dtype: DType,
    rows: usize,
    cols: usize,
    pitch: usize,
    batch_stride: usize,
    alignment: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    /// cuBLASLt's A, B and D.
    layouts: [Layout; 3],
    transposed: [bool; 2],
    bias_alignment: Option<u32>,
    batch_count: usize,
    tuning: Tuning,
}

/// The alignment to promise for `address`, in few classes so that few shapes are made.
fn alignment_of(address: usize) -> u32 {
    match 1 << (address | 256).trailing_zeros() {
        16..256 => 16,
        alignment => alignment,
    }
}

impl Shape {
    fn of(matmul: &Gemm, tuning: Tuning) -> Self {
        let batch = matmul.batch;
        let layout = |matrix: Matrix, stride: usize| {
            let Matrix { dtype, rows, cols, .. } = matrix;
            let pitch = if rows == 1 { cols } else { matrix.pitch };
            let batch_stride = if batch.count == 1 { 0 } else { stride };
            let alignment = alignment_of(matrix.ptr.addr() | (batch_stride * dtype.size()));
            Layout { dtype, rows, cols, pitch, batch_stride, alignment }
        };
        Self {
            layouts: [
                layout(matmul.b, batch.b_stride),
                layout(matmul.a, batch.a_stride),
                layout(matmul.out, batch.out_stride),
            ],
            transposed: [matmul.b_transposed, matmul.a_transposed],
            bias_alignment: matmul.epilogue.bias.map(|bias| alignment_of(bias.ptr.addr())),
            batch_count: batch.count,
            tuning,
        }
    }
}

/// An object of cuBLASLt's, destroyed on drop.
struct Handle<T> {
    raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: cuBLASLt's objects are not tied to a thread.
unsafe impl<T> Send for Handle<T> {}

impl<T> Handle<T> {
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

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: this owns the object.
        unsafe { (self.destroy)(self.raw) };
    }
}

struct Descriptors {
    operation: Handle<cublasLtMatmulDescOpaque_t>,
    layouts: [Handle<cublasLtMatrixLayoutOpaque_t>; 3],
}

impl Descriptors {
    fn new(blas: &Blas, shape: &Shape) -> Result<Self> {
        // f32 throughout: the other compute types allow TF32 or 16-bit sums.
        let (compute, scale) = (cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType_t::CUDA_R_32F);
        // SAFETY: it writes one handle.
        let create = |raw| unsafe { call!(blas, cublasLtMatmulDescCreate(raw, compute, scale)) };
        let [a, b, d] = shape.layouts.map(|layout| Self::layout(blas, layout, shape.batch_count));
        let descriptors =
            Self { operation: Handle::new(create, blas.cublasLtMatmulDescDestroy)?, layouts: [a?, b?, d?] };
        let epilogue = match shape.bias_alignment {
            Some(_) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            None => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
        };
        descriptors.set(blas, CUBLASLT_MATMUL_DESC_TRANSA, u32::from(shape.transposed[0]))?;
        descriptors.set(blas, CUBLASLT_MATMUL_DESC_TRANSB, u32::from(shape.transposed[1]))?;
        descriptors.set(blas, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
        descriptors.set(blas, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, shape.tuning.multiprocessors)?;
        Ok(descriptors)
    }

    fn layout(
        blas: &Blas,
        layout: Layout,
        batch_count: usize,
    ) -> Result<Handle<cublasLtMatrixLayoutOpaque_t>> {
        let dtype = match layout.dtype {
            DType::F16 => cudaDataType_t::CUDA_R_16F,
            DType::BF16 => cudaDataType_t::CUDA_R_16BF,
            _ => cudaDataType_t::CUDA_R_32F,
        };
        let batch_count = i32::try_from(batch_count).map_err(|_| Error::unsupported("too large a batch"))?;
        let (rows, cols, pitch) = (layout.cols as u64, layout.rows as u64, layout.pitch as i64);
        // SAFETY: it writes one handle; the attributes have these types.
        unsafe {
            let create = |raw| call!(blas, cublasLtMatrixLayoutCreate(raw, dtype, rows, cols, pitch));
            let handle = Handle::new(create, blas.cublasLtMatrixLayoutDestroy)?;
            let setter = blas.cublasLtMatrixLayoutSetAttribute;
            handle.set(blas, setter, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch_count)?;
            handle.set(
                blas,
                setter,
                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                layout.batch_stride as i64,
            )?;
            Ok(handle)
        }
    }

    fn set<V>(&self, blas: &Blas, attribute: cublasLtMatmulDescAttributes_t, value: V) -> Result<()> {
        // SAFETY: cuBLASLt refuses a value of the wrong size, and only stores it.
        unsafe { self.operation.set(blas, blas.cublasLtMatmulDescSetAttribute, attribute, value) }
    }

    fn set_bias(&self, blas: &Blas, matmul: &Gemm) -> Result<()> {
        matmul
            .epilogue
            .bias
            .map_or(Ok(()), |bias| self.set(blas, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.ptr))
    }

    /// # Safety
    ///
    /// These describe `matmul`. Its operands, the workspace of the tuning's size and the stream are valid until it
    /// has ended.
    unsafe fn launch(
        &self,
        blas: &Blas,
        handle: &Handle<cublasLtContext>,
        algorithm: &cublasLtMatmulAlgo_t,
        matmul: &Gemm,
        (workspace, tuning): (*mut u8, Tuning),
        stream: Stream,
    ) -> Result<()> {
        self.set_bias(blas, matmul)?;
        let (alpha, beta) = (matmul.scale, f32::from(matmul.accumulate));
        let [a, b, d] = self.layouts.each_ref().map(|layout| layout.raw);
        let out = matmul.out.ptr.cast();
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                blas,
                cublasLtMatmul(
                    handle.raw,
                    self.operation.raw,
                    (&raw const alpha).cast(),
                    matmul.b.ptr.cast(),
                    a,
                    matmul.a.ptr.cast(),
                    b,
                    (&raw const beta).cast(),
                    out,
                    d,
                    out,
                    d,
                    algorithm,
                    workspace.cast(),
                    tuning.workspace_bytes,
                    stream.as_raw().cast(),
                )
            )
        }
    }
}

struct Prepared {
    descriptors: Descriptors,
    algorithm: cublasLtMatmulAlgo_t,
}

pub(crate) struct Products {
    /// `None` where cuBLASLt has no algorithm.
    shapes: HashMap<Shape, Option<Prepared>>,
    /// The most rows for which each has its kernels loaded.
    preloaded: HashMap<GemmClass, usize>,
    handle: Handle<cublasLtContext>,
    blas: Arc<Blas>,
}

/// Turns a refusal into `None`.
fn if_accepted<T>(result: Result<T>) -> Result<Option<T>> {
    result
        .map(Some)
        .or_else(|error| if error.kind() == ErrorKind::Unsupported { Ok(None) } else { Err(error) })
}

impl Products {
    pub(crate) fn new(blas: &Arc<Blas>) -> Result<Self> {
        // SAFETY: it writes one handle.
        let handle = Handle::new(|raw| unsafe { call!(blas, cublasLtCreate(raw)) }, blas.cublasLtDestroy)?;
        Ok(Self { shapes: HashMap::new(), preloaded: HashMap::new(), handle, blas: blas.clone() })
    }

    /// Queues `matmul` and returns true, or returns false if cuBLASLt has no algorithm for it.
    ///
    /// # Safety
    ///
    /// It has no activation, and a bias only of the output's dtype. The operands, the workspace of
    /// `tuning`'s size and the stream are valid until it has ended.
    pub(crate) unsafe fn launch(
        &mut self,
        matmul: &Gemm,
        tuning: Tuning,
        workspace: *mut u8,
        stream: Stream,
    ) -> Result<bool> {
        if self.shapes.len() >= MAX_SHAPES {
            self.shapes.clear();
        }
        let (blas, handle) = (&*self.blas, &self.handle);
        let refused = || {
            // A bias or a batch is tried again without, which costs little.
            if matmul.epilogue.is_none() && matmul.batch.count == 1 {
                let ((m, k, n), dtype) = (matmul.extents(), matmul.a.dtype);
                tracing::warn!(
                    "cuBLASLt refuses a {m}x{k}x{n} product of {dtype}; a far slower kernel computes it"
                );
            }
            None
        };
        let slot = match self.shapes.entry(Shape::of(matmul, tuning)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let descriptors = Descriptors::new(blas, entry.key())?;
                let chosen =
                    suggest(blas, handle, &descriptors, entry.key(), matmul, tuning.algorithm + 1)?.pop();
                entry.insert(chosen.map(|algorithm| Prepared { descriptors, algorithm }).or_else(refused))
            }
        };
        let Some(Prepared { descriptors, algorithm }) = slot else { return Ok(false) };
        // SAFETY: the descriptors are those of these operands, which the caller vouches for.
        let launched =
            unsafe { descriptors.launch(blas, handle, algorithm, matmul, (workspace, tuning), stream) };
        if if_accepted(launched)?.is_none() {
            *slot = refused();
        }
        Ok(slot.is_some())
    }
}

/// Up to `wanted` algorithms, the best first. There are none if cuBLASLt refuses the shape.
fn suggest(
    blas: &Blas,
    handle: &Handle<cublasLtContext>,
    descriptors: &Descriptors,
    shape: &Shape,
    matmul: &Gemm,
    wanted: u32,
) -> Result<Vec<cublasLtMatmulAlgo_t>> {
    // The heuristic reads the bias's alignment from its address.
    descriptors.set_bias(blas, matmul)?;
    let [a, b, d] = descriptors.layouts.each_ref().map(|layout| layout.raw);
    let (mut results, mut found) = ([HeuristicResult::EMPTY; ALGORITHMS as usize], 0);
    let wanted = wanted.min(ALGORITHMS) as c_int;
    // SAFETY: the handles are live, the attributes have these types, and at most `wanted` results are written.
    let asked = unsafe {
        let create = |raw| call!(blas, cublasLtMatmulPreferenceCreate(raw));
        let preference = Handle::new(create, blas.cublasLtMatmulPreferenceDestroy)?;
        let setter = blas.cublasLtMatmulPreferenceSetAttribute;
        preference.set(
            blas,
            setter,
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            shape.tuning.workspace_bytes as u64,
        )?;
        for (attribute, value) in [
            // By default, a split product may add its parts in 16 bits.
            (
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
            ),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, shape.layouts[0].alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, shape.layouts[1].alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, shape.layouts[2].alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, shape.layouts[2].alignment),
        ] {
            preference.set(blas, setter, attribute, value)?;
        }
        let (operation, results) = (descriptors.operation.raw, results.as_mut_ptr().cast());
        call!(
            blas,
            cublasLtMatmulAlgoGetHeuristic(
                handle.raw,
                operation,
                a,
                b,
                d,
                d,
                preference.raw,
                wanted,
                results,
                &mut found
            )
        )
    };
    let found = if_accepted(asked)?.map_or(0, |()| found as usize);
    Ok(results
        .iter()
        .take(found)
        .filter(|result| result.status == 0)
        .map(|result| result.algorithm)
        .collect())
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
