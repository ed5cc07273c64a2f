//! The activations that can follow a linear.

crate::named_enum! {
    /// The function applied to each output element, after the sum across ranks and the bias.
    ///
    /// Each one maps NaN to NaN. At the infinities each follows its formula in IEEE arithmetic,
    /// so those that multiply by `x` give NaN at minus infinity.
    #[derive(Default)]
    pub enum Activation ("activation", exhaustive as ActivationFn) {
        /// `x`
        #[default]
        None = "none",
        /// `max(x, 0)`
        Relu = "relu",
        /// `x` if positive, else `0.01 x`
        LeakyRelu = "leaky_relu",
        /// `x (1 + erf(x / sqrt 2)) / 2`
        Gelu = "gelu",
        /// `x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2`
        GeluTanh = "gelu_tanh",
        /// `x sigmoid(1.702 x)`
        QuickGelu = "quick_gelu",
        /// `1 / (1 + exp(-x))`
        Sigmoid = "sigmoid",
        /// `x sigmoid(x)`
        Silu = "silu",
    }
}
