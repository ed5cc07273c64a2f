//! The device's local kernels behind checks, so that the layers hold no `unsafe` of their own.

use coc_core::{Batch, Epilogue, Gemm, Kernel, Matrix, Role, Softmax, Sum};

use super::check::{epilogue_of, shape};
use crate::{
    Activation, Context, DType, Device, Error, Linear, Queue, Result, TensorView, TensorViewMut, WeightLayout,
};

/// Where kernels are queued: on a context, or inside one of its collectives.
pub(super) enum LocalKernels<'a, 'q> {
    On(&'a Context),
    Within(&'a mut Queue<'q>, Device),
}

/// A [`Gemm`] without its output: `epilogue(scale * a b)`.
#[derive(Clone, Copy)]
pub(super) struct GemmInputs<'a> {
    pub a: TensorView<'a>,
    pub a_transposed: bool,
    pub b: TensorView<'a>,
    pub b_transposed: bool,
    pub b_in_panels: bool,
    pub scale: f32,
    pub accumulate: bool,
    pub epilogue: Epilogue<TensorView<'a>>,
}

/// Equal windows on a matrix, each `step` rows and columns on from the one before.
#[derive(Clone, Copy)]
pub(super) struct Windows {
    pub start: [usize; 2],
    pub extents: [usize; 2],
    pub step: [usize; 2],
}

impl<'a> GemmInputs<'a> {
    pub fn new(a: TensorView<'a>, b: TensorView<'a>) -> Self {
        let epilogue = Epilogue::NONE;
        Self {
            a,
            a_transposed: false,
            b,
            b_transposed: false,
            b_in_panels: false,
            scale: 1.0,
            accumulate: false,
            epilogue,
        }
    }

    /// `linear` applied to `input`.
    pub fn of_linear(input: TensorView<'a>, linear: &Linear<'a>) -> Self {
        let b_transposed = linear.options().layout == WeightLayout::Nk;
        let b_in_panels = linear.options().in_panels;
        Self { b_transposed, b_in_panels, epilogue: epilogue_of(linear), ..Self::new(input, linear.weight()) }
    }

    /// The gradient of `linear`'s weight, in its layout.
    pub fn of_weight_gradient(input: TensorView<'a>, grad_output: TensorView<'a>, linear: &Linear) -> Self {
        let is_nk = linear.options().layout == WeightLayout::Nk;
        let (a, b) = if is_nk { (grad_output, input) } else { (input, grad_output) };
        Self { a_transposed: true, ..Self::new(a, b) }
    }
}

impl Windows {
    /// Windows of `extents`, one under the other from row `first_row`.
    pub fn stacked(first_row: usize, extents: [usize; 2]) -> Self {
        Self { start: [first_row, 0], extents, step: [extents[0], 0] }
    }

    /// The first of `count` windows on `view`, and the elements from one to the next.
    fn on(self, view: TensorView<'_>, count: usize) -> Result<(TensorView<'_>, usize)> {
        let end = |axis: usize| {
            let last = self.step[axis].saturating_mul(count - 1).saturating_add(self.start[axis]);
            last.saturating_add(self.extents[axis])
        };
        let all = view.slice_rows(self.start[0]..end(0))?.slice_cols(self.start[1]..end(1))?;
        let first = all.slice_rows(0..self.extents[0])?.slice_cols(0..self.extents[1])?;
        let stride = if count > 1 { self.step[0] * view.pitch() + self.step[1] } else { 0 };
        Ok((first, stride))
    }
}

/// Guards a launch's safety. The layers check their arguments first, so only a bug of theirs fails here.
fn ensure(holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::backend(format!("a layer broke a kernel's rule: {rule}"))) }
}

fn epilogue_fits(
    Epilogue { bias, activation: _, gated }: Epilogue<TensorView>,
    out: TensorView,
) -> Result<()> {
    ensure(!gated && bias.is_none_or(|bias| shape(bias) == [1, out.cols()]), "the epilogue's shape")
}

impl LocalKernels<'_, '_> {
    pub fn gemm(&mut self, inputs: GemmInputs, out: TensorViewMut) -> Result<()> {
        let windows = [inputs.a, inputs.b, out.view()].map(|view| Windows::stacked(0, shape(view)));
        self.batched_gemm(inputs, out, 1, windows)
    }

