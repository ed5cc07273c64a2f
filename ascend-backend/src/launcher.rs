//! Queues single operators of ATB and aclnn on one stream, and hands out its scratch memory.

use std::ffi::c_void;
use std::ptr;

use atb_sys::aclnn::{self, Aclnn, Executor, Operand};
use atb_sys::{Context, Operation, Param, Ready, Tensor, acl};
use coc_core::device::CallScope;
use coc_core::{DType, Result};

use crate::libraries::Checked;
use crate::npu::Npu;
use crate::view::View;

const SCRATCH_ALIGNMENT: usize = 512;
/// What `aclrtMemcpyAsync` demands of both addresses.
pub const COPY_ALIGNMENT: usize = 64;
/// Reserved for an aclnn operator besides copies of its operands: it tells its needs only when it must run.
const ACLNN_MARGIN: usize = 32 << 20;
/// The tiling buffers of an ATB context: 32 of 3 MiB, the fewest that ATB allows.
const ATB_CONTEXT_BYTES: usize = 96 << 20;

/// An ATB context, made on first use, with its operations, the most recently used last.
///
/// Most operations serve one thread only, so each living thread has its own. The cache needs no limit, since
/// there are few distinct parameters.
#[derive(Default)]
pub struct OperationCache {
    cache: Vec<Operation>,
    context: Option<Context>,
}

impl OperationCache {
    /// The device must be current.
    pub fn context(&mut self, npu: &Npu) -> atb_sys::Result<&mut Context> {
        open(&mut self.context, npu)
    }

    pub fn device_bytes(&self) -> usize {
        if self.context.is_some() { ATB_CONTEXT_BYTES } else { 0 }
    }

    /// Sets up the operation for `param`. That is done before every run, so no shape can be stale.
    ///
    /// # Safety
    ///
    /// The device must be current.
    pub unsafe fn setup(
        &mut self,
        npu: &Npu,
        param: &Param,
        inputs: &[Tensor],
        outputs: &[Tensor],
    ) -> atb_sys::Result<Ready<'_>> {
        let context = open(&mut self.context, npu)?;
        let suits = |operation: &Operation| operation.is_usable_here() && operation.param() == param;
        let operation = match self.cache.iter().rposition(suits) {
            Some(index) => self.cache.remove(index),
            None => {
                self.cache.retain(|operation| !operation.has_outlived_its_thread());
                Operation::new(context, param)?
            }
        };
        let last = self.cache.len();
        self.cache.push(operation);
        // SAFETY: the caller has made the device current, and no parameter here holds a communicator.
        unsafe { self.cache[last].setup(context, inputs, outputs) }
    }
}

fn open<'a>(context: &'a mut Option<Context>, npu: &Npu) -> atb_sys::Result<&'a mut Context> {
    match context {
        Some(context) => Ok(context),
        none => Ok(none.insert(Context::new(&npu.libraries.atb)?)),
    }
}

/// The second call of an aclnn operator.
pub type AclnnRun = unsafe fn(&Aclnn, *mut c_void, u64, Executor, acl::Stream) -> atb_sys::Result<()>;

/// Runs an aclnn operator. In the arguments of its first call, each view's name stands for its descriptor,
/// which is null for `None`.
macro_rules! run_aclnn {
    ($launcher:expr, [$($view:ident),*], $plan:ident($($argument:expr),*), $run:ident) => {
        $launcher.aclnn([$($view.into()),*], Aclnn::$run, |aclnn, [$($view),*], bytes, executor| {
            // SAFETY: the descriptors are live, and in the order of Huawei's manual.
            unsafe { aclnn.$plan($($argument,)* bytes, executor) }
        })
    };
}

pub(crate) use run_aclnn;

pub struct Launcher<'a, 'q> {
    pub npu: &'a Npu,
    operations: &'a mut OperationCache,
    scope: &'a mut CallScope<'q, Npu>,
    /// The bytes of scratch that are handed out.
    used: usize,
    /// A dry run queues nothing. It only creates the operations and grows the scratch.
    dry_run: bool,
}

