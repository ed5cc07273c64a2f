//! coc-ops on candle's tensors, without copies. This file needs only those two crates, so an engine can
//! lift it out as it is.

use std::array;

use candle_core::{CpuStorage, DType, Device, Error, Layout, Result, Storage, Tensor, WithDType, bail};
use coc_ops::{
    Activation, Context, Element, ErrorKind, Op, Outline, Output, PreparedWeight, RmsNorm, TensorView,
    TensorViewMut, bf16, f16,
};

/// This rank's shard of a linear layer.
pub struct Linear {
    pub weight: PreparedWeight,
    pub bias: Option<Tensor>,
    pub activation: Activation,
    /// Whether the outputs are this rank's gate features and then its up features.
    pub gated: bool,
}

/// An RMSNorm, whole on every rank.
pub struct Norm {
    pub weight: Tensor,
    pub eps: f32,
}

/// A rank's context, and the candle device whose memory and stream it uses.
pub struct Rank {
    ctx: Context,
    device: Device,
}

impl Rank {
    /// Opens the context's device in candle. All operands must be made on [`device`](Self::device).
    pub fn new(ctx: Context) -> Result<Self> {
        match ctx.device() {
            coc_ops::Device::Cpu => Ok(Self { ctx, device: Device::Cpu }),
            #[cfg(feature = "cuda")]
            coc_ops::Device::Cuda(ordinal) => {
                let device = Device::new_cuda_with_stream(ordinal)?;
                // Clones of the context may outlive this value, so the stream is never destroyed.
                let stream = std::mem::ManuallyDrop::new(device.as_cuda_device()?.cuda_stream()).cu_stream();
                // SAFETY: the stream is on the context's device, and lasts as long as the process.
                let ctx = unsafe { ctx.on_stream(coc_ops::Stream::from_raw(stream.cast())) };
                Ok(Self { ctx, device })
            }
            other => bail!("this build of candle has no storage on {other}"),
        }
    }

