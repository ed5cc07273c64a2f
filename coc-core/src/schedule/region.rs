//! Parts of named buffers, and their addresses during a call.

use std::ops::Range;

use crate::{ByRole, DType, Matrix, Problem, Role, Spec};

/// A matrix that a schedule can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// An operand of the call.
    Operand(Role),
    /// A packed matrix in the workspace.
    Workspace {
        /// Its first byte.
        offset: usize,
        /// The length of its rows.
        cols: usize,
    },
    /// A packed matrix in the vendor's window. All ranks have it at the same place.
    Window {
        /// Its first byte.
        offset: usize,
        /// The length of its rows.
        cols: usize,
    },
}

/// Runs of rows of a packed buffer, at equal distances. Each run counts as one long row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fold {
    /// The buffer's rows in a run.
    pub rows: usize,
    /// Its rows from the start of one run to the next.
    pub rows_apart: usize,
}

/// A rectangle of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Where it lies.
    pub buffer: Buffer,
    /// The buffer's dtype.
    pub dtype: DType,
    /// Its first row in the buffer.
    pub first_row: usize,
    /// Its rows.
    pub rows: usize,
    /// Its first column in the buffer.
    pub first_col: usize,
    /// Its columns.
    pub cols: usize,
    /// Whether it is known to be one run of bytes.
    pub packed: bool,
    /// How its rows are made of the buffer's, if not one of one. Only a copy or a conversion has such operands.
    pub fold: Option<Fold>,
}

impl Region {
    pub(super) fn whole(buffer: Buffer, dtype: DType, (rows, cols): (usize, usize), packed: bool) -> Self {
        Self { buffer, dtype, first_row: 0, rows, first_col: 0, cols, packed, fold: None }
    }

    /// The bytes of its elements.
    pub fn bytes(&self) -> usize {
        self.rows * self.cols * self.dtype.size()
    }

    pub(super) fn slice_rows(self, rows: Range<usize>) -> Self {
        debug_assert!(rows.end <= self.rows);
        Self { first_row: self.first_row + rows.start, rows: rows.len(), ..self }
    }

    pub(super) fn slice_cols(self, cols: Range<usize>) -> Self {
        debug_assert!(cols.end <= self.cols);
        let packed = self.packed && cols.len() == self.cols;
        Self { first_col: self.first_col + cols.start, cols: cols.len(), packed, ..self }
    }

    /// The piece at `index` when its rows are cut into pieces of `rows`.
    pub(super) fn piece(self, index: usize, rows: usize) -> Self {
        self.slice_rows(index * rows..(index + 1) * rows)
    }

    /// The same rectangle, `rows` further down.
    pub(super) fn shifted(self, rows: usize) -> Self {
        Self { first_row: self.first_row + rows, ..self }
    }

    /// `count` runs, of which this is the first.
    pub(super) fn folded(self, count: usize, fold: Fold) -> Self {
        match count == 1 || self.bytes() == 0 {
            true => self,
            false => {
                Self { rows: count, cols: fold.rows * self.cols, packed: false, fold: Some(fold), ..self }
            }
        }
    }

    /// The rectangles of the buffer that it consists of.
    pub(super) fn unfolded(self) -> impl Iterator<Item = Self> {
        let (count, first, rows_apart) = self.fold.map_or((1, self, 0), |Fold { rows, rows_apart }| {
            (self.rows, Self { rows, cols: self.cols / rows, packed: true, fold: None, ..self }, rows_apart)
        });
        (0..count).map(move |index| first.shifted(index * rows_apart))
    }

    /// Neither is folded.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: usize, a_len: usize, b: usize, b_len: usize| a.max(b) < (a + a_len).min(b + b_len);
        self.buffer == other.buffer
            && meet(self.first_row, self.rows, other.first_row, other.rows)
            && meet(self.first_col, self.cols, other.first_col, other.cols)
    }
}

/// The buffers of one call.
pub struct Buffers {
    pub(super) operands: ByRole<Matrix>,
    pub(super) workspace: *mut u8,
    pub(super) window: *mut u8,
    /// Whether GEMMs run beside the call's collectives.
    pub is_overlapped: bool,
}

impl Buffers {
    /// The address and extents of `region`.
    pub fn resolve(&self, region: Region) -> Matrix {
        if let Some((fold, first)) = region.fold.zip(region.unfolded().next()) {
            let (Region { rows, cols, .. }, pitch) = (region, fold.rows_apart * first.cols);
            return Matrix { rows, cols, pitch, ..self.resolve(first) };
        }
        let packed = |memory: *mut u8, offset, cols| {
            Matrix::packed(memory.wrapping_add(offset), region.dtype, region.first_row + region.rows, cols)
        };
        let whole = match region.buffer {
            Buffer::Operand(role) => self.operands[role],
            Buffer::Workspace { offset, cols } => packed(self.workspace, offset, cols),
            Buffer::Window { offset, cols } => packed(self.window, offset, cols),
        };
        whole
            .slice_rows(region.first_row..region.first_row + region.rows)
            .slice_cols(region.first_col..region.first_col + region.cols)
    }
}

/// All of the operand in `role`.
pub(super) fn operand(problem: &Problem, role: Role) -> Region {
    // Operands that are one tensor need one name, or their steps would get no edges.
    let role = if role == Role::Input && problem.in_place { Role::Output } else { role };
    let role = if role == Role::Residual && problem.residual_is_output { Role::Output } else { role };
    let Spec { dtype, shape } = problem.spec(role);
    Region::whole(Buffer::Operand(role), dtype, shape, problem.packed()[role])
}

/// Cuts rows and columns out of an operand.
pub(super) fn slice_of(problem: &Problem) -> impl Fn(Role, Range<usize>, Range<usize>) -> Region {
    move |role, rows, cols| operand(problem, role).slice_rows(rows).slice_cols(cols)
}
