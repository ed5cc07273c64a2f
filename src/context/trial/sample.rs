//! A result as the host compares it.
//!
//! Reading a prefill's whole output takes far longer than the call. So the device can first fold it, by adding
//! slabs of rows. Every element counts in the fold, and the sums' rounding errors grow more slowly than a fault.

use coc_core::{Epilogue, Float, Kernel, Matrix, Problem, Role, Sum};

use crate::context::memory::host_vec;
use crate::{Context, DType, Result, Tensor, TensorView, bf16, f16};

/// The slabs that one step adds. It is a prime, so that no rank's block or chunk falls on another's place.
const SLABS: usize = 23;
/// A result up to this size is read as it is.
const UNFOLDED_ELEMENTS: usize = 1 << 18;

fn needs_folding(rows: usize, cols: usize) -> bool {
    rows * cols > UNFOLDED_ELEMENTS && rows > 2 * SLABS
}

/// Room for the steps of a fold, which use the two in turn.
pub(super) struct Folds([Tensor; 2]);

impl Folds {
    pub fn new(ctx: &Context, problem: &Problem) -> Result<Self> {
        let shapes = problem
            .roles()
            .iter()
            .filter(|role| role.is_written())
            .map(|role: Role| problem.spec(role).shape);
        let folded = shapes.filter(|&(rows, cols)| needs_folding(rows, cols));
        let room = [folded.map(|(rows, cols)| (rows / SLABS + SLABS) * cols).max().unwrap_or(0)];
        Ok(Self([ctx.zeros(DType::F32, &room)?, ctx.zeros(DType::F32, &room)?]))
    }
}

pub(super) struct Sample {
    /// All of the result, or its first rows.
    elements: Vec<f32>,
    /// The means of `terms` elements each.
    means: Vec<f32>,
    terms: f32,
}

impl Sample {
    /// `result` is packed. Without `folds` all of it is read.
    pub fn of(ctx: &Context, result: TensorView, folds: Option<&Folds>) -> Result<Self> {
        let (mut folded, mut terms) = (result, 1.0);
        for room in folds.iter().flat_map(|folds| folds.0.iter().cycle()).map(Tensor::view) {
            let (rows, cols) = (folded.rows(), folded.cols());
            if !needs_folding(rows, cols) {
                break;
            }
            // The slabs overlap a little, so that the last one ends with the last row.
            let (apart, height) = (rows / SLABS, rows / SLABS + rows % SLABS);
            let out = Matrix::packed(room.matrix().ptr, DType::F32, height, cols);
            let first = Sum::convert(folded.matrix().slice_rows(0..height), Epilogue::NONE, out);
            let sum = Sum { count: SLABS, stride: apart * cols, ..first };
            // SAFETY: the slabs lie in the packed `folded`. `out` lies in another tensor, which has room for the
            // largest fold and which only this trial uses. The owners keep both alive.
            folded = unsafe {
                ctx.launch(&Kernel::Sum(sum), &[folded.owner(), room.owner()])?;
                TensorView::from_matrix(out, room.device(), room.owner())
            };
            terms *= SLABS as f32;
        }
        if terms == 1.0 {
            return Ok(Self { elements: read(ctx, result)?, means: Vec::new(), terms });
        }
        let first_rows = result.slice_rows(0..(UNFOLDED_ELEMENTS / 4).div_ceil(result.cols()))?;
        let means = read(ctx, folded)?.into_iter().map(|sum| sum / terms).collect();
        Ok(Self { elements: read(ctx, first_rows)?, means, terms })
    }

    /// The root mean square, with what is not finite counted as 0.
    pub fn rms(&self) -> f32 {
        let finite = self.elements.iter().filter(|value| value.is_finite());
        let squares = finite.map(|&value| f64::from(value).powi(2)).sum::<f64>();
        (squares / self.elements.len().max(1) as f64).sqrt() as f32
    }