impl<'a, 'q> Launcher<'a, 'q> {
    /// # Safety
    ///
    /// The device must be current. Unless this is a dry run, every view that it is given must be
    /// memory of the device until the call's work has ended, and no peer may meet an lcoc operation that it
    /// runs with a different one.
    pub unsafe fn new(
        npu: &'a Npu,
        operations: &'a mut OperationCache,
        scope: &'a mut CallScope<'q, Npu>,
        dry_run: bool,
    ) -> Self {
        Self { npu, operations, scope, used: 0, dry_run }
    }

    /// A dense view in scratch, which is this launcher's until it is dropped.
    pub fn temporary(&mut self, dtype: DType, dims: [usize; 3]) -> Result<View> {
        let bytes = View::dense(ptr::null_mut(), dtype, dims).bytes();
        let ptr = free_scratch(self.scope, self.used, bytes)?;
        self.used += bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        Ok(View::dense(ptr, dtype, dims))
    }

    pub fn temporaries<const N: usize>(&mut self, dtype: DType, dims: [usize; 3]) -> Result<[View; N]> {
        let mut views = [View::dense(ptr::null_mut(), dtype, dims); N];
        for view in &mut views {
            *view = self.temporary(dtype, dims)?;
        }
        Ok(views)
    }

    /// Takes back the temporaries of `work` when it returns. Later operators run after its own, on one stream.
    pub fn scoped(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let used = self.used;
        let outcome = work(self);
        self.used = used;
        outcome
    }

    /// In a dry run, grows the scratch for a vendor's kernel that may want more at fewer rows. Returns whether it is one.
    pub fn set_aside(&mut self, bytes: usize) -> Result<bool> {
        if self.dry_run {
            self.temporary(DType::U8, [1, 1, bytes])?;
        }
        Ok(self.dry_run)
    }

    /// `view` itself if it is dense and of `dtype`; otherwise room for it.
    pub fn dense_target(&mut self, view: View, dtype: DType) -> Result<View> {
        if view.is_dense() && view.dtype == dtype { Ok(view) } else { self.temporary(dtype, view.dims) }
    }

    /// Dense room for `view`'s values that is none of `inputs`, since few operators may write what they read.
    pub fn target_apart_from(&mut self, view: View, inputs: &[View]) -> Result<View> {
        if view.is_dense() && inputs.iter().all(|input| input.ptr != view.ptr) {
            Ok(view)
        } else {
            self.temporary(view.dtype, view.dims)
        }
    }

    /// The values of `view`, dense and of `dtype`.
    pub fn dense(&mut self, view: View, dtype: DType) -> Result<View> {
        let place = self.dense_target(view, dtype)?;
        self.copy(view, place).map(|()| place)
    }

    /// Runs an operation of ATB on dense views. An optional input that is `None` keeps its place.
    pub fn atb<V: Copy + Into<Option<View>>>(
        &mut self,
        param: &Param,
        inputs: &[V],
        outputs: &[View],
    ) -> Result<()> {
        let mut tensors = [Tensor::ABSENT; 6];
        let views = inputs.iter().map(|&input| input.into()).chain(outputs.iter().copied().map(Some));
        for (tensor, view) in tensors.iter_mut().zip(views) {
            *tensor = view.map_or(Ok(Tensor::ABSENT), |view| view.for_atb())?;
        }
        let (inputs, outputs) = tensors[..inputs.len() + outputs.len()].split_at(inputs.len());
        // SAFETY: the device is current, as `new` requires, and the scope's stream is valid for its call.
        let ready = unsafe {
            self.operations
                .context(self.npu)
                .checked()?
                .set_stream(self.scope.stream().as_raw())
                .checked()?;
            self.operations.setup(self.npu, param, inputs, outputs).checked()?
        };
        let workspace = free_scratch(self.scope, self.used, ready.workspace_bytes() as usize)?;
        // SAFETY: the views are valid, as `new` requires, and the scope keeps the scratch. lcoc also needs
        // equal calls on all ranks. The core compares each call's signature before it is queued, so two ranks
        // that differ never both get here, and equal signatures give equal plans.
        if self.dry_run { Ok(()) } else { unsafe { ready.execute(workspace.cast()) }.checked() }
    }