    /// `count` GEMMs, of windows on `a` and `b` into windows on `out`.
    pub fn batched_gemm(
        &mut self,
        inputs: GemmInputs,
        out: TensorViewMut,
        count: usize,
        [on_a, on_b, on_out]: [Windows; 3],
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let GemmInputs { a, a_transposed, b, b_transposed, b_in_panels, scale, accumulate, epilogue } =
            inputs;
        let are_disjoint = count == 1 || (0..2).any(|axis| on_out.step[axis] >= on_out.extents[axis]);
        ensure(are_disjoint, "a batch's outputs overlap")?;
        let ((a, a_stride), (b, b_stride)) = (on_a.on(a, count)?, on_b.on(b, count)?);
        let (out, out_stride) = on_out.on(out.into_view(), count)?;
        let used = |stored, transposed| match shape(stored) {
            [rows, cols] if transposed => [cols, rows],
            extents => extents,
        };
        let ([m, k], [inner, n]) = (used(a, a_transposed), used(b, b_transposed));
        ensure(k == inner && shape(out) == [m, n], "a GEMM's shapes")?;
        ensure(a.dtype() == b.dtype() && [a.dtype(), DType::F32].contains(&out.dtype()), "a GEMM's dtypes")?;
        ensure(!accumulate || (out.dtype() == DType::F32 && epilogue.is_none()), "accumulation is in f32")?;
        epilogue_fits(epilogue, out)?;
        let batch = Batch { count, a_stride, b_stride, out_stride };
        let panels_from = b_in_panels.then_some(0);
        let gemm =
            Gemm { a, a_transposed, b, b_transposed, panels_from, out, scale, accumulate, epilogue, batch };
        // SAFETY: the rules of a GEMM were checked above, and every window lies within its view.
        unsafe { self.launch(Kernel::Gemm(gemm)) }
    }

    /// `out = epilogue(from)`, in `out`'s dtype.
    pub fn convert(
        &mut self,
        from: TensorView,
        epilogue: Epilogue<TensorView>,
        out: TensorViewMut,
    ) -> Result<()> {
        let to = out.into_view();
        ensure(shape(from) == shape(to), "a conversion's shapes")?;
        epilogue_fits(epilogue, to)?;
        let is_copy = epilogue.is_none() && from.dtype() == to.dtype();
        let kernel =
            if is_copy { Kernel::Copy { from, to } } else { Kernel::Sum(Sum::convert(from, epilogue, to)) };
        // SAFETY: the operands are whole views of one shape, and a copy's have one dtype.
        unsafe { self.launch(kernel) }
    }

    pub fn copy(&mut self, from: TensorView, out: TensorViewMut) -> Result<()> {
        self.convert(from, Epilogue::NONE, out)
    }

    pub fn zero(&mut self, out: TensorViewMut) -> Result<()> {
        self.fill(Activation::None, out)
    }

    /// Sets every element to `activation` of 0.
    pub fn fill(&mut self, activation: Activation, out: TensorViewMut) -> Result<()> {
        // SAFETY: it reads nothing, and writes one whole view.
        unsafe { self.launch(Kernel::Sum(Sum::fill(Epilogue { activation, ..Epilogue::NONE }, out.view()))) }
    }

    /// The softmax of each row of the f32 `scores`, masked as [`Softmax::causal_queries`] says.
    pub fn softmax(
        &mut self,
        scores: TensorView,
        causal_queries: Option<usize>,
        out: TensorViewMut,
    ) -> Result<()> {
        let fits = |queries: usize| queries <= scores.cols() && scores.rows().is_multiple_of(queries);
        ensure(scores.dtype() == DType::F32 && shape(scores) == shape(out.view()), "a softmax's operands")?;
        ensure(causal_queries.is_none_or(fits), "a causal mask's extents")?;
        // SAFETY: the rules of a softmax were checked above, and the operands are whole views.
        unsafe { self.launch(Kernel::Softmax(Softmax { scores, out: out.view(), causal_queries })) }
    }

    /// # Safety
    ///
    /// `kernel` must keep its rules on shapes and dtypes, and its output be borrowed exclusively. A batch
    /// must stay within the views that its first operands were cut from.
    unsafe fn launch(&mut self, kernel: Kernel<TensorView>) -> Result<()> {
        let device = match self {
            Self::On(ctx) => ctx.device(),
            Self::Within(_, device) => *device,
        };
        let (mut owners, mut count, mut on_device) = ([None; Role::COUNT], 0, true);
        let kernel = kernel.map(|view| {
            owners[count] = view.owner();
            count += 1;
            on_device &= view.device() == device;
            view.matrix()
        });
        ensure(on_device, "an operand's device")?;
        // SAFETY: the kernel keeps its rules, and views stay valid until the work queued with them has ended.
        unsafe {
            match self {
                Self::On(ctx) => ctx.launch(&kernel, &owners[..count]),
                Self::Within(queue, _) => queue.launch(&kernel, &owners[..count]),
            }
        }
    }
}

/// The elements of the packed `view` as `[rows, cols]`.
pub(super) fn reshaped(view: TensorView<'_>, rows: usize, cols: usize) -> Result<TensorView<'_>> {
    if shape(view) == [rows, cols] {
        return Ok(view);
    }
    let matrix = view.matrix();
    TensorView::extents_of(&[rows, cols])?;
    ensure(matrix.is_packed() && rows * cols == matrix.rows * matrix.cols, "a reshape's extents")?;
    let matrix = Matrix::packed(matrix.ptr, matrix.dtype, rows, cols);
    // SAFETY: both cover the same run of elements.
    Ok(unsafe { TensorView::from_matrix(matrix, view.device(), view.owner()) })
}

/// As [`reshaped`], for writing.
pub(super) fn reshaped_mut(view: TensorViewMut<'_>, rows: usize, cols: usize) -> Result<TensorViewMut<'_>> {
    let view = reshaped(view.into_view(), rows, cols)?;
    // SAFETY: these are the elements that were borrowed exclusively.
    Ok(unsafe { view.assume_mut() })
}
