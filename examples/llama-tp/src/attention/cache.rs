//! A KV head's cache. Each new token reads all of it from memory, so it is f16 for as long as that holds its values.

use std::collections::TryReserveError;

use fearless_simd::Level;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::kernel::{KvHead, Query, Row};

#[derive(Clone)]
pub enum Cache {
    Narrow(KvHead<f16>),
    Wide(KvHead<f32>),
}

impl Cache {
    pub fn new(dim: usize, may_narrow: bool) -> Self {
        if may_narrow { Self::Narrow(KvHead::new(dim)) } else { Self::Wide(KvHead::new(dim)) }
    }

    /// Makes room for `positions` in all.
    pub fn grow(&mut self, positions: usize) -> Result<(), TryReserveError> {
        match self {
            Self::Narrow(head) => head.grow(positions),
            Self::Wide(head) => head.grow(positions),
        }
    }

    /// `rounded` is scratch, with room for both.
    pub fn set(&mut self, position: usize, key: &[f32], value: &[f32], rounded: &mut [f16]) {
        if let Self::Narrow(head) = self
            && !(fits_f16(key) && fits_f16(value))
        {
            *self = Self::Wide(head.widened());
        }
        match self {
            Self::Narrow(head) => {
                let (narrow_key, narrow_value) = rounded.split_at_mut(key.len());
                narrow_key.convert_from_f32_slice(key);
                narrow_value.convert_from_f32_slice(value);
                head.set(position, narrow_key, narrow_value);
            }
            Self::Wide(head) => head.set(position, key, value),
        }
    }

    /// As [`KvHead::attend`].
    pub fn attend(&self, level: Level, queries: &mut [Query], scores: &mut Vec<Row<f32>>) {
        match self {
            Self::Narrow(head) => head.attend(level, queries, scores),
            Self::Wide(head) => head.attend(level, queries, scores),
        }
    }
}

/// Whether its largest feature is 0, or keeps all of f16's digits.
fn fits_f16(features: &[f32]) -> bool {
    // Magnitudes have the order of their bits, which vectorises.
    let largest = f32::from_bits(features.iter().fold(0, |most, value| most.max(value.abs().to_bits())));
    largest == 0.0 || (f16::MIN_POSITIVE.to_f32_const()..=f16::MAX.to_f32_const()).contains(&largest)
}
