//! Matrix products by cuBLASLt, with descriptors and an algorithm kept for each shape.
//!
//! cuBLASLt is column-major, where our `out = a b` reads `out' = b' a'`. So its A is our `b`, and its B our `a`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use coc_core::{DType, Error, ErrorKind, Matmul, Matrix, Result, Stream};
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

/// How many of cuBLASLt's suggestions a tuner may choose from.
pub(crate) const ALGORITHMS: u32 = 4;

/// About half a kilobyte each, of host memory only: a graph needs none of it.
const MOST_SHAPES: usize = 1 << 16;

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
    fn of(matmul: &Matmul, tuning: Tuning) -> Self {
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

    fn set_bias(&self, blas: &Blas, matmul: &Matmul) -> Result<()> {
        matmul
            .epilogue
            .bias
            .map_or(Ok(()), |bias| self.set(blas, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.ptr))
    }
}

struct Prepared {
    descriptors: Descriptors,
    algorithm: cublasLtMatmulAlgo_t,
}

pub(crate) struct Products {
    /// `None` where cuBLASLt has no algorithm.
    shapes: HashMap<Shape, Option<Prepared>>,
    handle: Handle<cublasLtContext>,
    blas: Arc<Blas>,
}

/// Turns "not supported" into `None`.
fn if_supported<T>(result: Result<T>) -> Result<Option<T>> {
    result
        .map(Some)
        .or_else(|error| if error.kind() == ErrorKind::Unsupported { Ok(None) } else { Err(error) })
}

impl Products {
    pub(crate) fn new(blas: &Arc<Blas>) -> Result<Self> {
        // SAFETY: it writes one handle.
        let handle = Handle::new(|raw| unsafe { call!(blas, cublasLtCreate(raw)) }, blas.cublasLtDestroy)?;
        Ok(Self { shapes: HashMap::new(), handle, blas: blas.clone() })
    }

    /// Queues `matmul` and returns true, or returns false if cuBLASLt has no algorithm for it.
    ///
    /// # Safety
    ///
    /// It has no activation, and a bias only of the output's dtype. The operands, the workspace of
    /// `tuning`'s size and the stream are valid until it has ended.
    pub(crate) unsafe fn launch(
        &mut self,
        matmul: &Matmul,
        tuning: Tuning,
        workspace: *mut u8,
        stream: Stream,
    ) -> Result<bool> {
        if self.shapes.len() >= MOST_SHAPES {
            self.shapes.clear();
        }
        let (blas, handle) = (&*self.blas, &self.handle);
        let slot = match self.shapes.entry(Shape::of(matmul, tuning)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let prepared = if_supported(prepare(blas, handle, entry.key(), matmul))?;
                if prepared.is_none() {
                    tracing::warn!("cuBLASLt has no algorithm for {matmul:?}; a slower way is taken");
                }
                entry.insert(prepared)
            }
        };
        let Some(Prepared { descriptors, algorithm }) = slot else { return Ok(false) };
        descriptors.set_bias(blas, matmul)?;
        let (alpha, beta) = (matmul.scale, f32::from(matmul.accumulate));
        let [a, b, d] = descriptors.layouts.each_ref().map(|layout| layout.raw);
        let out = matmul.out.ptr.cast();
        // SAFETY: the descriptors are those of these operands, which the caller vouches for.
        let launched = unsafe {
            call!(
                blas,
                cublasLtMatmul(
                    handle.raw,
                    descriptors.operation.raw,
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
        };
        Ok(if_supported(launched)?.is_some())
    }
}

fn prepare(
    blas: &Blas,
    handle: &Handle<cublasLtContext>,
    shape: &Shape,
    matmul: &Matmul,
) -> Result<Prepared> {
    let descriptors = Descriptors::new(blas, shape)?;
    // The heuristic reads the bias's alignment from its address.
    descriptors.set_bias(blas, matmul)?;
    let [a, b, d] = descriptors.layouts.each_ref().map(|layout| layout.raw);
    let (mut results, mut found) = ([HeuristicResult::EMPTY; ALGORITHMS as usize], 0);
    let wanted = (shape.tuning.algorithm + 1).min(ALGORITHMS) as c_int;
    // SAFETY: the handles are live, the attributes have these types, and at most `wanted` results are written.
    unsafe {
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
        )?;
    }
    match results.iter().take(found as usize).rfind(|result| result.status == 0) {
        Some(result) => Ok(Prepared { descriptors, algorithm: result.algorithm }),
        None => Err(Error::unsupported("cuBLASLt suggests no algorithm")),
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
