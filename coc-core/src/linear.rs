//! A rank's weight, with what follows the matmul.

use crate::quant::PreparedWeight;
use crate::{Activation, Grid2d, Op, Options, Request, Role, TensorView, WeightLayout};

/// This rank's shard of a linear layer. It only borrows: making one for each call costs nothing.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    weight: TensorView<'a>,
    bias: Option<TensorView<'a>>,
    options: Options,
}

impl<'a> Linear<'a> {
    /// A weight with the given layout, no bias and no activation.
    pub fn new(weight: impl Into<TensorView<'a>>, layout: WeightLayout) -> Self {
        Self { weight: weight.into(), bias: None, options: Options { layout, ..Options::NONE } }
    }

    /// A weight stored as `[K, N]`.
    pub fn kn(weight: impl Into<TensorView<'a>>) -> Self {
        Self::new(weight, WeightLayout::Kn)
    }

    /// A weight stored as `[N, K]`.
    pub fn nk(weight: impl Into<TensorView<'a>>) -> Self {
        Self::new(weight, WeightLayout::Nk)
    }

    /// A weight from `Context::prepare`.
    pub fn prepared(weight: &'a PreparedWeight) -> Self {
        Self { weight: weight.view(), bias: None, options: weight.options() }
    }

    /// Adds `bias`, of shape `[N]` or `[1, N]`, once to each output row, after the sum across ranks.
    ///
    /// Every rank passes the whole bias for its own output; either all ranks have one, or none.
    #[must_use]
    pub fn bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Applies `activation` after the bias.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { options: Options { activation, ..self.options }, ..self }
    }

    /// Takes the weight's 2I outputs as this rank's I gate features and then its I up features. The output is
    /// `activation(gate) * up`, of I columns. A bias has all 2I.
    ///
    /// It serves `pure_matmul` and the two gathers.
    #[must_use]
    pub fn gated(self, gated: bool) -> Self {
        Self { options: Options { gated, ..self.options }, ..self }
    }

    /// Lets K differ between the ranks of a sum, and N between the ranks of a gather.
    ///
    /// All ranks must agree on the mark.
    #[must_use]
    pub fn uneven(self, uneven: bool) -> Self {
        Self { options: Options { uneven, ..self.options }, ..self }
    }

    /// The input features, K.
    pub fn k(&self) -> usize {
        self.options.k_and_n(&self.weight).0
    }

    /// The weight's output features, N. A gate halves them.
    pub fn n(&self) -> usize {
        self.options.k_and_n(&self.weight).1
    }
}

/// For the crates of this workspace; not part of the stable interface.
#[doc(hidden)]
impl<'a> Linear<'a> {
    /// A call of `op` with all of this linear's operands and options.
    #[inline]
    pub fn request(&self, op: Op) -> Request<'a> {
        let mut request = Request::new(op);
        request.options = self.options;
        self.operands().for_each(|(role, view)| _ = request.read(role, view));
        request
    }

    /// The same for calls of `rows` rows whose other operands are not at hand.
    pub fn outline(&self, op: Op, rows: usize, grid: Option<Grid2d>) -> Request<'a> {
        let mut request = self.request(op);
        (request.rows, request.options.grid) = (Some(rows), grid);
        request
    }

    pub fn operands(&self) -> impl Iterator<Item = (Role, TensorView<'a>)> + Clone + use<'a> {
        // Every field is named, so that a new one cannot be left out of calls.
        let Self { weight, bias, options: _ } = *self;
        [(Role::Weight, weight)].into_iter().chain(bias.map(|bias| (Role::Bias, bias)))
    }

    pub fn options(&self) -> Options {
        self.options
    }

    pub fn weight(&self) -> TensorView<'a> {
        self.weight
    }
}