    pub fn context(&self) -> &Context {
        &self.ctx
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// `input [.., K]` times a weight that is sharded by output features, in `dtype`.
    pub fn matmul(&self, input: &Tensor, linear: &Linear, dtype: coc_ops::DType) -> Result<Tensor> {
        let op = Op::PureMatmul;
        self.with_views(op, [input, linear.bias_or(input)], |[x, bias]| {
            let (halves, linear) = (if linear.gated { 2 } else { 1 }, linear.borrowed(bias));
            let cols = linear.n() / halves;
            self.output(op, dtype, input, cols, |out| self.ctx.pure_matmul(x, &linear, out))
        })
    }

    /// Adds `input [.., K]` times a weight that is sharded by input features, summed over the ranks, to `residual`.
    /// Returns its norm in the input's dtype, which is also that in which a device sends its partials.
    pub fn matmul_all_reduce(
        &self,
        input: &Tensor,
        linear: &Linear,
        residual: TensorViewMut,
        norm: &Norm,
    ) -> Result<Tensor> {
        let op = Op::MatmulAllReduce;
        self.with_views(op, [input, linear.bias_or(input), &norm.weight], |[x, bias, gain]| {
            let linear = linear.borrowed(bias);
            self.output(op, x.dtype(), input, linear.n(), |out| {
                self.ctx.matmul_all_reduce(x, &linear, norm.output(gain, residual, out))
            })
        })
    }

    /// Adds all ranks' `input` to `residual`. Returns its norm, in the input's dtype.
    pub fn all_reduce(&self, input: &Tensor, residual: TensorViewMut, norm: &Norm) -> Result<Tensor> {
        self.with_views(Op::AllReduce, [input, &norm.weight], |[x, gain]| {
            self.output(Op::AllReduce, x.dtype(), input, x.cols(), |out| {
                self.ctx.all_reduce(x, norm.output(gain, residual, out))
            })
        })
    }

    /// All ranks' `input` side by side, `cols` wide in all.
    pub fn all_gather_columns(&self, input: &Tensor, cols: usize) -> Result<Tensor> {
        self.with_views(Op::AllGatherColumns, [input], |[x]| {
            self.output(Op::AllGatherColumns, x.dtype(), input, cols, |out| {
                self.ctx.all_gather_columns(x, out)
            })
        })
    }

    /// Prepares [`matmul`](Self::matmul) of inputs in `from` into `to`, for up to `most_rows`.
    pub fn reserve_matmul(
        &self,
        from: coc_ops::DType,
        linear: &Linear,
        to: coc_ops::DType,
        most_rows: usize,
    ) -> Result<()> {
        let unused = Tensor::zeros(1, DType::F32, &self.device)?;
        self.with_views(Op::PureMatmul, [linear.bias_or(&unused)], |[bias]| {
            self.ctx.reserve_for(
                &Outline::new(Op::PureMatmul, &linear.borrowed(bias), most_rows).input(from).output(to),
            )
        })
    }

    /// Prepares sums of inputs in `dtype` into any rows of `residual`: [`matmul_all_reduce`](Self::matmul_all_reduce)
    /// with a linear, and [`all_reduce`](Self::all_reduce) without.
    pub fn reserve_sum(
        &self,
        dtype: coc_ops::DType,
        linear: Option<&Linear>,
        residual: TensorView,
        norm: &Norm,
    ) -> Result<()> {
        let op = if linear.is_some() { Op::MatmulAllReduce } else { Op::AllReduce };
        let bias = linear.map_or(&norm.weight, |linear| linear.bias_or(&norm.weight));
        self.with_views(op, [bias, &norm.weight], |[bias, gain]| {
            let outline = match linear {
                Some(linear) => Outline::new(op, &linear.borrowed(bias), residual.rows()).input(dtype),
                None => Outline::collective(op, dtype, residual.rows(), residual.cols()),
            };
            self.ctx.reserve_for(&outline.residual(residual.dtype()).norm(RmsNorm::new(gain, norm.eps)))
        })
    }

    /// A new tensor, all of which `fill` must write.
    pub fn create(
        &self,
        dtype: coc_ops::DType,
        dims: &[usize],
        fill: impl FnOnce(TensorViewMut) -> coc_ops::Result<()>,
    ) -> coc_ops::Result<Tensor> {
        match dtype {
            coc_ops::DType::F16 => self.create_as::<f16>(dims, fill),
            coc_ops::DType::BF16 => self.create_as::<bf16>(dims, fill),
            coc_ops::DType::F32 => self.create_as::<f32>(dims, fill),
            other => Err(invalid(format!("candle has no {other} tensors"))),
        }
    }

    /// Lets `run` fill a new tensor that is like `input`, but `cols` wide and of `dtype`.
    fn output(
        &self,
        op: Op,
        dtype: coc_ops::DType,
        input: &Tensor,
        cols: usize,
        run: impl FnOnce(TensorViewMut) -> coc_ops::Result<()>,
    ) -> coc_ops::Result<Tensor> {
        let mut dims = input.dims().to_vec();
        dims.pop();
        dims.push(cols);
        let mut called = false;
        let output = self.create(dtype, &dims, |out| {
            called = true;
            run(out)
        });
        output.map_err(|error| if called { error } else { self.ctx.refuse(op, error) })
    }

    fn create_as<T: Float>(
        &self,
        dims: &[usize],
        fill: impl FnOnce(TensorViewMut) -> coc_ops::Result<()>,
    ) -> coc_ops::Result<Tensor> {
        let len = dims.iter().product();
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device {
            use candle_core::cuda::{CudaStorage, cudarc::driver::DevicePtrMut};
            let (stream, place, dtype) = (device.cuda_stream(), self.ctx.device(), <T as Element>::DTYPE);
            // SAFETY: these are plain numbers, which `fill` overwrites before anything reads them.
            let mut data = unsafe { device.alloc::<T>(len) }.map_err(out_of_memory)?;
            let (address, written) = data.device_ptr_mut(&stream);
            // SAFETY: `data` has this layout and no other user, and is freed in the stream's order.
            fill(unsafe { TensorViewMut::from_raw_parts(place, address as _, dtype, dims, None) }?)?;
            drop(written);
            let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(data, device.clone()));
            return Ok(Tensor::from_storage(storage, dims, candle_core::op::BackpropOp::none(), false));
        }
        let mut data = Vec::new();
        data.try_reserve_exact(len).map_err(out_of_memory)?;
        data.resize(len, T::default());
        fill(TensorViewMut::new(&mut data, dims)?)?;
        Tensor::from_vec(data, dims, &Device::Cpu).map_err(invalid)
    }

