//! One core's own limits, as a line of JSON: its FMA peak, and how fast it reads memory.

// The kernels' own sources, so that the peak is that of the instructions they use. The library exports neither.
#[allow(unused)]
#[path = "../../cpu-backend/src/compute/isa.rs"]
mod isa;
mod peak;
#[allow(unused)]
#[path = "../../cpu-backend/src/compute/simd/mod.rs"]
mod simd;

use std::hint::black_box;
use std::time::Instant;

/// Far more than any cache holds.
const WORDS: usize = 64 << 20;

fn main() -> coc_ops::Result<()> {
    let peak_flops = peak::measure(isa::Isa::from_env()?);
    let words = vec![1_u64; WORDS];
    let read_all = |_| {
        let started = Instant::now();
        // Several streams at once keep more reads in flight, as the matmul's rows do.
        let [a, b, c, d] = std::array::from_fn(|part| &black_box(&words)[part * WORDS / 4..][..WORDS / 4]);
        black_box((0..WORDS / 4).fold(0, |all, index| all ^ a[index] ^ b[index] ^ c[index] ^ d[index]));
        size_of_val(&words[..]) as f64 / started.elapsed().as_secs_f64()
    };
    let bytes_per_second = (0..5).map(read_all).fold(0.0, f64::max);
    println!("{{\"peak_flops\": {peak_flops}, \"bytes_per_second\": {bytes_per_second}}}");
    Ok(())
}