    /// Copies between any strides and dtypes. Extents of 1 in `from` are stretched.
    pub fn copy(&mut self, from: View, to: View) -> Result<()> {
        if from == to {
            return Ok(());
        }
        if self.dry_run && from.dtype == to.dtype {
            // aclnn slices the source and transposes it, and stretches or transposes that for the target.
            let sources = usize::from(!from.is_dense()) + usize::from(from.is_transposed());
            let targets = usize::from(!to.is_dense() || from.dims != to.dims);
            let bytes = sources * from.bytes() + targets * to.bytes() + ACLNN_MARGIN;
            return free_scratch(self.scope, self.used, bytes).map(drop);
        }
        let alike = from.dims == to.dims && from.dtype == to.dtype && from.is_dense() && to.is_dense();
        if alike && (from.ptr.addr() | to.ptr.addr()).is_multiple_of(COPY_ALIGNMENT) {
            let (from, bytes, to) = (from.ptr.cast(), to.bytes(), to.ptr.cast());
            let (kind, stream) = (acl::MEMCPY_DEVICE_TO_DEVICE, self.scope.stream().as_raw());
            // SAFETY: both views are valid, as `new` requires, and each is one run of `bytes`.
            return unsafe { self.npu.acl().aclrtMemcpyAsync(to, bytes, from, bytes, kind, stream) }
                .checked();
        }
        run_aclnn!(self, [from, to], aclnnInplaceCopyGetWorkspaceSize(to, from), aclnnInplaceCopy)
    }

    pub fn fill(&mut self, to: View, value: f32) -> Result<()> {
        let x = self.npu.libraries.aclnn.scalar(value).checked()?;
        run_aclnn!(self, [to], aclnnInplaceFillScalarGetWorkspaceSize(to, x.raw()), aclnnInplaceFillScalar)
    }

    /// Zeroes each element whose column exceeds its row by more than `diagonal`.
    pub fn keep_lower(&mut self, x: View, diagonal: usize) -> Result<()> {
        run_aclnn!(self, [x], aclnnInplaceTrilGetWorkspaceSize(x, diagonal as i64), aclnnInplaceTril)
    }

    /// Zeroes each element whose column exceeds its row by less than `diagonal`.
    pub fn keep_upper(&mut self, x: View, diagonal: usize) -> Result<()> {
        run_aclnn!(self, [x], aclnnInplaceTriuGetWorkspaceSize(x, diagonal as i64), aclnnInplaceTriu)
    }

    pub fn sigmoid(&mut self, x: View, out: View) -> Result<()> {
        run_aclnn!(self, [x, out], aclnnSigmoidGetWorkspaceSize(x, out), aclnnSigmoid)
    }

    pub fn relu(&mut self, x: View, out: View) -> Result<()> {
        run_aclnn!(self, [x, out], aclnnReluGetWorkspaceSize(x, out), aclnnRelu)
    }

    /// This is aclnn's, since ATB's operation would reuse a cached factor that lies within 1e-6 of this one.
    pub fn scale(&mut self, x: View, factor: f32, out: View) -> Result<()> {
        let factor = self.npu.libraries.aclnn.scalar(factor).checked()?;
        run_aclnn!(self, [x, out], aclnnMulsGetWorkspaceSize(x, factor.raw(), out), aclnnMuls)
    }

    pub fn leaky_relu(&mut self, x: View, slope: f32, out: View) -> Result<()> {
        let slope = self.npu.libraries.aclnn.scalar(slope).checked()?;
        run_aclnn!(self, [x, out], aclnnLeakyReluGetWorkspaceSize(x, slope.raw(), out), aclnnLeakyRelu)
    }

    pub fn multiply_elements(&mut self, x: View, y: View, out: View) -> Result<()> {
        run_aclnn!(self, [x, y, out], aclnnMulGetWorkspaceSize(x, y, out), aclnnMul)
    }

    pub fn add_scalar(&mut self, x: View, term: f32, out: View) -> Result<()> {
        let aclnn = &self.npu.libraries.aclnn;
        let (term, one) = (aclnn.scalar(term).checked()?, aclnn.scalar(1.0).checked()?);
        run_aclnn!(self, [x, out], aclnnAddsGetWorkspaceSize(x, term.raw(), one.raw(), out), aclnnAdds)
    }

    /// `silu(left half) * right half` of dense rows, computed in f32.
    pub fn swiglu(&mut self, x: View, out: View) -> Result<()> {
        run_aclnn!(self, [x, out], aclnnSwiGluGetWorkspaceSize(x, -1, out), aclnnSwiGlu)
    }

