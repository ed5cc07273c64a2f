//! The values that a result can have, where ties in a quantised input leave a choice.

/// From `low` to `high`. Both are NaN where the result is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// The smallest that holds all `values`.
    fn holding<const N: usize>(values: [f64; N]) -> Self {
        let [low, high] = [f64::min, f64::max].map(|pick| values.into_iter().fold(f64::NAN, pick));
        Self { low, high }
    }

    /// Its value that is nearest to `x`.
    pub fn nearest(self, x: f64) -> f64 {
        x.max(self.low).min(self.high)
    }

    /// Its image under a function that only rises or only falls.
    pub fn map(self, f: impl Fn(f64) -> f64) -> Self {
        Self::holding([self.low, self.high].map(f))
    }

    /// Its image under a function that turns only at `turn`.
    pub fn map_turning(self, turn: f64, f: impl Fn(f64) -> f64) -> Self {
        let inner = if self.low < turn && turn < self.high { turn } else { self.low };
        Self::holding([self.low, inner, self.high].map(f))
    }

    /// The products of its values with the other's.
    pub fn times(self, other: Self) -> Self {
        let (Self { low: a, high: b }, Self { low: c, high: d }) = (self, other);
        Self::holding([a * c, a * d, b * c, b * d])
    }
}
