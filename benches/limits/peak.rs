//! The rate at which one core multiplies and adds when nothing else holds it up.

use std::hint::black_box;
use std::time::Instant;

use super::isa::Isa;
use super::simd::{MAX_LANES, Routine, Simd};

/// Enough independent chains to fill every FMA unit.
const fn chains(many_registers: bool) -> usize {
    if many_registers { 24 } else { 12 }
}

const STEPS: usize = 100_000;

struct Chains;

impl Routine for Chains {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: each array holds a whole vector.
        unsafe {
            let growth = S::splat(black_box(1e-6));
            let mut values = [S::zero(); chains(true)];
            let mut lanes = black_box([[1.0; MAX_LANES]; chains(true)]);
            for (value, lanes) in values.iter_mut().zip(&lanes) {
                *value = S::load(lanes.as_ptr());
            }
            for _ in 0..STEPS {
                for value in &mut values[..chains(S::MANY_REGISTERS)] {
                    *value = value.mul_add(growth, *value);
                }
            }
            for (value, lanes) in values.iter().zip(&mut lanes) {
                value.store(lanes.as_mut_ptr());
            }
            black_box(lanes);
        }
    }
}

/// In FLOP/s: the best of several bursts, each shorter than a time slice.
pub fn measure(isa: Isa) -> f64 {
    let flops = (2 * STEPS * chains(isa.has_many_registers()) * isa.lanes()) as f64;
    let burst = |_| {
        let start = Instant::now();
        // SAFETY: the routine has no addresses.
        unsafe { isa.run(&mut Chains) };
        flops / start.elapsed().as_secs_f64()
    };
    (0..30).map(burst).fold(0.0, f64::max)
}
