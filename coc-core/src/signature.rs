//! What ranks tell each other about a call, and how those are compared.

use std::fmt;

use crate::{Activation, DType, Error, ErrorKind, Grid2d, Op, Problem, Result, WeightLayout};

/// What a rank made of its own arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is ready to run the call.
    Accepted,
    /// Its backend cannot compute the call.
    Unsupported,
    /// It refused the call.
    Refused,
}

/// A call in a few words, small enough to share a cache line with the flag that announces it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signature(pub [u32; Signature::WORDS]);

// Words 0 and 1 hold a field in each byte.
const OP: usize = 0;
const VERDICT: usize = 1;
const DTYPE: usize = 2;
const PARTIAL: usize = 3;
const ACTIVATION: usize = 4;
const FLAGS: usize = 5;

const GRID: usize = 2;
const M: usize = 3;
const K: usize = 4;
const N: usize = 5;

const HAS_SHAPE: u8 = 1;
const BIAS: u8 = 2;
const UNEVEN: u8 = 4;
const INNER_IS_AG: u8 = 8;
const UNFUSED: u8 = 16;
const RESERVE: u8 = 32;
const TUNE: u8 = 64;
// Tuned plans are kept by layout, so ranks must share it.
const NK: u8 = 128;

impl Signature {
    /// Its length.
    pub const WORDS: usize = 6;

    /// A call with no operands, or whose operands were refused.
    pub fn of_op(op: Op) -> Self {
        Self::default().with_byte(OP, op as u8)
    }

    /// A checked call.
    pub fn of_problem(problem: &Problem) -> Self {
        let (m, k, n) = problem.extents();
        let grid = problem.grid().unwrap_or(Grid2d::new(0, 0, false));
        let mut signature = Self::of_op(problem.op())
            .with_byte(DTYPE, problem.dtype() as u8)
            .with_byte(PARTIAL, problem.partial().unwrap_or(problem.dtype()) as u8)
            .with_byte(ACTIVATION, problem.activation() as u8)
            .with_flag(HAS_SHAPE, true)
            .with_flag(NK, problem.layout() == WeightLayout::Nk)
            .with_flag(BIAS, problem.has_bias())
            .with_flag(UNEVEN, problem.uneven())
            .with_flag(INNER_IS_AG, grid.inner_dim_is_ag());
        // The limits keep each of these within its bits.
        signature.0[GRID..]
            .copy_from_slice(&[grid.ag_dim() << 16 | grid.rs_dim(), m, k, n].map(|word| word as u32));
        signature
    }

    /// Marks the call as made on the unfused plan.
    pub fn unfused(self, unfused: bool) -> Self {
        self.with_flag(UNFUSED, unfused)
    }

    /// Leaves out how the weight is stored, where no plan depends on that.
    pub fn without_layout(self) -> Self {
        self.with_byte(FLAGS, self.byte(FLAGS) & !NK)
    }

    /// Marks the call as a reservation.
    pub fn reserving(self) -> Self {
        self.with_flag(RESERVE, true)
    }

    /// Marks the call as a request to tune.
    pub fn tuning(self) -> Self {
        self.with_flag(TUNE, true)
    }

    /// Records what this rank made of the call.
    pub fn with_verdict(self, verdict: Verdict) -> Self {
        self.with_byte(VERDICT, verdict as u8)
    }

    /// What the rank made of the call.
    pub fn verdict(&self) -> Verdict {
        match self.byte(VERDICT) {
            0 => Verdict::Accepted,
            1 => Verdict::Unsupported,
            _ => Verdict::Refused,
        }
    }

    /// For links that carry bytes.
    pub fn to_bytes(self) -> Vec<u8> {
        self.0.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// The inverse of `to_bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (words, []) = bytes.as_chunks::<4>() else { return None };
        let words: &[[u8; 4]; Self::WORDS] = words.try_into().ok()?;
        Some(Self(words.map(u32::from_le_bytes)))
    }

