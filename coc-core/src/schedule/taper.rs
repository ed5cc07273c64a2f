//! How a pipeline over a vendor's collectives cuts its rows.

use std::ops::Range;

/// The rows of a GEMM's tile.
pub(super) const TILE_ROWS: usize = 128;

/// Equal chunks between a first and a last one of half the size. Nothing hides a pipeline's first and last step, so
/// those should be short, while larger chunks in between suit the GEMM and the links.
#[derive(Clone, Copy)]
pub(super) struct Taper {
    rows: usize,
    first: usize,
    inner: usize,
    inner_count: usize,
}

impl Taper {
    /// Cuts each of `blocks` blocks of `rows` rows into up to `chunks` chunks, which is at least 2, or into more if
    /// one would pass `most` rows.
    pub fn new(rows: usize, blocks: usize, chunks: usize, most: usize) -> Self {
        let even = rows.div_ceil(chunks - 1);
        // All blocks' pieces of a chunk should fill whole tiles, where that changes their size little.
        let grain = TILE_ROWS.div_ceil(blocks).next_power_of_two();
        let grain = if even >= 4 * grain { grain } else { 1 };
        let most = if most >= grain { most / grain * grain } else { most };
        let inner = even.next_multiple_of(grain).min(most);
        let inner_count = (rows - 1) / inner;
        let ends = rows - inner_count * inner;
        let first = ends.div_ceil(2).next_multiple_of(grain).min(ends);
        Self { rows, first, inner, inner_count }
    }

    pub fn count(self) -> usize {
        1 + (self.rows - self.first).div_ceil(self.inner)
    }

    /// The rows of the longest chunk.
    pub fn longest(self) -> usize {
        if self.inner_count > 0 { self.inner } else { self.first }
    }

    /// The rows of a block that belong to `chunk`.
    pub fn of(self, chunk: usize) -> Range<usize> {
        let end = |chunk: usize| self.rows.min(self.first + chunk * self.inner);
        chunk.checked_sub(1).map_or(0, end)..end(chunk)
    }
}

#[cfg(test)]
mod tests {
    use super::Taper;

    #[test]
    fn the_ends_are_half_as_long_and_a_limit_adds_chunks() {
        let lengths = |rows, blocks, chunks, most| {
            let taper = Taper::new(rows, blocks, chunks, most);
            Vec::from_iter((0..taper.count()).map(|chunk| taper.of(chunk).len()))
        };
        assert_eq!(lengths(512, 8, 5, usize::MAX), [64, 128, 128, 128, 64]);
        assert_eq!(lengths(500, 8, 5, usize::MAX), [64, 128, 128, 128, 52]);
        assert_eq!(lengths(4096, 1, 3, usize::MAX), [1024, 2048, 1024]);
        assert_eq!(lengths(4096, 1, 3, 1100), [512, 1024, 1024, 1024, 512]);
        assert_eq!(lengths(7, 2, 2, usize::MAX), [4, 3]);
    }
}