    /// The RMSNorm of dense rows. All operands have one dtype.
    pub fn norm(&mut self, x: View, weight: View, eps: f32, out: View) -> Result<()> {
        let (gamma, rstd, eps) = (weight.as_vector(), self.room_for_rstd(x)?, f64::from(eps));
        run_aclnn!(
            self,
            [x, gamma, out, rstd],
            aclnnRmsNormGetWorkspaceSize(x, gamma, eps, out, rstd),
            aclnnRmsNorm
        )
    }

    /// Writes `x + y` to `sum` and its norm to `out`, as `norm` does.
    pub fn add_and_norm(
        &mut self,
        [x, y]: [View; 2],
        weight: View,
        eps: f32,
        [out, sum]: [View; 2],
    ) -> Result<()> {
        let (gamma, rstd, eps) = (weight.as_vector(), self.room_for_rstd(x)?, f64::from(eps));
        run_aclnn!(
            self,
            [x, y, gamma, out, rstd, sum],
            aclnnAddRmsNormGetWorkspaceSize(x, y, gamma, eps, out, rstd, sum),
            aclnnAddRmsNorm
        )
    }

    /// The same with the norm written to `x` and the sum to `y`. Older releases lack it.
    pub fn add_and_norm_in_place(&mut self, [x, y]: [View; 2], weight: View, eps: f32) -> Result<()> {
        let (gamma, rstd, eps) = (weight.as_vector(), self.room_for_rstd(x)?, f64::from(eps));
        run_aclnn!(
            self,
            [x, y, gamma, rstd],
            aclnnInplaceAddRmsNormGetWorkspaceSize(x, y, gamma, eps, rstd),
            aclnnInplaceAddRmsNorm
        )
    }

    /// The norms insist on writing each row's factor somewhere.
    fn room_for_rstd(&mut self, x: View) -> Result<View> {
        self.npu.check_norm(x.elements())?;
        self.temporary(DType::F32, [x.dims[0], x.dims[1], 1])
    }

    /// The product of f32 matrices, in full precision.
    pub fn gemm_f32(&mut self, a: View, b: View, out: View) -> Result<()> {
        run_aclnn!(self, [a, b, out], aclnnMatmulGetWorkspaceSize(a, b, out, aclnn::KEEP_DTYPE), aclnnMatmul)
    }

    /// What `run_aclnn!` calls.
    pub fn aclnn<const N: usize>(
        &mut self,
        views: [Option<View>; N],
        run: AclnnRun,
        plan: impl FnOnce(&Aclnn, [Operand; N], &mut u64, &mut Executor) -> atb_sys::Result<()>,
    ) -> Result<()> {
        if self.dry_run {
            let widened = |view: &View| view.bytes().max(view.elements() * DType::F32.size());
            let largest = views.iter().flatten().map(widened).max().unwrap_or(0);
            return free_scratch(self.scope, self.used, N * largest + ACLNN_MARGIN).map(drop);
        }
        let aclnn = &self.npu.libraries.aclnn;
        let (mut descriptors, mut handles) = ([const { None }; N], [ptr::null_mut(); N]);
        for (index, view) in views.iter().enumerate() {
            let Some(view) = view else { continue };
            handles[index] = descriptors[index].insert(view.for_aclnn(aclnn)?).raw();
        }
        let (mut bytes, mut executor) = (0, ptr::null_mut());
        plan(aclnn, handles, &mut bytes, &mut executor).checked()?;
        let workspace = free_scratch(self.scope, self.used, bytes as usize)?;
        // SAFETY: the views are valid, the scope keeps the scratch, and the executor is new and used once.
        unsafe { run(aclnn, workspace.cast(), bytes, executor, self.scope.stream().as_raw()) }.checked()
    }
}

/// `bytes` of the stream's scratch after the first `used`. If that makes it grow, the scope keeps the
/// old memory until the call has ended, so what was handed out before stays valid.
fn free_scratch(scope: &mut CallScope<Npu>, used: usize, bytes: usize) -> Result<*mut u8> {
    if bytes == 0 {
        Ok(ptr::null_mut())
    } else {
        Ok(scope.scratch(used.saturating_add(bytes))?.wrapping_add(used))
    }
}
