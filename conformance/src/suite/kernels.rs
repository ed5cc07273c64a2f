//! The local kernels that the plans and the layers are made of, each launched by itself.

use coc_core::{Batch, Epilogue, Gemm, Kernel, Matrix, Softmax, Sum};
use coc_ops::{Activation, Context, DType, Reduction, Result};

use super::check_run::{CheckRun, Listed};
use crate::finish::activate;
use crate::reference::rms;
use crate::{HostTensor, Staged, Tolerance};

pub(super) const GEMMS: &[Listed] = &[
    ("matmul kernel", |run| gemms(run, &|ctx, gemm| launch(ctx, &Kernel::Gemm(*gemm)))),
    ("the scale precedes rounding in the matmul kernel", scale_precedes_rounding),
];
#[cfg(feature = "cuda")]
pub(super) const CUDA: &[Listed] = &[("fallback matmul kernel", fallback_gemms)];
pub(super) const ELEMENTWISE: &[Listed] = &[
    ("softmax kernel", |run| softmaxes(run, &[(1, 1, None), (5, 33, None), (9, 64, None), (3, 1100, None)])),
    ("causal softmax kernel", |run| {
        softmaxes(run, &[(6, 3, Some(3)), (8, 70, Some(4)), (2, 9, Some(1)), (128, 64, Some(64))])
    }),
    ("sum kernel", sums),
    ("strided copy kernel", copies),
];

/// Columns, and the margin on either side. Devices have a kernel of their own for rows aligned to 16 bytes.
const WIDTHS: [(usize, usize); 4] = [(64, 0), (64, 8), (64, 1), (13, 2)];

/// Runs a kernel, and waits for it.
pub(super) fn launch(ctx: &Context, kernel: &Kernel) -> Result<()> {
    // SAFETY: every caller passes matrices of live tensors on this device, with the shapes that
    // the kernel needs, and holds them until this wait has ended.
    unsafe { ctx.launch(kernel, &[]) }.and_then(|()| ctx.synchronize())
}

impl CheckRun<'_> {
    /// Elements of -1, 0 and 1, so that results are exact in every dtype.
    fn integers(&mut self, dtype: DType, extents: (usize, usize)) -> HostTensor {
        HostTensor::from_fn(dtype, extents, |_, _| f32::from(self.rng.i8(-1..=1)))
    }
}

/// How the equal matrices of a batch lie in one tensor.
#[derive(Clone, Copy, Debug)]
enum Stacking {
    Rows,
    /// Side by side, as attention's heads are.
    Columns,
    /// One matrix serves the whole batch.
    Shared,
}

#[derive(Clone, Copy)]
struct Stack {
    stacking: Stacking,
    count: usize,
    rows: usize,
    cols: usize,
}

impl Stack {
    /// The rows and columns from one matrix to the next.
    fn step(self) -> (usize, usize) {
        match self.stacking {
            Stacking::Rows => (self.rows, 0),
            Stacking::Columns => (0, self.cols),
            Stacking::Shared => (0, 0),
        }
    }

    fn extents(self) -> (usize, usize) {
        let (down, across) = self.step();
        (self.rows + (self.count - 1) * down, self.cols + (self.count - 1) * across)
    }

    /// Where an element of the matrix at `index` lies in the packed tensor.
    fn position(self, index: usize, (row, col): (usize, usize)) -> usize {
        let (down, across) = self.step();
        (index * down + row) * self.extents().1 + index * across + col
    }

    /// The first matrix, and the elements from one to the next.
    fn on(self, staged: &Staged) -> Result<(Matrix, usize)> {
        let (view, (down, across)) = (staged.view()?, self.step());
        let stride = if self.count > 1 { down * view.pitch() + across } else { 0 };
        Ok((view.slice_rows(0..self.rows)?.slice_cols(0..self.cols)?.matrix(), stride))
    }
}

/// One form of the matmul kernel.
#[derive(Clone, Copy, Debug)]
struct GemmForm {
    extents: [usize; 3],
    transposed: [bool; 2],
    count: usize,
    stackings: [Stacking; 3],
    scale: f32,
    out: DType,
    accumulate: bool,
    margin: usize,
}

/// Runs a GEMM to its end, as `launch` does.
type Multiply<'a> = &'a dyn Fn(&Context, &Gemm) -> Result<()>;

