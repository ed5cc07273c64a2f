//! Calls that are described without their tensors, for reserving and tuning.

use coc_core::{Request, Role};

use crate::{DType, Grid2d, Linear, Op, RmsNorm};

/// The calls that [`Context::reserve_for`](crate::Context::reserve_for) and
/// [`Context::tune_for`](crate::Context::tune_for) prepare. Operands have the weight's or the collective's dtype,
/// and there is no residual or norm, unless stated.
///
/// A quantised weight does not tell its input's dtype. Unless [`input`](Self::input) or a 16-bit operand does, a
/// reservation covers every float dtype, and tuning takes bf16.
///
/// ```
/// # use coc_ops::{DType, Linear, Op, Outline, RmsNorm, mock::MockDomains};
/// # MockDomains::new(2).run(|ctx| {
/// # let (weight, gain) = (ctx.zeros(DType::BF16, &[8, 4])?, ctx.zeros(DType::F32, &[8])?);
/// let (down, norm) = (Linear::nk(&weight), RmsNorm::new(&gain, 1e-5));
/// ctx.reserve_for(&Outline::new(Op::MatmulAllReduce, &down, 512).residual(DType::F32).norm(norm))
/// # })?.into_iter().collect::<Result<(), _>>()?;
/// # Ok::<(), coc_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct Outline<'a> {
    pub(crate) request: Request<'a>,
}

impl<'a> Outline<'a> {
    /// Calls of the fused `op` with `linear`, on `rows` rows (M).
    pub fn new(op: Op, linear: &Linear<'a>, rows: usize) -> Self {
        Self { request: linear.outline(op, rows, None) }
    }

    /// Calls of `op`, a collective without a matmul, on whole tensors of `[rows, cols]`. The elements of a flat
    /// tensor that is gathered or scattered count as rows of one column.
    pub fn collective(op: Op, dtype: DType, rows: usize, cols: usize) -> Self {
        let mut request = Request::new(op);
        (request.rows, request.cols) = (Some(rows), Some(cols));
        request.options.partial = op.kernel_writes_partials().then_some(DType::F32);
        request.stated[if op.kernel_writes_partials() { Role::Output } else { Role::Input }] = Some(dtype);
        Self { request }
    }

    /// The 2D op's grid.
    #[must_use]
    pub fn grid(mut self, grid: Grid2d) -> Self {
        self.request.options.grid = Some(grid);
        self
    }

    /// The input's dtype.
    #[must_use]
    pub fn input(self, dtype: DType) -> Self {
        self.with(Role::Input, dtype)
    }

    /// The output's dtype.
    #[must_use]
    pub fn output(self, dtype: DType) -> Self {
        self.with(Role::Output, dtype)
    }

    /// The dtype of the second output of `all_gather_matmul_v2`.
    #[must_use]
    pub fn gathered(self, dtype: DType) -> Self {
        self.with(Role::Gathered, dtype)
    }

    /// The calls have a residual of this dtype.
    #[must_use]
    pub fn residual(self, dtype: DType) -> Self {
        self.with(Role::Residual, dtype)
    }

    /// The calls have a norm like this one.
    #[must_use]
    pub fn norm(mut self, norm: RmsNorm<'a>) -> Self {
        self.request.read(Role::NormWeight, norm.weight).options.norm = Some(norm.options);
        self
    }

    fn with(mut self, role: Role, dtype: DType) -> Self {
        self.request.stated[role] = Some(dtype);
        self
    }
}