    /// Checks that the calls of all ranks fit together. Every rank gets the same answer.
    pub fn compare(all: &[Self]) -> Result<()> {
        for (rank, call) in all.iter().enumerate().skip(1) {
            if let Some((other, reason)) = call.difference(rank, all) {
                let message = format!(
                    "the ranks made different calls: rank {other} called {}, but rank {rank} called {call}{reason}",
                    all[other]
                );
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
        Ok(())
    }

    /// A rank whose call does not fit this one, and a hint.
    fn difference(&self, rank: usize, all: &[Self]) -> Option<(usize, &'static str)> {
        let common = |call: &Self| {
            (call.with_verdict(Verdict::Accepted).0[..K].try_into() as Result<[u32; K], _>).ok()
        };
        let first = &all[0];
        if common(self) != common(first) {
            let hint = if common(&self.with_flag(BIAS, first.flag(BIAS))) == common(first) {
                ". Each rank adds its own bias once, after the sum, so give the whole bias to every rank, \
                 not to rank 0 alone"
            } else {
                ""
            };
            return Some((0, hint));
        }
        // Ranks that gather share K, and ranks that sum share N.
        let (k_from, n_from) = match (self.flag(UNEVEN), self.op(), self.grid()) {
            (true, _, Some(grid)) if grid.check(all.len()).is_ok() => {
                let (gather, scatter) = grid.groups(rank);
                (gather.first, scatter.first)
            }
            (true, Some(op), None) if op.sums() => (rank, 0),
            (true, Some(op), None) if op.gathers_rows() => (0, rank),
            _ => (0, 0),
        };
        let may_differ = |word| {
            self.op()
                .is_some_and(|op| op.has_matmul() && if word == K { op.sums() } else { op.gathers_rows() })
        };
        let (word, other) = [(K, k_from), (N, n_from)]
            .into_iter()
            .find(|&(word, other)| self.0[word] != all[other].0[word])?;
        let hint = ". If the shards are meant to differ, mark the linear as uneven on every rank";
        Some((other, if may_differ(word) && !self.flag(UNEVEN) { hint } else { "" }))
    }

    fn op(&self) -> Option<Op> {
        Op::ALL.get(usize::from(self.byte(OP))).copied()
    }

    fn grid(&self) -> Option<Grid2d> {
        let dims = self.0[GRID] as usize;
        (dims != 0).then(|| Grid2d::new(dims >> 16, dims & 0xffff, self.flag(INNER_IS_AG)))
    }

    fn byte(&self, index: usize) -> u8 {
        self.0[index / 4].to_le_bytes()[index % 4]
    }

    fn with_byte(mut self, index: usize, value: u8) -> Self {
        let mut bytes = self.0[index / 4].to_le_bytes();
        bytes[index % 4] = value;
        self.0[index / 4] = u32::from_le_bytes(bytes);
        self
    }

    fn flag(&self, flag: u8) -> bool {
        self.byte(FLAGS) & flag != 0
    }

    fn with_flag(self, flag: u8, on: bool) -> Self {
        self.with_byte(FLAGS, self.byte(FLAGS) & !flag | if on { flag } else { 0 })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(op) = self.op() else { return f.write_str("an unknown op") };
        let purpose =
            [(RESERVE, "reserve for "), (TUNE, "tune for ")].into_iter().find(|&(flag, _)| self.flag(flag));
        write!(f, "{}{op}", purpose.map_or("", |(_, words)| words))?;
        if !self.flag(HAS_SHAPE) {
            return Ok(());
        }
        let dtype = |index| DType::ALL.get(usize::from(self.byte(index))).map_or("?", |dtype| dtype.name());
        let (m, k, n) = (self.0[M], self.0[K], self.0[N]);
        if op.has_matmul() {
            let bias = if self.flag(BIAS) { "with bias" } else { "no bias" };
            let weight =
                if self.flag(NK) { format!("nk weight [{n}, {k}]") } else { format!("kn weight [{k}, {n}]") };
            write!(f, "({}, input [{m}, {k}], {weight}, {bias}", dtype(DTYPE))?;
        } else {
            write!(f, "({}, [{m}, {n}]", dtype(DTYPE))?;
        }
        if self.byte(PARTIAL) != self.byte(DTYPE) {
            write!(f, ", {} partials", dtype(PARTIAL))?;
        }
        if let Some(activation) = Activation::ALL[1..].get(usize::from(self.byte(ACTIVATION)).wrapping_sub(1))
        {
            write!(f, ", {activation}")?;
        }
        if let Some(grid) = self.grid() {
            write!(f, ", {grid}")?;
        }
        for (flag, name) in [(UNEVEN, "uneven"), (UNFUSED, "unfused")] {
            if self.flag(flag) {
                write!(f, ", {name}")?;
            }
        }
        f.write_str(")")
    }
}