    /// Borrows the tensors' storage for `run`. If it cannot, the peers are told, or they would wait.
    fn with_views<T, const N: usize>(
        &self,
        op: Op,
        tensors: [&Tensor; N],
        run: impl FnOnce([TensorView; N]) -> coc_ops::Result<T>,
    ) -> Result<T> {
        let held = tensors.map(Tensor::storage_and_layout);
        let views = held.iter().zip(tensors).map(|((storage, layout), tensor)| match tensor.dtype() {
            _ if !tensor.device().same_device(&self.device) => {
                Err(invalid("a tensor is not on this rank's candle device"))
            }
            DType::F16 => self.view::<f16>(storage, layout),
            DType::BF16 => self.view::<bf16>(storage, layout),
            DType::F32 => self.view::<f32>(storage, layout),
            other => Err(invalid(format!("tensors must be f16, bf16 or f32, not {}", other.as_str()))),
        });
        let views = views.collect::<coc_ops::Result<Vec<_>>>().map_err(|error| self.ctx.refuse(op, error));
        views.and_then(|views| run(array::from_fn(|index| views[index]))).map_err(Error::wrap)
    }

    fn view<'a, T: Float>(&self, storage: &'a Storage, layout: &Layout) -> coc_ops::Result<TensorView<'a>> {
        let (start, dims, strides) = (layout.start_offset(), layout.dims(), layout.stride());
        match storage {
            Storage::Cpu(storage) => {
                let data = CpuStorage::as_slice::<T>(storage).map_err(invalid)?;
                TensorView::strided(data.get(start..).unwrap_or_default(), dims, strides)
            }
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => {
                use candle_core::cuda::cudarc::driver::DevicePtr;
                let (stream, dtype) = (storage.device.cuda_stream(), <T as Element>::DTYPE);
                let (base, _read) = storage.as_cuda_slice::<T>().map_err(invalid)?.device_ptr(&stream);
                let address = base as usize + start * dtype.size();
                // SAFETY: candle keeps a layout within its storage. It writes and frees that storage
                // only on the context's stream, and so after the work that is queued with this view.
                unsafe {
                    TensorView::from_raw_parts(self.ctx.device(), address as _, dtype, dims, Some(strides))
                }
            }
            _ => Err(invalid("a tensor's storage is not supported")),
        }
    }
}

impl Linear {
    /// `other` stands in for a missing bias, and `borrowed` then ignores it.
    fn bias_or<'a>(&'a self, other: &'a Tensor) -> &'a Tensor {
        self.bias.as_ref().unwrap_or(other)
    }

    fn borrowed<'a>(&'a self, bias: TensorView<'a>) -> coc_ops::Linear<'a> {
        let linear = coc_ops::Linear::prepared(&self.weight);
        let linear = linear.activation(self.activation).gated(self.gated).uneven(true);
        if self.bias.is_some() { linear.bias(bias) } else { linear }
    }
}

impl Norm {
    /// Adds to `residual`, and norms into `normed`. `weight` is this norm's.
    fn output<'a>(
        &self,
        weight: TensorView<'a>,
        residual: TensorViewMut<'a>,
        normed: TensorViewMut<'a>,
    ) -> Output<'a> {
        Output::new(normed).residual(residual).norm(RmsNorm::new(weight, self.eps))
    }
}

/// An element type that both libraries know.
#[cfg(not(feature = "cuda"))]
trait Float: Element + WithDType {}
#[cfg(feature = "cuda")]
trait Float:
    Element + WithDType + candle_core::cuda::CudaDType + candle_core::cuda::cudarc::driver::DeviceRepr
{
}
impl Float for f16 {}
impl Float for bf16 {}
impl Float for f32 {}

fn invalid(reason: impl ToString) -> coc_ops::Error {
    coc_ops::Error::new(ErrorKind::InvalidArgument, reason.to_string())
}

fn out_of_memory(reason: impl ToString) -> coc_ops::Error {
    coc_ops::Error::new(ErrorKind::OutOfMemory, reason.to_string())
}
