//! Copies and gathers, which move every dtype bit for bit.

use coc_core::{Kernel, Matrix};
use coc_ops::{Context, DType, Op, Tensor, TensorView};
use fastrand::Rng;

use crate::support::{alone, count, cuda, growth, ranks};

/// A matrix among random bytes.
struct Embedded {
    tensor: Tensor,
    bytes: Vec<u8>,
    matrix: Matrix,
}

impl Embedded {
    /// `gap` elements precede each row.
    fn new(ctx: &Context, seed: u64, dtype: DType, [rows, cols, gap]: [usize; 3]) -> Self {
        let mut bytes = vec![0; (rows + 1) * (cols + gap) * dtype.size()];
        Rng::with_seed(seed).fill(&mut bytes);
        let tensor = ctx.tensor(&bytes, &[bytes.len()]).unwrap();
        let matrix = Matrix { dtype, rows, cols, pitch: cols + gap, ..tensor.view().matrix() }.offset(gap);
        Self { tensor, bytes, matrix }
    }

    fn view(&self) -> TensorView<'_> {
        let Matrix { ptr, dtype, rows, cols, pitch } = self.matrix;
        // SAFETY: the matrix lies in the tensor, which the view borrows.
        unsafe {
            TensorView::from_raw_parts(
                self.tensor.device(),
                ptr.cast(),
                dtype,
                &[rows, cols],
                Some(&[pitch, 1]),
            )
        }
        .unwrap()
    }

    /// Where a row lies in `bytes`.
    fn row(&self, row: usize) -> std::ops::Range<usize> {
        let start = self.matrix.slice_rows(row..row + 1).ptr.addr() - self.tensor.view().matrix().ptr.addr();
        start..start + self.matrix.row_bytes()
    }

    /// Checks that the rows of `sources` have arrived, and that no other byte has changed.
    fn assert_holds(&self, ctx: &Context, sources: &[Self]) {
        let mut expected = self.bytes.clone();
        let rows =
            sources.iter().flat_map(|from| (0..from.matrix.rows).map(|row| &from.bytes[from.row(row)]));
        rows.enumerate().for_each(|(row, bytes)| expected[self.row(row)].copy_from_slice(bytes));
        assert!(ctx.to_vec::<u8>(&self.tensor).unwrap() == expected, "{:?}", self.matrix);
    }
}

#[test]
fn copies_of_every_dtype_are_exact_at_any_length_and_alignment() {
    let ctx = alone(cuda()).unwrap();
    for &dtype in DType::ALL {
        for (cols, gaps) in [(7, [0, 0]), (16, [0, 16]), (16, [1, 0]), (16, [0, 1]), (6, [2, 4]), (5, [1, 3])]
        {
            let [from, to] =
                [0, 1].map(|side| Embedded::new(&ctx, side as u64, dtype, [3, cols, gaps[side]]));
            // SAFETY: both lie in tensors that outlive the download.
            unsafe { ctx.launch(&Kernel::Copy { from: from.matrix, to: to.matrix }, &[]) }.unwrap();
            to.assert_holds(&ctx, &[from]);
        }
    }
    assert!(
        [c"coc_copy_bytes", c"coc_copy", c"coc_copy_wide"].map(count).iter().all(|&launches| launches >= 8)
    );
}

#[test]
fn gathers_of_every_dtype_are_exact_and_connected_by_their_reservation() {
    ranks(3, cuda(), |ctx| {
        // Smaller sizes come first, so that no dtype profits from the connections of a larger one.
        let mut dtypes = DType::ALL.to_vec();
        dtypes.sort_by_key(|dtype| dtype.size());
        for dtype in dtypes {
            ctx.reserve_collective(Op::AllGather, dtype, 9, 87).unwrap();
            for (counts, gap) in [([3, 3, 3], 0), ([1, 1, 1], 1), ([1, 0, 4], 0), ([2, 3, 1], 3)] {
                let blocks =
                    [0, 1, 2].map(|rank| Embedded::new(&ctx, rank as u64, dtype, [counts[rank], 87, gap]));
                let all = Embedded::new(&ctx, 3, dtype, [counts.iter().sum(), 87, gap]);
                // SAFETY: nothing else reads or writes it until the download.
                let output = unsafe { all.view().assume_mut() };
                let gather =
                    || ctx.with_counts(&counts).all_gather(blocks[ctx.rank()].view(), output).unwrap();
                // A call that may connect would be made, and counted, on another thread.
                assert_ne!(growth([c"ncclAllGather", c"ncclBroadcast"], gather), [0; 2]);
                all.assert_holds(&ctx, &blocks);
            }
        }
    });
}
