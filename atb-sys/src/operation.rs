//! An operation's life: create, set up, execute.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::{Arc, Weak};

use crate::atb::{ContextHandle, shim};
use crate::traps;
use crate::{Context, Error, LinearParallelParam, ParallelType, Param, QuantType, Result, Tensor, ffi};

const INVALID_PARAMETER: i32 = 1;
const ELEWISE_ADD: i32 = 8;
const ACTIVATION_RELU: i32 = 1;
const ACTIVATION_GELU: i32 = 2;
const TANH_MODE: i32 = 0;
const NONE_MODE: i32 = 1;

/// x, the weight, its offset and scale, and the per-token scale.
const PER_TOKEN_INPUTS: usize = 5;
/// No operation that [`Param`] can describe has more outputs.
const MAX_OUTPUTS: usize = 2;

thread_local! {
    /// Stands for this thread. A weak handle to it is equal to no other thread's, and dies with the thread.
    static THREAD: Arc<()> = Arc::new(());
}

/// An `atb::Operation`. One serves any shapes, so create it once for each thread that uses it.
///
/// The first setup leaves it with a pointer into a tiling cache of that thread, so a setup on any other is
/// refused. Only LinearParallel with backend `lcoc` may move. Any thread may drop an operation.
pub struct Operation {
    context: Arc<ContextHandle>,
    raw: *mut ffi::coc_atb_operation,
    param: Param,
    input_count: usize,
    output_count: usize,
    /// The thread whose tiling cache it uses.
    thread: Option<Weak<()>>,
}

// SAFETY: only Setup and Execute reach the first thread's cache, and `setup` and `Ready` keep both on that thread.
unsafe impl Send for Operation {}

/// An operation that is set up for certain tensors. It runs on those and no others.
///
/// It stays on its thread:
///
/// ```compile_fail
/// fn send(ready: atb_sys::Ready<'_>) -> impl Send { ready }
/// ```
pub struct Ready<'a> {
    operation: &'a mut Operation,
    _context: &'a mut Context,
    workspace_bytes: u64,
    _not_send: PhantomData<*const ()>,
}

impl Operation {
    /// Creates an operation that will run in `context`. It contacts no peer.
    pub fn new(context: &Context, param: &Param) -> Result<Self> {
        if let Param::LinearParallel(param) = param {
            traps::check_param(param)?;
            if traps::needs_newer_quantisation(param) && !Self::has_per_token(context, param)? {
                return Err(Error::Refused(
                    "LinearParallel: before 8.2.RC1, ATB has no per-token scales and quantises no gather or scatter".into(),
                ));
            }
        }
        Self::create(context, param)
    }

    /// Whether the library knows per-token scales, which shows in the number of inputs that it wants.
    fn has_per_token(context: &Context, like: &LinearParallelParam) -> Result<bool> {
        let mut probe =
            LinearParallelParam::lcoc(ParallelType::LINEAR_ALL_REDUCE, like.rank, like.rank_size, "");
        (probe.hccl_comm, probe.rank_table_file) = (like.hccl_comm, like.rank_table_file.clone());
        probe.quant_type = QuantType::PER_TOKEN;
        Ok(Self::create(context, &Param::LinearParallel(probe))?.input_count == PER_TOKEN_INPUTS)
    }

    fn create(context: &Context, param: &Param) -> Result<Self> {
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
            Param::Add => create!(create_elewise(ELEWISE_ADD)),
            Param::Relu => create!(create_activation(ACTIVATION_RELU, TANH_MODE)),
            Param::Gelu => create!(create_activation(ACTIVATION_GELU, NONE_MODE)),
            Param::GeluTanh => create!(create_activation(ACTIVATION_GELU, TANH_MODE)),
            Param::Softmax(axis) => create!(create_softmax(*axis)),
        }
        .map_err(|error| explain_refusal(param, error))?;
        let (context, thread) = (context.0.clone(), None);
        let mut operation =
            Self { context, raw, param: param.clone(), input_count: 0, output_count: 0, thread };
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

    /// Whether this thread may set it up.
    pub fn is_usable_here(&self) -> bool {
        let is_this = |thread: &Weak<()>| THREAD.try_with(Arc::as_ptr) == Ok(thread.as_ptr());
        self.thread.as_ref().is_none_or(is_this)
    }

    /// Whether the one thread that may set it up has ended.
    pub fn has_outlived_its_thread(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| thread.strong_count() == 0)
    }

    fn bind_to_thread(&mut self) -> Result<()> {
        let is_lcoc = matches!(&self.param, Param::LinearParallel(param) if param.backend == "lcoc");
        if self.thread.is_none() && !is_lcoc {
            let ending = |_| Error::Refused("ATB cannot be used while its thread is ending".into());
            self.thread = Some(THREAD.try_with(Arc::downgrade).map_err(ending)?);
        }
        if !self.is_usable_here() {
            return Err(Error::Refused(
                "the operation was first set up on another thread: create one here".into(),
            ));
        }
        Ok(())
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

    /// What ATB gets in place of the first `inputs.len()`, if not those.
    fn relabelled(&self, inputs: &[Tensor]) -> Option<impl AsRef<[Tensor]> + use<>> {
        if let Param::LinearParallel(param) = &self.param { traps::relabelled(param, inputs) } else { None }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<[Tensor; MAX_OUTPUTS]> {
        let (mut outputs, relabelled) = ([Tensor::ABSENT; MAX_OUTPUTS], self.relabelled(inputs));
        let inputs = relabelled.as_ref().map_or(inputs, |all| &all.as_ref()[..inputs.len()]);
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
        self.bind_to_thread()?;
        // Setup checks less than InferShape, and takes some outputs' sizes on trust.
        let expected = &self.infer(inputs)?[..self.output_count];
        let alike = |(a, b): (&Tensor, &Tensor)| a.dtype() == b.dtype() && a.dims() == b.dims();
        if expected.len() != outputs.len() || !expected.iter().zip(outputs).all(alike) {
            return Err(Error::Refused(format!("expected outputs {expected:?}, got {outputs:?}")));
        }
        if let Param::LinearParallel(param) = &self.param {
            traps::check_tensors(param, inputs, outputs)?;
        }
        let relabelled = self.relabelled(inputs);
        let inputs = relabelled.as_ref().map_or(inputs, |all| &all.as_ref()[..inputs.len()]);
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
        Ok(Ready { operation: self, _context: context, workspace_bytes, _not_send: PhantomData })
    }
}

/// Adds what "invalid parameter" can mean for this kind of operation.
fn explain_refusal(param: &Param, mut error: Error) -> Error {
    if let Error::Status { code: INVALID_PARAMETER, detail, .. } = &mut error {
        let causes = match param {
            Param::LinearParallel(_) => {
                "the rank count may be no power of two or exceed the visible devices, the headers may be newer \
                 than the library, or libopapi.so may be missing under ASCEND_HOME_PATH"
            }
            Param::Linear(_) => {
                "this chip may lack that form of Linear, or the headers may be newer than the library"
            }
            Param::Add => {
                "ATB's element-wise operations need a dozen aclnn operators in libopapi.so, so CANN's kernels \
                 package must be installed in full"
            }
            Param::Relu => "ATB has no ReLU on Ascend 950",
            Param::Gelu | Param::GeluTanh | Param::Softmax(_) => "the headers may be newer than the library",
        };
        *detail = causes.into();
    }
    error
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
        // SAFETY: the operation is set up, and the caller keeps its tensors and the workspace valid.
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
