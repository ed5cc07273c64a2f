//! A box within a row-major tensor.

use std::ops::Range;

#[derive(Clone)]
pub(super) struct Part {
    whole: Vec<usize>,
    start: Vec<usize>,
    pub shape: Vec<usize>,
}

impl Part {
    /// All of a tensor whose number of elements fits a `usize`.
    pub fn whole(shape: &[usize]) -> Self {
        Self { whole: shape.to_vec(), start: vec![0; shape.len()], shape: shape.to_vec() }
    }

    pub fn is_whole(&self) -> bool {
        self.shape == self.whole
    }

    /// Keeps `range` of dimension `dim`, which it must have.
    pub fn narrow(&mut self, dim: usize, range: Range<usize>) {
        self.start[dim] += range.start;
        self.shape[dim] = range.len();
    }

    /// Its runs of adjacent elements, in row-major order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let Self { whole, start, shape } = self;
        let last_cut = (0..whole.len()).rfind(|&dim| shape[dim] != whole[dim]).unwrap_or(0);
        let product = |extents: &[usize]| if shape.contains(&0) { 0 } else { extents.iter().product() };
        let length = product(&shape[last_cut..]);
        (0..product(&shape[..last_cut])).map(move |mut run| {
            let (mut first, mut stride) = (0, 1);
            for dim in (0..whole.len()).rev() {
                let extent = if dim < last_cut { shape[dim] } else { 1 };
                first += (start[dim] + run % extent) * stride;
                (run, stride) = (run / extent, stride * whole[dim]);
            }
            first..first + length
        })
    }
}