/// CUDA's own kernel, for GEMMs that cuBLASLt has no algorithm for.
#[cfg(feature = "cuda")]
fn fallback_gemms(run: &mut CheckRun) -> Result<()> {
    use coc_ops::__private::{EngineStream, FallbackMatmul};
    let stream = EngineStream::new(run.ctx.device())?;
    let (kernel, word) = (FallbackMatmul::new(&stream)?, run.ctx.zeros(DType::F32, &[1])?);
    gemms(run, &|ctx, gemm| {
        // SAFETY: `gemm` passes live tensors of the right shapes, and the stream is on this device. The
        // download on that stream waits for the kernel, with a deadline.
        unsafe { kernel.launch(gemm).and_then(|()| ctx.on_stream(stream.handle()).to_vec::<f32>(&word)) }?;
        ctx.synchronize()
    })
}

/// Every pair of transpositions, alone and in batches, on an aligned and a ragged shape.
fn gemms(run: &mut CheckRun, multiply: Multiply) -> Result<()> {
    use Stacking::{Columns, Rows, Shared};
    let forms = [
        (1, [Rows; 3], 1.0, run.dtype, false),
        (1, [Rows; 3], 1.0, DType::F32, true),
        (3, [Rows; 3], -0.5, run.dtype, false),
        (3, [Columns, Shared, Rows], 0.125, DType::F32, false),
        (3, [Rows, Columns, Columns], 1.0, run.dtype, false),
        (3, [Rows; 3], 2.0, DType::F32, true),
    ];
    for (extents, margin) in [([16, 64, 32], 0), ([5, 19, 7], 1)] {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            for (count, stackings, scale, out, accumulate) in forms {
                let form = GemmForm { extents, transposed, count, stackings, scale, out, accumulate, margin };
                gemm(run, form, multiply)?;
            }
        }
    }
    Ok(())
}

fn gemm(run: &mut CheckRun, form: GemmForm, multiply: Multiply) -> Result<()> {
    let GemmForm { extents: [m, k, n], transposed, count, stackings, scale, accumulate, margin, .. } = form;
    let stored = |operand: usize, (row, col)| if transposed[operand] { (col, row) } else { (row, col) };
    let stack = |stacking, (rows, cols)| Stack { stacking, count, rows, cols };
    let (of_a, of_b) = (stack(stackings[0], stored(0, (m, k))), stack(stackings[1], stored(1, (k, n))));
    let of_out = stack(stackings[2], (m, n));
    let (a, b) = (run.integers(run.dtype, of_a.extents()), run.integers(run.dtype, of_b.extents()));
    let before = run.integers(form.out, of_out.extents());

    let mut expected = vec![0.0; before.count()];
    for (index, row, col) in (0..count * m * n).map(|at| (at / (m * n), at / n % m, at % n)) {
        let term = |inner| {
            a.at(of_a.position(index, stored(0, (row, inner))))
                * b.at(of_b.position(index, stored(1, (inner, col))))
        };
        let at = of_out.position(index, (row, col));
        expected[at] =
            f64::from(scale) * (0..k).map(term).sum::<f64>() + if accumulate { before.at(at) } else { 0.0 };
    }

    let ctx = run.ctx;
    let (a, b) = (Staged::input(ctx, &a, margin)?, Staged::input(ctx, &b, margin)?);
    let mut output = Staged::output(ctx, form.out, of_out.extents(), margin)?;
    if accumulate {
        ctx.copy(before.view()?, output.view_mut()?)?;
    }
    let ((a_first, a_stride), (b_first, b_stride)) = (of_a.on(&a)?, of_b.on(&b)?);
    let (out, out_stride) = of_out.on(&output)?;
    let gemm = Gemm {
        a_transposed: transposed[0],
        scale,
        accumulate,
        batch: Batch { count, a_stride, b_stride, out_stride },
        ..Gemm::new(a_first, b_first, transposed[1], out)
    };
    multiply(ctx, &gemm)?;
    run.expect_values(format_args!("{form:?}"), &output.result(ctx)?, &expected, Tolerance::NONE);
    Ok(())
}

/// The product is 65536, which f16 does not hold.
fn scale_precedes_rounding(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    let operand = HostTensor::from_fn(dtype, (8, 64), |_, _| 32.0).upload(ctx)?;
    let output = Staged::output(ctx, dtype, (8, 8), 0)?;
    let gemm = Gemm::new(operand.view().matrix(), operand.view().matrix(), true, output.view()?.matrix());
    launch(ctx, &Kernel::Gemm(Gemm { scale: 0.125, ..gemm }))?;
    run.expect_values("the scores", &output.result(ctx)?, &[8192.0; 64], Tolerance::NONE);
    Ok(())
}

