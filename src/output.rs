//! Where a result goes, with the residual and the norm on its way there.

use coc_core::{NormOptions, Request, Role};

use crate::{TensorView, TensorViewMut};

/// An RMSNorm of each row: `h / sqrt(mean(h^2) + eps) * (offset + weight)`, computed in f32.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm<'a> {
    pub(crate) weight: TensorView<'a>,
    pub(crate) options: NormOptions,
}

impl<'a> RmsNorm<'a> {
    /// A norm whose `weight` has an element for each column of the output. Its offset is 0.
    pub fn new(weight: impl Into<TensorView<'a>>, eps: f32) -> Self {
        Self { weight: weight.into(), options: NormOptions::new(eps, 0.0) }
    }

    /// Adds `offset` to the weight, in f32. Gemma's is 1.
    #[must_use]
    pub fn offset(self, offset: f32) -> Self {
        Self { options: NormOptions::new(self.options.eps(), offset), ..self }
    }
}

/// A call's output, with the steps that a decoder block puts after a sum: a residual add, and then a norm.
///
/// Any writable tensor converts into one that has neither.
///
/// ```
/// # use coc_ops::{DType, Linear, Output, RmsNorm, mock::MockDomains};
/// let ranks = MockDomains::new(2).run(|ctx| {
///     let (input, weight) = (ctx.tensor(&[1.0], &[1, 1])?, ctx.tensor(&[1.0, 0.5], &[2, 1])?);
///     let (mut residual, gain) = (ctx.tensor(&[2.0, 3.0], &[1, 2])?, ctx.tensor(&[1.0, 10.0], &[2])?);
///     let mut normed = ctx.zeros(DType::F32, &[1, 2])?;
///
///     let output = Output::new(&mut normed).residual(&mut residual).norm(RmsNorm::new(&gain, 0.0));
///     ctx.matmul_all_reduce(&input, &Linear::nk(&weight), output)?;
///     Ok([ctx.to_vec::<f32>(&residual)?, ctx.to_vec(&normed)?])
/// })?;
/// assert_eq!(ranks[0].clone()?, [[4.0, 4.0], [1.0, 10.0]]);
/// # Ok::<(), coc_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct Output<'a> {
    tensor: TensorViewMut<'a>,
    residual: Option<TensorViewMut<'a>>,
    norm: Option<RmsNorm<'a>>,
}

impl<'a> Output<'a> {
    /// The result goes to `tensor`.
    pub fn new(tensor: impl Into<TensorViewMut<'a>>) -> Self {
        Self { tensor: tensor.into(), residual: None, norm: None }
    }

    /// The result is added to `residual`, which is the only output. A norm would need an output of its own.
    pub fn add_to(residual: impl Into<TensorViewMut<'a>>) -> Self {
        let view = residual.into().into_view();
        // SAFETY: the elements were borrowed exclusively. Both views only go into one request, whose kernels
        // allow the output to be the residual.
        unsafe { Self::new(view.assume_mut()).residual(view.assume_mut()) }
    }

    /// Adds the result to `residual`, which has the output's shape. The total is rounded to the residual's dtype
    /// and written back, and that rounded value goes on to the norm or the output.
    #[must_use]
    pub fn residual(self, residual: impl Into<TensorViewMut<'a>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    /// Norms each row last. After a scatter, a rank norms only its own rows.
    #[must_use]
    pub fn norm(self, norm: RmsNorm<'a>) -> Self {
        Self { norm: Some(norm), ..self }
    }

    /// Gives its operands to `request`.
    #[inline]
    pub(crate) fn complete<'r>(self, request: &'r mut Request<'a>) -> &'r mut Request<'a> {
        let Self { tensor, residual, norm } = self;
        if let Some(residual) = residual {
            request.write(Role::Residual, residual);
        }
        if let Some(RmsNorm { weight, options }) = norm {
            request.read(Role::NormWeight, weight).options.norm = Some(options);
        }
        request.write(Role::Output, tensor)
    }
}

impl<'a, T: Into<TensorViewMut<'a>>> From<T> for Output<'a> {
    fn from(tensor: T) -> Self {
        Self::new(tensor)
    }
}
