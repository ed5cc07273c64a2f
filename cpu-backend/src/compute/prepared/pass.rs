//! The cutting of K into passes that fit scratch, and of each pass into segments that have one scale.

use std::mem::MaybeUninit;

use super::layout::PackedWeight;

/// A full pass has this many groups of 32.
pub const MAX_SEGMENTS: usize = 128;

/// The part of a group that lies in a pass.
///
/// It takes whole lines of the weight. Where a line has steps of another group, or past K, the input is padded with
/// zeros. So the kernels need no special case for any group size.
#[derive(Clone, Copy)]
pub struct Segment {
    pub group: usize,
    /// Its steps along K.
    pub k: usize,
    pub depth: usize,
    pub first_line: usize,
    pub lines: usize,
}

/// Room for a pass's segments.
pub type Segments = [MaybeUninit<Segment>; MAX_SEGMENTS];

/// The segments from step `k` on whose lines hold at most `max_depth` steps. There is none if `k` is the end.
pub fn pass_from<'a>(
    weight: &PackedWeight,
    mut k: usize,
    max_depth: usize,
    room: &'a mut Segments,
) -> &'a [Segment] {
    let (group_size, per_line) = (weight.group_size, weight.line_depth);
    let (mut group, mut lines_left, mut count) = (k / group_size, max_depth / per_line, 0);
    // The compiler cannot tell that this is a power of two.
    let line_of = |k: usize| k >> per_line.trailing_zeros();
    while k < weight.k && lines_left > 0 && count < MAX_SEGMENTS {
        let first_line = line_of(k);
        let end = weight.k.min((group + 1) * group_size).min((first_line + lines_left) * per_line);
        let lines = line_of(end - 1) + 1 - first_line;
        room[count].write(Segment { group, k, depth: end - k, first_line, lines });
        (k, group, lines_left, count) = (end, group + 1, lines_left - lines, count + 1);
    }
    // SAFETY: the first `count` were written.
    unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), count) }
}
