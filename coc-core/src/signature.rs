//! What ranks tell each other about a call, and how those are compared.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use self::CallFlag::{
    Counts, F32Partials, Gated, HasShape, InnerIsAg, Nk, Quantised, Reserve, Tune, Uneven, Unfused, Waits,
};
use crate::{
    Activation, DType, Error, Grid2d, Need, Op, Options, Problem, Result, Role, WeightLayout, name_all,
};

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
///
/// `roles` has room for new operands, and `digest` covers all options, dtypes and counts. The other fields let an
/// error name both calls where ranks only post their signatures, and cannot ask each other for more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C, align(4))]
pub struct Signature {
    op: u8,
    verdict: u8,
    dtype: u8,
    activation: u8,
    roles: u16,
    flags: u16,
    /// `ag_dim` and `rs_dim`, or zeros.
    grid: [u16; 2],
    digest: u32,
    m: u32,
    k: u32,
    n: u32,
}

/// A yes or no in a signature.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum CallFlag {
    HasShape,
    F32Partials,
    Gated,
    Quantised,
    Counts,
    Uneven,
    InnerIsAg,
    Unfused,
    Reserve,
    Tune,
    /// The weight's layout. Tuned plans are kept by layout, so ranks must share it unless none depends on it.
    Nk,
    /// It marks the post of a call which goes on to wait for the peers' signatures.
    Waits,
}

fn bit_of(role: Role) -> u16 {
    const { assert!(Role::COUNT <= u16::BITS as usize) };
    1 << role as u16
}

impl Signature {
    /// Its length in shared memory.
    pub const WORDS: usize = size_of::<Self>() / size_of::<u32>();

    /// A call with no operands, or whose operands were refused.
    pub fn of_op(op: Op) -> Self {
        Self { op: op as u8, ..Self::default() }
    }

    /// A checked call, with its counts if it has some.
    pub fn of_problem(problem: &Problem, counts: Option<&[usize]>) -> Self {
        let (options, (m, k, n)) = (problem.options(), problem.extents());
        let grid = options.grid.unwrap_or(Grid2d::new(0, 0, false));
        // The layout stays out of the digest, so that `without_layout` need only clear a flag.
        let mut digest = DefaultHasher::new();
        let shared = options.with_storage_of(Options::NONE);
        (shared, problem.shared_format(), problem.wide(), counts).hash(&mut digest);
        // The limits keep each extent within its field.
        let signature = Self {
            dtype: problem.dtype() as u8,
            activation: options.activation as u8,
            roles: problem.roles().iter().map(bit_of).sum(),
            grid: [grid.ag_dim() as u16, grid.rs_dim() as u16],
            digest: digest.finish() as u32,
            m: m as u32,
            k: k as u32,
            n: n as u32,
            ..Self::of_op(problem.op())
        };
        signature
            .with_flag(HasShape, true)
            .with_flag(F32Partials, options.partial.is_some_and(|partial| partial != problem.dtype()))
            .with_flag(Nk, options.layout == WeightLayout::Nk)
            .with_flag(Gated, options.gated)
            .with_flag(Quantised, options.packing.is_some())
            .with_flag(Counts, counts.is_some())
            .with_flag(Uneven, options.uneven)
            .with_flag(InnerIsAg, grid.inner_dim_is_ag())
    }