/// `shapes` are rows, columns and the queries of a causal mask.
fn softmaxes(run: &mut CheckRun, shapes: &[(usize, usize, Option<usize>)]) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    for (&(rows, cols, causal_queries), margin) in shapes.iter().flat_map(|shape| [(shape, 0), (shape, 3)]) {
        let visible = |row: usize| causal_queries.map_or(cols, |queries| cols - queries + row % queries + 1);
        // The offsets overflow a kernel that does not subtract the row's largest score.
        let scores = HostTensor::from_fn(DType::F32, (rows, cols), |row, col| match col < visible(row) {
            true => [0.0, 200.0, -200.0][row % 3] + 6.0 * run.rng.f32(),
            false => f32::NAN,
        });
        let mut expected = vec![0.0; rows * cols];
        for (row, expected) in expected.chunks_mut(cols).enumerate() {
            let weights: Vec<f64> = (0..visible(row)).map(|col| scores.at(row * cols + col).exp()).collect();
            let total: f64 = weights.iter().sum();
            expected.iter_mut().zip(weights).for_each(|(expected, weight)| *expected = weight / total);
        }

        let scores = Staged::input(ctx, &scores, margin)?;
        let output = Staged::output(ctx, dtype, (rows, cols), margin)?;
        let softmax =
            Softmax { scores: scores.view()?.matrix(), out: output.view()?.matrix(), causal_queries };
        launch(ctx, &Kernel::Softmax(softmax))?;
        let (actual, what) = (output.result(ctx)?, format!("[{rows}, {cols}], margin {margin}"));
        let tolerance = Tolerance::promised(dtype, Reduction::Exact, rms(expected.iter().copied()));
        run.expect_values(&what, &actual, &expected, tolerance);
        let is_masked_out = |at: usize| at % cols < visible(at / cols) || actual.at(at) == 0.0;
        run.expect((0..rows * cols).all(is_masked_out), format_args!("{what}: a masked column is not 0"));
    }
    Ok(())
}

/// Fills, conversions and sums of several parts, with and without an epilogue.
fn sums(run: &mut CheckRun) -> Result<()> {
    const ROWS: usize = 5;
    let (ctx, dtype) = (run.ctx, run.dtype);
    let forms = [(0, dtype, dtype), (1, dtype, DType::F32), (1, DType::F32, dtype), (3, dtype, dtype)];
    for (cols, margin) in WIDTHS {
        for ((count, from, to), has_epilogue) in forms.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let stack = Stack { stacking: Stacking::Rows, count: count.max(1), rows: ROWS, cols };
            let (parts, bias) = (run.integers(from, stack.extents()), run.integers(dtype, (1, cols)));
            let element = |at: usize| {
                let sum: f64 = (0..count).map(|part| parts.at(part * ROWS * cols + at)).sum();
                if has_epilogue { activate(Activation::Relu, sum + bias.at(at % cols)) } else { sum }
            };
            let expected: Vec<_> = (0..ROWS * cols).map(element).collect();

            let (parts, bias) = (Staged::input(ctx, &parts, margin)?, bias.upload(ctx)?);
            let output = Staged::output(ctx, to, (ROWS, cols), margin)?;
            let epilogue = match has_epilogue {
                true => {
                    Epilogue { bias: Some(bias.view().matrix()), activation: Activation::Relu, gated: false }
                }
                false => Epilogue::NONE,
            };
            let ((first, stride), out) = (stack.on(&parts)?, output.view()?.matrix());
            launch(
                ctx,
                &Kernel::Sum(Sum { first, count, stride, epilogue, residual: None, norm: None, out }),
            )?;
            let what = format!(
                "{count} parts in {from} to {to}, {cols} columns, margin {margin}, epilogue {has_epilogue}"
            );
            run.expect_values(what, &output.result(ctx)?, &expected, Tolerance::NONE);
        }
    }
    Ok(())
}

fn copies(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    for (cols, margin) in WIDTHS {
        let source = HostTensor::from_fn(dtype, (7, cols), |_, col| match col {
            0 => -0.0,
            1 => f32::INFINITY,
            _ => run.rng.f32(),
        });
        for margins in [[margin, 0], [0, margin], [margin, margin]] {
            let from = Staged::input(ctx, &source, margins[0])?;
            let mut to = Staged::output(ctx, dtype, (7, cols), margins[1])?;
            ctx.copy(from.view()?, to.view_mut()?)?;
            let has_same_bits = to.result(ctx)?.to_bytes() == source.to_bytes();
            run.expect(
                has_same_bits,
                format_args!("{cols} columns, margins {margins:?}: the copy has other bits"),
            );
        }
    }
    Ok(())
}
