//! Unsharded arrays in f64: the reference that the layers are compared with.

use std::ops::Range;

use coc_ops::{Context, DType, Tensor, TensorView, bf16, f16, row_block};

#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub data: Vec<f64>,
}

impl Array {
    pub fn from_fn(shape: &[usize], element: impl FnMut(usize) -> f64) -> Self {
        Self { shape: shape.to_vec(), data: (0..shape.iter().product()).map(element).collect() }
    }

    /// Integers, whose sums are exact while they are small.
    pub fn integers(seed: u64, shape: &[usize], range: Range<i32>) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self::from_fn(shape, |_| rng.i32(range.clone()).into())
    }

    /// Integers of `bits` bits: `noise` of scripts/make-layer-fixtures.py.
    pub fn bits(seed: u64, shape: &[usize], bits: u32) -> Self {
        Self::from_fn(shape, |at| {
            let stir = |state: u64| {
                let state = (state * 1_103_515_245 + 12345) % (1 << 31);
                state ^ state >> 15
            };
            (stir(stir(stir(at as u64 + seed * 7919))) % (1 << bits)) as f64
        })
    }

    pub fn download<'a>(ctx: &Context, view: impl Into<TensorView<'a>>) -> Self {
        let view = view.into();
        let data = match view.dtype() {
            DType::F16 => ctx.to_vec(view).unwrap().into_iter().map(f16::to_f64).collect(),
            DType::BF16 => ctx.to_vec(view).unwrap().into_iter().map(bf16::to_f64).collect(),
            _ => ctx.to_vec::<f32>(view).unwrap().into_iter().map(f64::from).collect(),
        };
        Self { shape: vec![view.rows(), view.cols()], data }
    }

    pub fn upload(&self, ctx: &Context, dtype: DType) -> Tensor {
        let values = self.data.iter().copied();
        match dtype {
            DType::F16 => ctx.tensor(&Vec::from_iter(values.map(f16::from_f64)), &self.shape),
            DType::BF16 => ctx.tensor(&Vec::from_iter(values.map(bf16::from_f64)), &self.shape),
            _ => ctx.tensor(&Vec::from_iter(values.map(|value| value as f32)), &self.shape),
        }
        .unwrap()
    }

    /// An output of this shape that shows any element which is not written.
    pub fn poison(&self, ctx: &Context, dtype: DType) -> Tensor {
        let count = self.data.len();
        match dtype {
            DType::F16 => ctx.tensor(&vec![f16::NAN; count], &self.shape),
            DType::BF16 => ctx.tensor(&vec![bf16::NAN; count], &self.shape),
            _ => ctx.tensor(&vec![f32::NAN; count], &self.shape),
        }
        .unwrap()
    }

    pub fn map(&self, change: impl Fn(f64) -> f64) -> Self {
        Self::from_fn(&self.shape, |index| change(self.data[index]))
    }

    pub fn rounded(&self, dtype: DType) -> Self {
        self.map(|value| match dtype {
            DType::F16 => f16::from_f64(value).to_f64(),
            DType::BF16 => bf16::from_f64(value).to_f64(),
            _ => f64::from(value as f32),
        })
    }

    pub fn reshape(&self, shape: &[usize]) -> Self {
        assert_eq!(shape.iter().product::<usize>(), self.data.len());
        Self { shape: shape.to_vec(), data: self.data.clone() }
    }

    pub fn narrow(&self, dim: usize, range: Range<usize>) -> Self {
        let inner: usize = self.shape[dim + 1..].iter().product();
        let mut shape = self.shape.clone();
        shape[dim] = range.len();
        let mut data = Vec::new();
        for slab in self.data.chunks((self.shape[dim] * inner).max(1)) {
            data.extend_from_slice(&slab[range.start * inner..range.end * inner]);
        }
        Self { shape, data }
    }

    /// This rank's block of dimension `dim`.
    pub fn block(&self, dim: usize, ctx: &Context) -> Self {
        self.narrow(dim, row_block(self.shape[dim], ctx.size(), ctx.rank()))
    }

    /// Its rows and columns, with leading dimensions flattened.
    pub fn extents(&self) -> [usize; 2] {
        let (&cols, leading) = self.shape.split_last().unwrap();
        [leading.iter().product(), cols]
    }

    pub fn transposed(&self) -> Self {
        let [rows, cols] = self.extents();
        Self::from_fn(&[cols, rows], |at| self.data[at % rows * cols + at / rows])
    }

    /// It keeps its leading dimensions.
    pub fn matmul(&self, other: &Self) -> Self {
        let ([m, k], [inner, n]) = (self.extents(), other.extents());
        assert_eq!(k, inner);
        let shape = [&self.shape[..self.shape.len() - 1], &[n]].concat();
        if let (Some(rows), Some(columns)) = (self.bit_rows(), other.transposed().bit_rows()) {
            let common = |(a, b): (&u128, &u128)| (a & b).count_ones();
            return Self::from_fn(&shape, |at| {
                rows[at / n].iter().zip(&columns[at % n]).map(common).sum::<u32>().into()
            });
        }
        let mut data = vec![0.0; m * n];
        for (at, &factor) in self.data.iter().enumerate().filter(|&(_, &factor)| factor != 0.0) {
            let (sums, row) = (&mut data[at / k * n..][..n], &other.data[at % k * n..][..n]);
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
        }
        Self { shape, data }
    }

    /// Its rows as bits, if it holds only 0 and 1: those multiply fast enough without optimisation.
    fn bit_rows(&self) -> Option<Vec<Vec<u128>>> {
        let word = |bits: &[f64]| bits.iter().fold(0, |word, &bit| word << 1 | u128::from(bit == 1.0));
        let binary = !self.data.is_empty() && self.data.iter().all(|&value| value == 0.0 || value == 1.0);
        binary.then(|| {
            self.data.chunks(self.extents()[1]).map(|row| row.chunks(128).map(word).collect()).collect()
        })
    }

    /// The arrays side by side.
    pub fn joined(arrays: &[Self]) -> Self {
        let columns = arrays.iter().map(Self::transposed);
        let shape = vec![arrays.iter().map(|array| array.extents()[1]).sum(), arrays[0].extents()[0]];
        Self { shape, data: columns.flat_map(|columns| columns.data).collect() }.transposed()
    }

    /// With the dimensions from `dim` on merged into one.
    pub fn flattened(&self, dim: usize) -> Self {
        self.reshape(&[&self.shape[..dim], &[self.shape[dim..].iter().product()]].concat())
    }

    /// `other` repeats as often as it takes, so it may be a bias.
    pub fn plus(&self, other: &Self) -> Self {
        Self::from_fn(&self.shape, |at| self.data[at] + other.data[at % other.data.len()])
    }

    pub fn column_sums(&self) -> Self {
        let [rows, cols] = self.extents();
        Self::from_fn(&[1, rows], |_| 1.0).matmul(self).reshape(&[cols])
    }

    /// `actual` must hold exactly these values, rounded once to its dtype.
    #[track_caller]
    pub fn assert_is<'a>(&self, ctx: &Context, actual: impl Into<TensorView<'a>>, what: &str) {
        let actual = actual.into();
        self.rounded(actual.dtype()).assert_within(ctx, actual, 0.0, what);
    }

    /// Each element must be within `tolerance` of its own size plus the root mean square of all.
    #[track_caller]
    pub fn assert_within<'a>(
        &self,
        ctx: &Context,
        actual: impl Into<TensorView<'a>>,
        tolerance: f64,
        what: &str,
    ) {
        let view = actual.into();
        let (actual, place) = (Array::download(ctx, view), format!("{what}, {view:?}, {ctx:?}"));
        assert_eq!(actual.extents(), self.extents(), "{place}");
        if actual.data == self.data {
            return;
        }
        let rms = (self.data.iter().map(|value| value * value).sum::<f64>() / self.data.len() as f64).sqrt();
        for (at, (actual, expected)) in actual.data.iter().zip(&self.data).enumerate() {
            let close = (actual - expected).abs() <= tolerance * (expected.abs() + rms);
            assert!(close, "{place}: element {at} is {actual}, not {expected}");
        }
    }
}
