//! The two ways to store a weight.

use crate::TensorView;

crate::named_enum! {
    /// How a weight is stored. A square weight cannot reveal it, so it is always stated.
    pub enum WeightLayout ("weight layout") {
        /// `[K, N]`: a row for each input feature.
        Kn = "kn",
        /// `[N, K]`: a row for each output feature, as in `torch.nn.Linear`.
        Nk = "nk",
    }
}

impl WeightLayout {
    /// The input and output features of `weight`.
    pub(crate) fn k_and_n(self, weight: &TensorView) -> (usize, usize) {
        match self {
            Self::Kn => (weight.rows(), weight.cols()),
            Self::Nk => (weight.cols(), weight.rows()),
        }
    }
}
