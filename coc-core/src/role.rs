//! The operands of a call, by what they are for. `Problem::spec` has their shapes and dtypes.

use std::ops::{Index, IndexMut};

use crate::{Local, Op};

crate::named_enum! {
    /// What an operand is for. Its name is also its key in a case file.
    pub enum Role ("operand") {
        /// This rank's activations.
        Input = "input",
        /// The weight, as stored.
        Weight = "weight",
        /// The bias, as one row.
        Bias = "bias",
        /// The RMSNorm's weight, as one row.
        NormWeight = "norm_weight",
        /// The residual stream, to which the result is added.
        Residual = "residual",
        /// The result.
        Output = "output",
        /// All ranks' inputs, stacked: the second output of `all_gather_matmul_v2`.
        Gathered = "gathered",
    }
}

/// What a call or a kernel does to an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It only reads it.
    Read,
    /// It writes all of it, and reads nothing that was there before.
    Write,
    /// It reads it, and writes it back.
    Update,
}

/// Whether an op takes an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Need {
    Never,
    Optional,
    Always,
}

impl Role {
    /// The number of roles.
    pub const COUNT: usize = Self::ALL.len();

    /// What a call does to it.
    pub const fn access(self) -> Access {
        match self {
            Self::Input | Self::Weight | Self::Bias | Self::NormWeight => Access::Read,
            Self::Residual => Access::Update,
            Self::Output | Self::Gathered => Access::Write,
        }
    }

    /// Whether a call changes it.
    pub const fn is_written(self) -> bool {
        !matches!(self.access(), Access::Read)
    }

    /// Whether `op` takes it. The caller's kernel stands in for a sum's input or a gather's output.
    pub fn need(self, op: Op) -> Need {
        let pattern = op.pattern();
        let has_kernel = pattern.local == Local::UserKernel;
        let (need, is_taken) = match self {
            Self::Input => (Need::Always, !op.kernel_writes_partials()),
            Self::Weight => (Need::Always, op.has_matmul()),
            Self::Bias => (Need::Optional, op.has_matmul()),
            Self::NormWeight | Self::Residual => {
                (Need::Optional, op.takes_tensors() && pattern.gather.is_none())
            }
            Self::Output => (Need::Always, !(has_kernel && op.gathers_rows())),
            Self::Gathered => (Need::Always, pattern.keeps_gathered),
        };
        if is_taken { need } else { Need::Never }
    }

    /// What error messages call it.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Gathered => "gathered output",
            Self::NormWeight => "norm weight",
            Self::Input | Self::Weight | Self::Bias | Self::Residual | Self::Output => self.name(),
        }
    }

    /// Every role, in the order of declaration.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied()
    }
}

/// One value for each role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ByRole<T>(pub [T; Role::COUNT]);

impl<T> ByRole<T> {
    /// The values that `value` gives.
    pub fn from_fn(mut value: impl FnMut(Role) -> T) -> Self {
        Self(std::array::from_fn(|index| value(Role::ALL[index])))
    }
}

/// A set of roles.
pub type Roles = ByRole<bool>;

impl Roles {
    /// The members, in the order of declaration.
    pub fn iter(self) -> impl Iterator<Item = Role> {
        Role::all().filter(move |&role| self[role])
    }

    /// Whether all are among `known`. A fused plan lists the operands that it applies, so that a call with
    /// any other takes the composed plan.
    pub fn are_among(self, known: &[Role]) -> bool {
        self.iter().all(|role| known.contains(&role))
    }
}

impl<T> ByRole<Option<T>> {
    /// The roles that have a value, with it.
    pub fn present(&self) -> impl Iterator<Item = (Role, &T)> {
        Role::all().zip(&self.0).filter_map(|(role, value)| Some((role, value.as_ref()?)))
    }

    /// The same, for changing the values.
    pub fn present_mut(&mut self) -> impl Iterator<Item = (Role, &mut T)> {
        Role::all().zip(&mut self.0).filter_map(|(role, value)| Some((role, value.as_mut()?)))
    }
}

impl<T> Index<Role> for ByRole<T> {
    type Output = T;

    fn index(&self, role: Role) -> &T {
        &self.0[role as usize]
    }
}

impl<T> IndexMut<Role> for ByRole<T> {
    fn index_mut(&mut self, role: Role) -> &mut T {
        &mut self.0[role as usize]
    }
}
