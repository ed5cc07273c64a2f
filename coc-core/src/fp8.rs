//! The 8-bit float that quantised models use.

use std::fmt;

/// An fp8 value in the `e4m3fn` format, as PyTorch's `float8_e4m3fn`: at most 448, with no infinity.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct F8E4M3(u8);

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;
const SUBNORMAL_STEP: f32 = 1.0 / 512.0;
/// The difference between f32's exponent bias and this format's, in the place of this format's exponent.
const REBIAS: u32 = (127 - 7) << 3;
/// The bits of f32's significand that this format lacks.
const DROPPED_BITS: u32 = 23 - 3;

impl F8E4M3 {
    /// The value with these bits.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// Its bits.
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// The nearest value, with ties to even. Anything beyond 448, an infinity included, becomes 448.
    pub fn from_f32(value: f32) -> Self {
        let (sign, size) = (if value.is_sign_negative() { SIGN } else { 0 }, value.abs().min(448.0));
        let magnitude = if value.is_nan() {
            NAN
        } else if size < 8.0 * SUBNORMAL_STEP {
            (size / SUBNORMAL_STEP).round_ties_even() as u8
        } else {
            let bits = size.to_bits();
            let almost_half = (1 << (DROPPED_BITS - 1)) - 1;
            (((bits + almost_half + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS) - REBIAS) as u8
        };
        Self(sign | magnitude)
    }

    /// The same value.
    pub fn to_f32(self) -> f32 {
        let size = match self.0 & !SIGN {
            NAN => f32::NAN,
            steps @ 0..8 => f32::from(steps) * SUBNORMAL_STEP,
            normal => f32::from_bits((u32::from(normal) + REBIAS) << DROPPED_BITS),
        };
        if self.0 & SIGN == 0 { size } else { -size }
    }

    /// Whether it is one of the two NaNs.
    pub const fn is_nan(self) -> bool {
        self.0 & !SIGN == NAN
    }
}

impl PartialEq for F8E4M3 {
    fn eq(&self, other: &Self) -> bool {
        self.to_f32() == other.to_f32()
    }
}

impl fmt::Debug for F8E4M3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_f32().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_codes_have_their_values() {
        let known = [(0x00, 0.0), (0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0x38, 1.0), (0xfe, -448.0)];
        for (bits, value) in known {
            assert_eq!(F8E4M3(bits).to_f32(), value);
        }
        assert!(F8E4M3(0xff).to_f32().is_nan() && F8E4M3::from_f32(f32::NAN).is_nan());
        assert_eq!(F8E4M3::from_f32(f32::NEG_INFINITY).0, 0xfe);
    }

    #[test]
    fn values_between_neighbours_round_to_the_nearer_and_ties_to_even() {
        for low in (0..0x7e).chain(0x80..0xfe) {
            let (lower, upper) = (F8E4M3(low).to_f32(), F8E4M3(low + 1).to_f32());
            let tie = f32::midpoint(lower, upper);
            let [inside, outside] = [tie.to_bits() - 1, tie.to_bits() + 1].map(f32::from_bits);
            let rounded = [lower, inside, tie, outside, upper].map(|value| F8E4M3::from_f32(value).0);
            assert_eq!(rounded, [low, low, low + low % 2, low + 1, low + 1]);
        }
    }
}
