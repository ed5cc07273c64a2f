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
const WAITS: usize = 6;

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

    /// A layer's call, with a digest of what no op's operands show.
    pub fn of_layer(digest: u64) -> Self {
        let mut signature = Self::of_op(Op::Layer);
        signature.0[M..=K].copy_from_slice(&[digest as u32, (digest >> 32) as u32]);
        signature
    }

    /// Marks a post as that of a call which goes on to wait for the peers' signatures.
    pub fn waiting(self) -> Self {
        self.with_byte(WAITS, 1)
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

    /// Checks that the calls of all ranks fit together, whatever their verdicts. Every rank gets the same answer.
    pub fn compare(all: &[Self]) -> Result<()> {
        let call = |rank: usize| (rank, all[rank].with_verdict(Verdict::Accepted));
        (1..all.len()).try_for_each(|rank| {
            let groups = all[rank].groups(rank, all.len());
            let firsts = groups.into_iter().flat_map(|(gather, sum)| [gather, sum]);
            [0].into_iter()
                .chain(firsts)
                .try_for_each(|first| Self::compare_two(call(first), call(rank), all.len()))
        })
    }

    /// Checks that the posts of two of `size` ranks fit together. Both ranks get the same answer.
    pub fn compare_posts(one: (usize, Self), other: (usize, Self), size: usize) -> Result<()> {
        // Ranks that wait compare their calls afterwards, and can then also explain a refusal.
        if one.1.byte(WAITS) != 0 && other.1.byte(WAITS) != 0 {
            return Ok(());
        }
        if one.0 < other.0 {
            Self::compare_two(one, other, size)
        } else {
            Self::compare_two(other, one, size)
        }
    }

    fn compare_two((low, first): (usize, Self), (high, second): (usize, Self), size: usize) -> Result<()> {
        if first == second {
            return Ok(());
        }
        let common = |call: Self| call.0.first_chunk::<K>().copied();
        let hint = if first.op() == Some(Op::Layer) && second.op() == first.op() {
            " with other arguments. Checked mode names them"
        } else if common(first) == common(second) {
            // Ranks that gather together share K, and ranks that sum together share N.
            let may_differ = |word| match (first.op(), first.groups(low, size), first.groups(high, size)) {
                (_, Some(lows), Some(highs)) => {
                    if word == K {
                        lows.0 != highs.0
                    } else {
                        lows.1 != highs.1
                    }
                }
                (Some(op), ..) => op.has_matmul() && if word == K { op.sums() } else { op.gathers_rows() },
                _ => false,
            };
            match [K, N].into_iter().all(|word| first.0[word] == second.0[word] || may_differ(word)) {
                true if first.flag(UNEVEN) => return Ok(()),
                true => ". If the shards are meant to differ, mark the linear as uneven on every rank",
                false => "",
            }
        } else if common(second.with_flag(BIAS, first.flag(BIAS))) == common(first) {
            ". Each rank adds its own bias once, after the sum, so give the whole bias to every rank, \
             not to rank 0 alone"
        } else if first.verdict() != second.verdict() {
            ". The backend supports only one of the two"
        } else {
            ""
        };
        let message = format!(
            "the ranks made different calls: rank {low} called {first}, but rank {high} called {second}{hint}"
        );
        Err(Error::new(ErrorKind::Mismatch, message))
    }

    /// For the 2D op: the first ranks of the groups in which `rank` gathers and sums.
    fn groups(&self, rank: usize, size: usize) -> Option<(usize, usize)> {
        let (gather, scatter) = self.grid().filter(|grid| grid.check(size).is_ok())?.groups(rank);
        Some((gather.first, scatter.first))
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