    /// A layer's call, with a digest of the `description` of what no op's operands show.
    pub fn of_layer(description: &dyn fmt::Display) -> Self {
        /// Hashes text without keeping it.
        struct Digest(DefaultHasher);
        impl fmt::Write for Digest {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                self.0.write(text.as_bytes());
                Ok(())
            }
        }
        let mut digest = Digest(DefaultHasher::new());
        let _ = fmt::write(&mut digest, format_args!("{description}"));
        let digest = digest.0.finish();
        Self { digest: digest as u32, m: (digest >> 32) as u32, ..Self::of_op(Op::Layer) }
    }

    /// Sets or clears `flag`.
    pub fn with_flag(self, flag: CallFlag, on: bool) -> Self {
        Self { flags: self.flags & !(1 << flag as u16) | u16::from(on) << flag as u16, ..self }
    }

    /// Records what this rank made of the call.
    pub fn with_verdict(self, verdict: Verdict) -> Self {
        Self { verdict: verdict as u8, ..self }
    }

    /// What the rank made of the call.
    pub fn verdict(&self) -> Verdict {
        match self.verdict {
            0 => Verdict::Accepted,
            1 => Verdict::Unsupported,
            _ => Verdict::Refused,
        }
    }

    /// For shared memory, which is read and written in atomic words.
    #[inline]
    pub fn to_words(self) -> [u32; Self::WORDS] {
        bytemuck::cast(self)
    }

    /// The inverse of `to_words`. Any words are a signature.
    #[inline]
    pub fn from_words(words: [u32; Self::WORDS]) -> Self {
        bytemuck::cast(words)
    }

    /// Whether two calls of one op differ in their digests, so that it may take a full description to tell how.
    pub fn hides_difference_from(&self, other: &Self) -> bool {
        self.op == other.op && self.digest != other.digest
    }

    /// What to do about two calls of which only one has a bias, if that is how they differ.
    pub fn hint_about_bias(&self, other: &Self) -> Option<&'static str> {
        // The digest covers the bias's dtype.
        let Self { k, n, digest, .. } = *self;
        (Self { k, n, digest, roles: other.roles ^ bit_of(Role::Bias), ..*other } == *self).then_some(
            ". Each rank adds its own bias once, after the sum, so give the whole bias to every rank, \
             not to rank 0 alone",
        )
    }

    /// Checks that the calls of all ranks fit together, whatever their verdicts. Every rank gets the same answer.
    pub fn compare(all: &[Self]) -> Result<()> {
        let call = |rank: usize| (rank, all[rank].with_verdict(Verdict::Accepted));
        for rank in 1..all.len() {
            // On a grid a rank must also fit the first ranks of its two groups.
            let firsts = all[rank].groups(rank, all.len()).into_iter().flatten();
            for first in [0].into_iter().chain(firsts) {
                Self::compare_two(call(first), call(rank), all.len())?;
            }
        }
        Ok(())
    }

    /// Checks that the posts of two of `size` ranks fit together. Both ranks get the same answer.
    pub fn compare_posts(one: (usize, Self), other: (usize, Self), size: usize) -> Result<()> {
        // Ranks that wait compare their calls afterwards, and can then also explain a refusal.
        if one.1.flag(Waits) && other.1.flag(Waits) {
            return Ok(());
        }
        let (low, high) = if one.0 < other.0 { (one, other) } else { (other, one) };
        Self::compare_two(low, high, size)
    }

    fn compare_two((low, first): (usize, Self), (high, second): (usize, Self), size: usize) -> Result<()> {
        if first == second {
            return Ok(());
        }
        let with_first_widths = Self { k: first.k, n: first.n, ..second };
        let hint = if with_first_widths == first {
            let [k_may_differ, n_may_differ] = first.widths_that_may_differ(low, high, size);
            match (first.k == second.k || k_may_differ) && (first.n == second.n || n_may_differ) {
                true if first.flag(Uneven) => return Ok(()),
                true => ". If the shards are meant to differ, mark the linear as uneven on every rank",
                false => "",
            }
        } else if first.hides_difference_from(&second) && first.to_string() == with_first_widths.to_string() {
            " with other arguments. Checked mode names them"
        } else if let Some(hint) = first.hint_about_bias(&second) {
            hint
        } else if first.verdict != second.verdict {
            ". The backend supports only one of the two"
        } else {
            ""
        };
        Err(Error::different_calls((low, first), (high, second), hint))
    }

    /// Whether K, and whether N, may be uneven between two ranks. Ranks that gather together share K, and ranks
    /// that sum together share N.
    fn widths_that_may_differ(&self, one: usize, other: usize, size: usize) -> [bool; 2] {
        match (self.groups(one, size).zip(self.groups(other, size)), self.op()) {
            (Some((ones, others)), _) => [ones[0] != others[0], ones[1] != others[1]],
            (None, Some(op)) if op.has_matmul() => [op.sums(), op.gathers_rows()],
            (None, _) => [false; 2],
        }
    }

    /// For the 2D op: the first ranks of the groups in which `rank` gathers and sums.
    fn groups(&self, rank: usize, size: usize) -> Option<[usize; 2]> {
        let (gather, scatter) = self.grid().filter(|grid| grid.check(size).is_ok())?.groups(rank);
        Some([gather.first, scatter.first])
    }

    fn op(&self) -> Option<Op> {
        Op::ALL.get(usize::from(self.op)).copied()
    }

    fn grid(&self) -> Option<Grid2d> {
        let [ag_dim, rs_dim] = self.grid.map(usize::from);
        (self.grid != [0; 2]).then(|| Grid2d::new(ag_dim, rs_dim, self.flag(InnerIsAg)))
    }

    fn flag(&self, flag: CallFlag) -> bool {
        self.flags & 1 << flag as u16 != 0
    }
}

