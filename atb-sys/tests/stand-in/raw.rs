//! LinearParallel through the bare shim, without the checks of `Operation`.

use std::ffi::c_void;
use std::{ptr, slice};

use atb_sys::{Tensor, ffi};

use crate::harness::Device;

pub struct Raw {
    shim: &'static ffi::coc_atb_shim,
    context: *mut ffi::coc_atb_context,
    create: *mut c_void,
}

pub type RawOperation = *mut ffi::coc_atb_operation;

pub fn lcoc(parallel_type: i32, rank: i32, rank_size: i32, domain: &str) -> ffi::coc_atb_linear_parallel {
    let text = |text: &str| ffi::coc_atb_text { bytes: text.as_ptr().cast(), length: text.len() };
    ffi::coc_atb_linear_parallel {
        parallel_type,
        rank,
        rank_size,
        trans_weight: true,
        backend: text("lcoc"),
        comm_domain: text(domain),
        quant_type: -1,
        out_data_type: -1,
        // SAFETY: the other fields are numbers, flags and pointers.
        ..unsafe { std::mem::zeroed() }
    }
}

fn result<T>(status: i32, value: T) -> Result<T, i32> {
    if status == 0 { Ok(value) } else { Err(status) }
}

// Nothing here is ever destroyed, and the stand-in checks every device address.
impl Raw {
    pub fn new(device: &Device) -> Self {
        // SAFETY: the symbols are libatb's, which `device` keeps loaded, and the shim is of its ABI.
        unsafe {
            let library = libloading::Library::new(device.atb.path()).unwrap();
            let entry = |name: &str| *library.get::<*mut c_void>(name).unwrap();
            let shim = &*[ffi::coc_atb_shim_abi0, ffi::coc_atb_shim_abi1][device.atb.cxx_abi() as usize]();
            let mut context = ptr::null_mut();
            assert_eq!(
                shim.create_context.unwrap()(entry("_ZN3atb13CreateContextEPPNS_7ContextE"), &mut context),
                0
            );
            assert_eq!(shim.set_stream.unwrap()(context, device.stream), 0);
            let create =
                entry("_ZN3atb15CreateOperationINS_5infer19LinearParallelParamEEEiRKT_PPNS_9OperationE");
            Self { shim, context, create }
        }
    }

    pub fn create(&self, param: &ffi::coc_atb_linear_parallel) -> Result<RawOperation, i32> {
        let mut operation = ptr::null_mut();
        // SAFETY: the callers keep the parameter's strings alive.
        let status = unsafe { self.shim.create_linear_parallel.unwrap()(self.create, param, &mut operation) };
        result(status, operation)
    }

    /// The rows and columns of each output.
    pub fn infer(
        &self,
        operation: RawOperation,
        inputs: &[Tensor],
        outputs: usize,
    ) -> Result<Vec<[usize; 2]>, i32> {
        let mut shapes = [Tensor::ABSENT; 2];
        let (given, inferred) = (inputs.as_ptr().cast(), shapes.as_mut_ptr().cast());
        // SAFETY: `Tensor` has the shim's layout.
        let (status, shapes): (_, &[ffi::coc_atb_tensor]) = unsafe {
            let status = self.shim.infer_shape.unwrap()(operation, given, inputs.len(), inferred, outputs);
            (status, slice::from_raw_parts(inferred, outputs))
        };
        result(status, shapes.iter().map(|shape| [shape.dims[0] as usize, shape.dims[1] as usize]).collect())
    }

    pub fn setup(&self, operation: RawOperation, inputs: &[Tensor], outputs: &[Tensor]) -> Result<u64, i32> {
        let (given, written, mut bytes) = (inputs.as_ptr().cast(), outputs.as_ptr().cast(), 0);
        // SAFETY: `Tensor` has the shim's layout.
        let status = unsafe {
            self.shim.setup.unwrap()(
                operation,
                self.context,
                given,
                inputs.len(),
                written,
                outputs.len(),
                &mut bytes,
            )
        };
        result(status, bytes)
    }

    pub fn execute(&self, operation: RawOperation, workspace: *mut c_void, bytes: u64) -> i32 {
        // SAFETY: the operation and the context are live.
        unsafe { self.shim.execute.unwrap()(operation, self.context, workspace, bytes) }
    }
}
