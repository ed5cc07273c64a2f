//! What NVIDIA's own libraries can show without a GPU. `COC_CUDA_LIBRARY_PATH` must lead to them.

use std::ffi::CStr;

use crate::api::{Blas, Nccl, Nvrtc};
use crate::kernels::{self, quantised};

const TOOLKITS: &[u32] = &[13, 12];
/// Makes it an error for a kernel to spill registers, or to keep an array in local memory.
const ONLY_REGISTERS: &[&CStr] = &[
    c"--ptxas-options=--warn-on-spills",
    c"--ptxas-options=--warn-on-local-memory-usage",
    c"--ptxas-options=--warning-as-error",
];

#[test]
fn cublaslt_and_nccl_have_every_function() {
    let (blas, nccl) = (Blas::load(TOOLKITS).unwrap(), Nccl::load().unwrap());
    assert!(!blas.library.is_stand_in() && !nccl.library.is_stand_in());
    nccl.window_functions().unwrap();
    let errors = [blas.check("f", 15), nccl.check("f", 5)].map(|result| result.unwrap_err().to_string());
    assert!(
        errors[0].contains("CUBLAS_STATUS_NOT_SUPPORTED") && errors[1].contains("invalid usage"),
        "{errors:?}"
    );
}

#[test]
fn nvrtc_compiles_every_kernel_for_each_generation_without_spills() {
    let nvrtc = Nvrtc::load(TOOLKITS).unwrap();
    assert!(!nvrtc.library.is_stand_in());
    let has_blackwell =
        !["12.0", "12.1", "12.2", "12.3", "12.4", "12.5", "12.6"].contains(&&*nvrtc.version());
    for architecture in [80, 90].into_iter().chain(has_blackwell.then_some(100)) {
        for (source, names) in
            [(kernels::SOURCE, &kernels::NAMES[..]), (quantised::SOURCE, &quantised::NAMES)]
        {
            let code = nvrtc.compile(source, architecture, ONLY_REGISTERS).unwrap();
            let holds = |name: &[u8]| code.windows(name.len()).any(|window| window == name);
            assert!(code.starts_with(b"\x7fELF") && names.iter().all(|name| holds(name.to_bytes_with_nul())));
        }
    }
    let error = nvrtc.compile("not a program", 90, &[]).unwrap_err().to_string();
    assert!(error.contains("NVRTC_ERROR_COMPILATION") && error.contains("kernels.cu(1)"), "{error}");
}

#[test]
fn a_kernel_that_needs_local_memory_would_be_noticed() {
    let source =
        "__global__ void f(int* p) { int a[99]; for (int i = 0; i < 99; i++) a[p[i]] = i; *p = a[*p]; }";
    let nvrtc = Nvrtc::load(TOOLKITS).unwrap();
    nvrtc.compile(source, 90, &[]).unwrap();
    let error = nvrtc.compile(source, 90, ONLY_REGISTERS).unwrap_err().to_string();
    assert!(error.contains("Local memory used"), "{error}");
}
