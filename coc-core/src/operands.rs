//! What a plan runs on.

use std::ops::Range;

use crate::{ByRole, Matrix, Owner, Primitives, Result, Role};

/// The caller's kernel. It gets the device, whose main stream it must use, and some of the M rows with
/// the matrix that holds them or is to receive them.
pub type UserKernel<'a> = dyn FnMut(&mut dyn Primitives, Range<usize>, Matrix) -> Result<()> + 'a;

/// The addresses of one call.
pub struct Operands<'a> {
    /// An operand that the call lacks is empty. In place, the input is the output.
    pub matrices: ByRole<Matrix>,
    /// The allocations behind those operands that are owned tensors.
    pub owners: ByRole<Option<&'a Owner>>,
    /// Present for the ops with a caller's kernel.
    pub user_kernel: Option<&'a mut UserKernel<'a>>,
}

impl Operands<'_> {
    /// The matrices that the call writes, with empty ones in place of the others.
    pub fn written(&self) -> [Matrix; Role::COUNT] {
        ByRole::from_fn(|role| if role.is_written() { self.matrices[role] } else { Matrix::EMPTY }).0
    }
}
