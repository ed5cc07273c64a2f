//! What a backend tells the schedules about itself.

/// What the schedules need to know of a backend. It must be the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BackendCaps {
    /// Whether it has `AllReduce`, `AllGather` and `ReduceScatter` on the whole domain. Every
    /// backend has `SendRecv`.
    pub native_world: bool,
    /// Whether it has them on the groups of a grid.
    pub native_groups: bool,
    /// Whether sums are exact in `fast` mode too.
    pub always_exact: bool,
    /// Whether matmuls may use `StreamRole::Side`.
    pub side_stream: bool,
    /// Its speeds, if transfers can run beside matmuls.
    pub overlap: Option<Rates>,
    /// About the largest chunk, if workspace must not grow with M.
    pub max_chunk_bytes: Option<usize>,
}

/// Nominal speeds. Never measured ones, which would differ between ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// Of a matmul on 16-bit operands.
    pub half_flops_per_second: f64,
    /// Of a matmul on f32 operands.
    pub single_flops_per_second: f64,
    /// Of one rank's transfers.
    pub bytes_per_second: f64,
}
