//! cuBLASLt.

use std::ffi::{c_int, c_void};

use coc_core::{Error, ErrorKind, Result};
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t, cublasLtHandle_t, cublasLtMatmulAlgo_t, cublasLtMatmulAlgoConfigAttributes_t,
    cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, cublasLtMatmulHeuristicResult_t,
    cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, cublasLtMatrixLayout_t,
    cublasLtMatrixLayoutAttribute_t, cublasStatus_t, cudaDataType_t, cudaStream_t,
};

use super::library::Library;

function_table! {
    Blas as sys {
        fn cublasLtGetVersion() -> usize;
        fn cublasLtGetCudartVersion() -> usize;
        fn cublasLtCreate(*mut cublasLtHandle_t);
        fn cublasLtDestroy(cublasLtHandle_t);
        fn cublasLtMatmulDescCreate(*mut cublasLtMatmulDesc_t, cublasComputeType_t, cudaDataType_t);
        fn cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t);
        fn cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, *const c_void, usize);
        fn cublasLtMatrixLayoutCreate(*mut cublasLtMatrixLayout_t, cudaDataType_t, u64, u64, i64);
        fn cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t);
        fn cublasLtMatrixLayoutSetAttribute(
            cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, *const c_void, usize
        );
        fn cublasLtMatmulPreferenceCreate(*mut cublasLtMatmulPreference_t);
        fn cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t);
        fn cublasLtMatmulPreferenceSetAttribute(
            cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
        );
        fn cublasLtMatmulAlgoGetHeuristic(
            cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
            cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, c_int,
            *mut cublasLtMatmulHeuristicResult_t, *mut c_int
        );
        fn cublasLtMatmulAlgoConfigGetAttribute(
            *const cublasLtMatmulAlgo_t, cublasLtMatmulAlgoConfigAttributes_t, *mut c_void, usize, *mut usize
        );
        fn cublasLtMatmul(
            cublasLtHandle_t, cublasLtMatmulDesc_t, *const c_void, *const c_void, cublasLtMatrixLayout_t,
            *const c_void, cublasLtMatrixLayout_t, *const c_void, *const c_void, cublasLtMatrixLayout_t,
            *mut c_void, cublasLtMatrixLayout_t, *const cublasLtMatmulAlgo_t, *mut c_void, usize, cudaStream_t
        );
    }
}

/// `cublasLtMatmulHeuristicResult_t`, with its status as an integer.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct HeuristicResult {
    pub(crate) algorithm: cublasLtMatmulAlgo_t,
    workspace_bytes: usize,
    pub(crate) status: c_int,
    rest: [c_int; 5],
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<HeuristicResult>() == size_of::<cublasLtMatmulHeuristicResult_t>());
    assert!(offset_of!(HeuristicResult, status) == offset_of!(cublasLtMatmulHeuristicResult_t, state));
};

impl HeuristicResult {
    pub(crate) const EMPTY: Self = Self {
        algorithm: cublasLtMatmulAlgo_t { data: [0; 8] },
        workspace_bytes: 0,
        status: -1,
        rest: [0; 5],
    };
}

impl Blas {
    pub(crate) fn load(toolkits: &[u32]) -> Result<Self> {
        let names: Vec<_> = toolkits.iter().map(|major| format!("libcublasLt.so.{major}")).collect();
        Self::resolve(Library::find("cuBLASLt", &names, "cublasLtCreate")?)
    }

    /// The CUDA release that it came with: 13.2 is 13020.
    pub(crate) fn toolkit_version(&self) -> usize {
        // SAFETY: it has no preconditions.
        unsafe { (self.cublasLtGetCudartVersion)() }
    }

    /// 12.9.1 is 120901.
    pub(crate) fn version_code(&self) -> usize {
        // SAFETY: it has no preconditions.
        unsafe { (self.cublasLtGetVersion)() }
    }

    pub(crate) fn version(&self) -> String {
        let code = self.version_code();
        format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)
    }

    pub(crate) fn check(&self, function: &str, status: c_int) -> Result<()> {
        let kind = match status {
            0 => return Ok(()),
            _ if status == cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as c_int => ErrorKind::OutOfMemory,
            _ if status == cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as c_int => ErrorKind::Unsupported,
            // The heuristic and the matmul also give this for sound shapes that they do not take.
            _ if status == cublasStatus_t::CUBLAS_STATUS_INVALID_VALUE as c_int
                && matches!(function, "cublasLtMatmulAlgoGetHeuristic" | "cublasLtMatmul") =>
            {
                ErrorKind::Unsupported
            }
            _ => ErrorKind::Backend,
        };
        // SAFETY: it takes any status, and gives a static string.
        let name = unsafe { self.library.status_name("cublasLtGetStatusName", status) };
        Err(Error::new(kind, format!("{function} failed with status {status} ({name})")))
    }
}