    /// Whether both can lie within the promised tolerance of one true result.
    pub fn agrees(&self, due: &Self, dtype: DType, scale_of_sums: f32) -> bool {
        let tolerance = match dtype.float() {
            Ok(Float::F16) => 5e-3,
            Ok(Float::BF16) => 4e-2,
            Ok(Float::F32) => 2e-5,
            Err(_) => 0.0,
        };
        let are_close = |got: &[f32], due: &[f32], relative: f32, scale: f32| {
            got.iter().zip(due).all(|(&got, &due)| {
                got == due
                    || (got.is_nan() && due.is_nan())
                    || (due.is_finite()
                        && (got - due).abs() <= 2.0 * tolerance * (relative * due.abs() + scale))
            })
        };
        let scale = due.rms().min(scale_of_sums);
        // Errors that differ from row to row cancel in a mean. One rounding of a large bias does not.
        are_close(&self.elements, &due.elements, 1.0, scale)
            && are_close(&self.means, &due.means, 0.125, scale / due.terms.sqrt())
    }
}

fn read(ctx: &Context, tensor: TensorView) -> Result<Vec<f32>> {
    match tensor.dtype().float()? {
        Float::F16 => host_vec(ctx.to_vec::<f16>(tensor)?.into_iter().map(f32::from)),
        Float::BF16 => host_vec(ctx.to_vec::<bf16>(tensor)?.into_iter().map(f32::from)),
        Float::F32 => ctx.to_vec(tensor),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mock::MockDomains;

    #[test]
    fn a_plan_that_leaves_poison_or_a_wrong_element_does_not_agree() {
        let whole = |elements: &[f32]| Sample { elements: elements.into(), means: Vec::new(), terms: 1.0 };
        let agrees = |dtype, got: &[f32]| whole(got).agrees(&whole(&[1.0, -1.0, f32::INFINITY]), dtype, 1.0);
        assert!(agrees(DType::BF16, &[1.01, -1.0, f32::INFINITY]));
        assert!(!agrees(DType::F32, &[1.01, -1.0, f32::INFINITY]));
        assert!(!agrees(DType::BF16, &[f32::NAN, -1.0, f32::INFINITY]));
        assert!(!agrees(DType::BF16, &[1.0, -1.0, 7.0]));
        assert!(!whole(&[2.0, -1e9]).agrees(&whole(&[1.0, -1e9]), DType::F32, 1.0));
    }

    #[test]
    fn a_fold_shows_poison_a_wrong_row_and_swapped_blocks_and_lets_rounding_pass() {
        let (rows, cols) = (2048, 3072);
        let mut rng = fastrand::Rng::with_seed(1);
        let due = Vec::from_iter((0..rows * cols).map(|_| rng.f32() - 0.5));
        let rank_main = |ctx: Context| {
            let room = || ctx.zeros(DType::F32, &[(rows / SLABS + SLABS) * cols]).unwrap();
            let folds = Folds([room(), room()]);
            let sample = |values: &[f32]| {
                Sample::of(&ctx, TensorView::new(values, &[rows, cols]).unwrap(), Some(&folds)).unwrap()
            };
            let baseline = sample(&due);
            assert_eq!(baseline.terms, (SLABS * SLABS) as f32);
            let agrees = |change: &dyn Fn(&mut [f32])| {
                let mut got = due.clone();
                change(&mut got);
                sample(&got).agrees(&baseline, DType::BF16, f32::INFINITY)
            };
            assert!(agrees(&|got| got.iter_mut().for_each(|value| *value = bf16::from_f32(*value).into())));
            assert!(!agrees(&|got| got[rows * cols - 1] = f32::NAN));
            assert!(!agrees(&|got| got.copy_within(0..cols, 1000 * cols)));
            assert!(!agrees(&|got| got[1024 * cols..1536 * cols].rotate_left(256 * cols)));
        };
        MockDomains::new(1).run(rank_main).unwrap();
    }
}
