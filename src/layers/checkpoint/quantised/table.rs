//! A stored matrix of codes, zero points or scales, read as `[output features, input features]`.

use std::ops::Range;

use coc_core::quant::zeroed_bytes;
use coc_core::{name_all, require};
use safetensors::Dtype;

use super::scheme::Lowered;
use crate::Result;
use crate::layers::checkpoint::read::Source;
use crate::layers::part::Part;

/// Unpacking this many columns at a time keeps a transposed table's words in cache.
const TILE: usize = 256;
/// AWQ's word holds the columns 0, 2, 4, 6, 1, 3, 5, 7, from its lowest bits up. This is each column's place.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

#[derive(Clone, Copy, Default)]
pub(super) struct Layout {
    /// Whether the output features are the stored columns.
    pub transposed: bool,
    pub words: Option<Words>,
}

/// Integers in 32-bit words, from the lowest bits up. Each is stored as its value plus half of its range.
#[derive(Clone, Copy)]
pub(super) struct Words {
    /// 0 if a word holds several output features, and 1 for input features.
    pub axis: usize,
    pub bits: usize,
    pub is_awq: bool,
    pub lowered: Lowered,
}

#[derive(Clone)]
pub(super) struct Table<'a> {
    pub source: Source<'a>,
    layout: Layout,
}

impl Layout {
    fn per_word(self, axis: usize) -> usize {
        self.words.filter(|words| words.axis == axis).map_or(1, |words| 32 / words.bits)
    }

    /// Turns a pair for the two axes into one for the stored dimensions, or back.
    fn stored<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        if self.transposed { [second, first] } else { [first, second] }
    }
}

impl<'a> Table<'a> {
    /// Checks that `source` holds a table of `shape` in one of `dtypes`. A column may be flat, and one entry a scalar.
    pub fn new(mut source: Source<'a>, dtypes: &[Dtype], shape: [usize; 2], layout: Layout) -> Result<Self> {
        let due = layout.stored([0, 1].map(|axis| shape[axis].div_ceil(layout.per_word(axis))));
        let own = &source.part.shape[..];
        let fits = own == due || (due[1] == 1 && own == [due[0]]) || (due == [1, 1] && own.is_empty());
        require!(
            fits && dtypes.contains(&source.info.dtype),
            "{source:?} contradicts the quantisation config, which implies {} {due:?}",
            name_all(dtypes, "or")
        )?;
        source.part = Part::whole(&due);
        Ok(Self { source, layout })
    }

    /// Fills `codes` with the bytes of the entries in `ranges`: fp8, or two's complement.
    pub fn read_codes(&self, ranges: [Range<usize>; 2], codes: &mut [u8]) -> Result<()> {
        let source = self.narrowed(&ranges);
        let Some(Words { bits, is_awq, lowered, .. }) = self.layout.words else {
            return source.read_bytes(codes);
        };
        let mut bytes = zeroed_bytes(4 * source.part.shape.iter().product::<usize>())?;
        source.read_bytes(&mut bytes)?;
        let (words, mask) = (bytes.as_chunks_mut::<4>().0, (1 << bits) - 1);
        if lowered != Lowered::No {
            for bytes in &mut *words {
                let word = u32::from_le_bytes(*bytes);
                require!(
                    lowered == Lowered::ByWord
                        || (0..32).step_by(bits).all(|shift| word >> shift & mask != mask),
                    "{:?} holds {mask}, a zero point that overflowed in GPTQ's first format: kernels read it as \
                     0 or as {}",
                    self.source,
                    mask + 1
                )?;
                *bytes = word.wrapping_add(u32::MAX / mask).to_le_bytes();
            }
        }

        // What each row and each column adds to an entry's word and to its shift.
        let strides = self.layout.stored([source.part.shape[1], 1]);
        let [rows, cols] = [0, 1].map(|axis| {
            let (per_word, range) = (self.layout.per_word(axis), &ranges[axis]);
            let place = |at: usize| if is_awq { AWQ_PLACES[at % per_word] } else { at % per_word };
            let word = |at: usize| (at / per_word - range.start / per_word) * strides[axis];
            Vec::from_iter(range.clone().map(|at| (word(at), place(at) * bits)))
        });
        for (tile, tile_cols) in cols.chunks(TILE).enumerate() {
            for (row, &(row_word, row_shift)) in codes.chunks_exact_mut(cols.len()).zip(&rows) {
                for (code, &(word, shift)) in row[tile * TILE..].iter_mut().zip(tile_cols) {
                    let stored = u32::from_le_bytes(words[row_word + word]) >> (row_shift + shift) & mask;
                    *code = (stored as u8).wrapping_sub(1 << (bits - 1));
                }
            }
        }
        Ok(())
    }

    /// The floats in `ranges`, by output feature.
    pub fn read_floats(&self, ranges: [Range<usize>; 2]) -> Result<Vec<f32>> {
        let (mut stored, [rows, cols]) = (Vec::new(), ranges.each_ref().map(Range::len));
        self.narrowed(&ranges).read(|floats| {
            stored.extend_from_slice(floats);
            Ok(())
        })?;
        if !self.layout.transposed {
            return Ok(stored);
        }
        Ok((0..rows * cols).map(|at| stored[at % cols * rows + at / cols]).collect())
    }

    /// The stored elements that hold `ranges`.
    fn narrowed(&self, ranges: &[Range<usize>; 2]) -> Source<'a> {
        let mut source = self.source.clone();
        for (dim, axis) in self.layout.stored([0, 1]).into_iter().enumerate() {
            let (per_word, range) = (self.layout.per_word(axis), &ranges[axis]);
            source.part.narrow(dim, range.start / per_word..range.end.div_ceil(per_word));
        }
        source
    }
}
