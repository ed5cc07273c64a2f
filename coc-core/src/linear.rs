//! A rank's weight, with what follows the product.

use crate::{Activation, TensorView};

crate::named_enum! {
    /// How a weight is stored. A square weight cannot reveal it, so it is always stated.
    pub enum WeightLayout ("weight layout") {
        /// `[K, N]`: a row for each input feature.
        Kn = "kn",
        /// `[N, K]`: a row for each output feature, as in `torch.nn.Linear`.
        Nk = "nk",
    }
}

/// This rank's shard of a linear layer. It only borrows: making one for each call costs nothing.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    pub(crate) weight: TensorView<'a>,
    pub(crate) layout: WeightLayout,
    pub(crate) bias: Option<TensorView<'a>>,
    pub(crate) activation: Activation,
    pub(crate) uneven: bool,
}

impl<'a> Linear<'a> {
    /// A weight with the given layout, no bias and no activation.
    pub fn new(weight: impl Into<TensorView<'a>>, layout: WeightLayout) -> Self {
        Self { weight: weight.into(), layout, bias: None, activation: Activation::None, uneven: false }
    }

    /// A weight stored as `[K, N]`.
    pub fn kn(weight: impl Into<TensorView<'a>>) -> Self {
        Self::new(weight, WeightLayout::Kn)
    }

    /// A weight stored as `[N, K]`.
    pub fn nk(weight: impl Into<TensorView<'a>>) -> Self {
        Self::new(weight, WeightLayout::Nk)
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
        Self { activation, ..self }
    }

    /// Lets K differ between the ranks of a sum, and N between the ranks of a gather.
    ///
    /// All ranks must agree on the mark.
    #[must_use]
    pub fn uneven(self, uneven: bool) -> Self {
        Self { uneven, ..self }
    }

    /// The input features, K.
    pub fn k(&self) -> usize {
        match self.layout {
            WeightLayout::Kn => self.weight.rows(),
            WeightLayout::Nk => self.weight.cols(),
        }
    }

    /// The output features, N.
    pub fn n(&self) -> usize {
        match self.layout {
            WeightLayout::Kn => self.weight.cols(),
            WeightLayout::Nk => self.weight.rows(),
        }
    }
}

/// For the crates of this workspace; not part of the stable interface.
#[doc(hidden)]
impl<'a> Linear<'a> {
    pub fn parts(&self) -> (TensorView<'a>, WeightLayout, Option<TensorView<'a>>, Activation) {
        (self.weight, self.layout, self.bias, self.activation)
    }
}
