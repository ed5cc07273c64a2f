//! An operation's life: create, set up, execute.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use crate::atb::{ContextHandle, shim};
use crate::traps;
use crate::{Context, Error, Param, Result, Tensor, ffi};

const ELEWISE_MULS: i32 = 2;
const ELEWISE_ADD: i32 = 8;
const ACTIVATION_RELU: i32 = 1;
const ACTIVATION_GELU: i32 = 2;
const TANH_MODE: i32 = 0;
const NONE_MODE: i32 = 1;

/// No operation that [`Param`] can describe has more outputs.
const MAX_OUTPUTS: usize = 2;

/// An `atb::Operation`. One serves any shapes, so create it once.
pub struct Operation {
    context: Arc<ContextHandle>,
    raw: *mut ffi::coc_atb_operation,
    param: Param,
    input_count: usize,
    output_count: usize,
}

// SAFETY: ATB lets any one thread use an operation.
unsafe impl Send for Operation {}

/// An operation that is set up for certain tensors. It runs on those and no others.
pub struct Ready<'a> {
    operation: &'a mut Operation,
    _context: &'a mut Context,
    workspace_bytes: u64,
}

impl Operation {
    /// Creates an operation that will run in `context`. It contacts no peer.
    pub fn new(context: &Context, param: &Param) -> Result<Self> {
        if let Param::LinearParallel(param) = param {
            traps::check_param(param)?;
        }
        let atb = &context.0.atb;
        let (entries, mut raw) = (atb.entries(), ptr::null_mut());
        let out = &raw mut raw;
        macro_rules! create {
            ($function:ident($($arg:expr),*)) => {
                // SAFETY: the entry is `CreateOperation` for this parameter, which ATB copies.
                unsafe { shim!(atb, "CreateOperation", $function(entries.$function, $($arg,)* out)) }
            };
        }
        match param {
            Param::LinearParallel(param) => create!(create_linear_parallel(&param.raw())),
            Param::Linear(p) => create!(create_linear(p.transpose_a, p.transpose_b, p.has_bias, p.en_accum)),
            Param::Add => create!(create_elewise(ELEWISE_ADD, 0.0)),
            Param::Muls(factor) => create!(create_elewise(ELEWISE_MULS, *factor)),
            Param::Relu => create!(create_activation(ACTIVATION_RELU, TANH_MODE)),
            Param::Gelu => create!(create_activation(ACTIVATION_GELU, NONE_MODE)),
            Param::GeluTanh => create!(create_activation(ACTIVATION_GELU, TANH_MODE)),
            Param::Softmax(axis) => create!(create_softmax(*axis)),
        }?;
        let mut operation =
            Self { context: context.0.clone(), raw, param: param.clone(), input_count: 0, output_count: 0 };
        let (mut inputs, mut outputs) = (0, 0);
        // SAFETY: the operation is live.
        unsafe { shim!(atb, "Operation::GetInputNum", count_tensors(raw, &mut inputs, &mut outputs))? };
        (operation.input_count, operation.output_count) = (inputs as usize, outputs as usize);
        if operation.output_count > MAX_OUTPUTS {
            return Err(Error::Refused(format!("{param:?} has {outputs} outputs, which is unexpected")));
        }
        Ok(operation)
    }

    /// What it was created from.
    pub fn param(&self) -> &Param {
        &self.param
    }

    /// The number of inputs that it takes.
    pub fn input_count(&self) -> usize {
        self.input_count
    }

    /// The number of outputs that it writes.
    pub fn output_count(&self) -> usize {
        self.output_count
    }

    /// The dtype and shape of each output for these inputs.
    pub fn infer_shape(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(self.infer(inputs)?[..self.output_count].to_vec())
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<[Tensor; MAX_OUTPUTS]> {
        let mut outputs = [Tensor::ABSENT; MAX_OUTPUTS];
        let (given, inferred) = (inputs.as_ptr().cast(), outputs.as_mut_ptr().cast());
        // SAFETY: `Tensor` has the shim's layout, and both arrays hold the stated numbers.
        unsafe {
            shim!(
                self.context.atb,
                "Operation::InferShape",
                infer_shape(self.raw, given, inputs.len(), inferred, self.output_count)
            )?;
        }
        Ok(outputs)
    }

    /// Checks the tensors, more strictly than ATB does, and sets the operation up for them.
    ///
    /// The first setup in an lcoc domain forms its group: it blocks until every rank has come,
    /// for ever if one does not.
    ///
    /// # Safety
    /// The context's device is current on this thread, and a `hccl_comm` in the parameters is live.
    pub unsafe fn setup<'a>(
        &'a mut self,
        context: &'a mut Context,
        inputs: &[Tensor],
        outputs: &[Tensor],
    ) -> Result<Ready<'a>> {
        if !Arc::ptr_eq(&self.context, &context.0) {
            return Err(Error::Refused("the operation was created in another context".into()));
        }
        // Setup checks less than InferShape, and takes some outputs' sizes on trust.
        let expected = &self.infer(inputs)?[..self.output_count];
        let alike = |(a, b): (&Tensor, &Tensor)| a.dtype() == b.dtype() && a.dims() == b.dims();
        if expected.len() != outputs.len() || !expected.iter().zip(outputs).all(alike) {
            return Err(Error::Refused(format!("expected outputs {expected:?}, got {outputs:?}")));
        }
        if let Param::LinearParallel(param) = &self.param {
            traps::check_tensors(param, inputs, outputs)?;
        }
        let (given, written, mut workspace_bytes) = (inputs.as_ptr().cast(), outputs.as_ptr().cast(), 0);
        // SAFETY: `Tensor` has the shim's layout; the operation and context are borrowed exclusively.
        unsafe {
            shim!(
                self.context.atb,
                "Operation::Setup",
                setup(
                    self.raw,
                    context.0.raw,
                    given,
                    inputs.len(),
                    written,
                    outputs.len(),
                    &mut workspace_bytes
                )
            )?;
        }
        Ok(Ready { operation: self, _context: context, workspace_bytes })
    }
}

impl Ready<'_> {
    /// The device memory that [`execute`](Self::execute) needs. It is often 0.
    pub fn workspace_bytes(&self) -> u64 {
        self.workspace_bytes
    }

    /// Queues the operation on the context's stream.
    ///
    /// # Safety
    /// The tensors and [`workspace_bytes`](Self::workspace_bytes) at `workspace` are memory of the
    /// current device. They and the context outlive the queued work. All ranks of a group issue the
    /// same operations with the same shapes in the same order.
    pub unsafe fn execute(self, workspace: *mut c_void) -> Result<()> {
        let Operation { context, raw, .. } = self.operation;
        // SAFETY: passed on to the caller.
        unsafe {
            shim!(
                context.atb,
                "Operation::Execute",
                execute(*raw, context.raw, workspace, self.workspace_bytes)
            )
        }
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let atb = &self.context.atb;
        let entry = atb.entries().destroy_operation;
        // SAFETY: it is destroyed once, before its context. ATB allows that while its work is queued.
        let _ = unsafe { shim!(atb, "DestroyOperation", destroy_operation(entry, self.raw)) };
    }
}
