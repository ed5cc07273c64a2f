//! The caller's description of a weight that is to be prepared.

use super::InputQuant;
use crate::{TensorView, WeightLayout};

/// A weight for `Context::prepare`: floats, or codes with their scales. It only borrows, and its tensors may be on
/// the host or on the context's device.
///
/// Codes are `i8` or [`F8E4M3`](crate::F8E4M3), and stand for `(code - zero_point) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct Weight<'a> {
    pub(super) values: TensorView<'a>,
    pub(super) layout: WeightLayout,
    pub(super) scale: Option<TensorView<'a>>,
    pub(super) zero_point: Option<TensorView<'a>>,
    pub(super) block: Option<(usize, usize)>,
    pub(super) bits: Option<u32>,
    pub(super) input_quant: Option<InputQuant>,
    pub(super) input_scale: Option<f32>,
    pub(super) input_zero_point: Option<i8>,
}

impl<'a> Weight<'a> {
    /// Floats or codes with the given layout.
    pub fn new(values: impl Into<TensorView<'a>>, layout: WeightLayout) -> Self {
        let (scale, zero_point, block, bits, input_quant, input_scale, input_zero_point) = Default::default();
        let values = values.into();
        Self { values, layout, scale, zero_point, block, bits, input_quant, input_scale, input_zero_point }
    }

    /// Floats or codes stored as `[K, N]`.
    pub fn kn(values: impl Into<TensorView<'a>>) -> Self {
        Self::new(values, WeightLayout::Kn)
    }

    /// Floats or codes stored as `[N, K]`.
    pub fn nk(values: impl Into<TensorView<'a>>) -> Self {
        Self::new(values, WeightLayout::Nk)
    }

    /// The codes' scales, which are finite floats of any dtype: one, or `[N]` or `[N, 1]`, or one for each
    /// [`block`](Self::block).
    #[must_use]
    pub fn scale(self, scale: impl Into<TensorView<'a>>) -> Self {
        Self { scale: Some(scale.into()), ..self }
    }

    /// The zero points of integer codes: `i8`, shaped as the scales may be.
    #[must_use]
    pub fn zero_point(self, zero_point: impl Into<TensorView<'a>>) -> Self {
        Self { zero_point: Some(zero_point.into()), ..self }
    }

    /// Gives each block of `n` output and `k` input features its own scale. Scales and zero points are then
    /// `[ceil(N / n), ceil(K / k)]`, whatever the layout. Groups of 128 along K are `block(1, 128)`.
    #[must_use]
    pub fn block(self, n: usize, k: usize) -> Self {
        Self { block: Some((n, k)), ..self }
    }

    /// With 4, the `i8` codes lie in -8 to 7, and are stored two to a byte. The default is 8.
    #[must_use]
    pub fn bits(self, bits: u32) -> Self {
        Self { bits: Some(bits), ..self }
    }

    /// Quantises the input of every call, with a scale for each row and, within it, for each block's columns.
    #[must_use]
    pub fn input_quant(self, input_quant: InputQuant) -> Self {
        Self { input_quant: Some(input_quant), ..self }
    }

    /// Quantises the whole input with this positive scale instead.
    #[must_use]
    pub fn input_scale(self, scale: f32) -> Self {
        Self { input_scale: Some(scale), ..self }
    }

    /// The zero point that goes with the [`input_scale`](Self::input_scale) of an int8 input.
    #[must_use]
    pub fn input_zero_point(self, zero_point: i8) -> Self {
        Self { input_zero_point: Some(zero_point), ..self }
    }
}

/// For the crates of this workspace; not part of the stable interface.
#[doc(hidden)]
impl<'a> Weight<'a> {
    pub fn values(&self) -> TensorView<'a> {
        self.values
    }

    pub fn layout(&self) -> WeightLayout {
        self.layout
    }
}