/// A checked call in full: its signature, and the values that only the digest covers.
pub struct Description<'a> {
    /// What it starts with.
    pub signature: Signature,
    /// `None` if the call was refused.
    pub problem: Option<&'a Problem>,
    /// The caller's blocks.
    pub counts: Option<&'a [usize]>,
}

impl fmt::Display for Description<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.signature.fmt(f)?;
        let Some(problem) = self.problem else { return Ok(()) };
        // Every option is named, so that a new one which the signature cannot print gets its words here.
        let Options {
            norm,
            layout: _,
            packing: _,
            in_panels: _,
            activation: _,
            gated: _,
            uneven: _,
            grid: _,
            partial: _,
            divided_dim,
        } = problem.options();
        let wide = problem.wide().iter().map(|role| format!("an f32 {}", role.noun()));
        let norm = norm.map(|norm| format!("{norm:?}"));
        let format = problem.packing().map(|packing| format!("an {}", packing.format));
        let counts = self.counts.map(|counts| format!("counts {counts:?}"));
        let dim = (divided_dim > 0).then(|| format!("parts along dimension {divided_dim}"));
        let details = Vec::from_iter(format.into_iter().chain(wide).chain(norm).chain(counts).chain(dim));
        if details.is_empty() { Ok(()) } else { write!(f, " with {}", name_all(details, "and")) }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(op) = self.op() else { return f.write_str("an unknown op") };
        let words = |flag, words| if self.flag(flag) { words } else { "" };
        write!(f, "{}{}{op}", words(Reserve, "reserve for "), words(Tune, "tune for "))?;
        if !self.flag(HasShape) {
            return Ok(());
        }
        let Self { m, k, n, .. } = *self;
        let dtype = DType::ALL.get(usize::from(self.dtype)).map_or("?", |dtype| dtype.name());
        match (op.has_matmul(), self.flag(Nk)) {
            (true, _) if self.flag(Quantised) => {
                write!(f, "({dtype}, input [{m}, {k}], quantised weight [{n}, {k}]")?
            }
            (true, true) => write!(f, "({dtype}, input [{m}, {k}], nk weight [{n}, {k}]")?,
            (true, false) => write!(f, "({dtype}, input [{m}, {k}], kn weight [{k}, {n}]")?,
            (false, _) => write!(f, "({dtype}, [{m}, {n}]")?,
        }
        for role in Role::all().filter(|role| role.need(op) == Need::Optional) {
            if self.roles & bit_of(role) != 0 {
                write!(f, ", with {role}")?;
            } else if role == Role::Bias {
                f.write_str(", no bias")?;
            }
        }
        f.write_str(words(F32Partials, ", f32 partials"))?;
        if let Some(activation) =
            Activation::ALL.get(usize::from(self.activation)).filter(|_| self.activation != 0)
        {
            write!(f, ", {activation}")?;
        }
        write!(f, "{}{}", words(Gated, ", gated"), words(Counts, ", with counts"))?;
        if let Some(grid) = self.grid() {
            write!(f, ", {grid}")?;
        }
        write!(f, "{}{})", words(Uneven, ", uneven"), words(Unfused, ", unfused"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_legal_difference_in_k_does_not_hide_one_in_the_digest() {
        let call = Signature::of_op(Op::MatmulAllReduce).with_flag(HasShape, true).with_flag(Uneven, true);
        let (first, second) = (Signature { k: 320, ..call }, Signature { k: 256, ..call });
        Signature::compare(&[first, second]).unwrap();
        let error = Signature::compare(&[first, Signature { digest: 1, ..second }]).unwrap_err();
        assert!(error.to_string().contains("with other arguments"), "{error}");
    }
}
