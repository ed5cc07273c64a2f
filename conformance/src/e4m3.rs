//! fp8 e4m3 from its definition. It uses no code of the library.

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;
/// Its largest magnitude.
pub(crate) const LARGEST: f64 = 448.0;

/// What `bits` stand for: a sign, four bits of exponent with a bias of 7, and three of fraction.
pub(crate) fn value(bits: u8) -> f64 {
    let (exponent, fraction) = ((bits & !SIGN) >> 3, u32::from(bits & 7));
    let steps = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
    let magnitude = if bits & !SIGN == NAN { f64::NAN } else { f64::from(steps) / 512.0 };
    if bits & SIGN == 0 { magnitude } else { -magnitude }
}

/// How often the distance between its values doubles from 0 to `x`, and that distance.
fn step_at(x: f64) -> (u8, f64) {
    let doublings = ((64.0 * x.abs()) as u32).max(1).ilog2();
    (doublings as u8, f64::from(1_u32 << doublings) / 512.0)
}

/// The value nearest to `x`, or the even one of two. Beyond the range it is the largest.
pub(crate) fn nearest(x: f64) -> f64 {
    let x = x.clamp(-LARGEST, LARGEST);
    let (_, step) = step_at(x);
    (x / step).round_ties_even() * step
}

/// The bits of the value nearest to `x`.
pub(crate) fn bits(x: f64) -> u8 {
    if x.is_nan() {
        return NAN;
    }
    let magnitude = nearest(x).abs();
    let (doublings, step) = step_at(magnitude);
    let sign = if x.is_sign_negative() { SIGN } else { 0 };
    sign | (8 * doublings + (magnitude / step) as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_its_documented_range() {
        assert_eq!([0x38, 0xfe, 0x01, 0x08].map(value), [1.0, -448.0, 1.0 / 512.0, 1.0 / 64.0]);
        assert!(value(0x7f).is_nan() && value(0xff).is_nan());
        assert_eq!([1e9, f64::NEG_INFINITY, f64::NAN, 1e-9].map(bits), [0x7e, 0xfe, 0x7f, 0]);
    }

    #[test]
    fn it_rounds_to_nearest_even() {
        for code in 0..0x7e {
            let tie = (value(code) + value(code + 1)) / 2.0;
            let rounded = [value(code), tie * 0.999, tie, tie * 1.001, -tie].map(bits);
            let even = code.next_multiple_of(2);
            assert_eq!(rounded, [code, code, even, code + 1, SIGN | even]);
        }
    }
}
