//! How a prepared weight lies in memory. All instruction sets read the same bytes.
//!
//! Output features come in panels, and a panel is a run of lines, each with 4 bytes for every feature.
//! [`Panels`](coc_core::quant::Panels) gives the order of floats. Codes, scales and zero points are three arrays, in
//! each of which a panel's part follows the last one's.
//!
//! | Codes | A line holds |
//! |---|---|
//! | int8 | For each feature, 4 steps along K. A byte is its code plus 128 |
//! | int4, for int8 inputs | The same in the low halves of the bytes, and 4 more steps in the high halves. Each is its code plus 8 |
//! | int4, for other inputs | For each feature, the 4 even steps and then the 4 odd ones, so that a shift lines up a pair |
//! | fp8 | For each of 4 steps along K, all features |

use coc_core::quant::{Codes, Format, HostWeight, InputCodes, PANEL, Packed, Packing};
use coc_core::{Float, Result};
use half::{bf16, f16};

use crate::compute::simd::element_size;

/// The bytes in a line of a panel.
pub const PANEL_LINE: usize = 4 * PANEL;
/// A layout's tag is this plus the index of its scales' dtype. A saved program may hold packed bytes with their tag,
/// so each new order needs new tags.
const FIRST_TAG: u32 = 3;
/// Scales take the first of these that holds them all exactly.
const SCALE_DTYPES: [Float; 3] = [Float::BF16, Float::F16, Float::F32];

/// The steps along K in a line.
pub const fn line_depth(codes: Codes) -> usize {
    match codes {
        Codes::Int8 | Codes::Fp8 => 4,
        Codes::Int4 => 8,
    }
}

/// What was added to the codes to make them unsigned.
pub const fn code_offset(codes: Codes) -> u8 {
    match codes {
        Codes::Int8 => 128,
        Codes::Int4 => 8,
        Codes::Fp8 => 0,
    }
}

/// Whether both operands are integers. All other codes are decoded to floats.
pub fn multiplies_integers(format: &Format) -> bool {
    format.codes != Codes::Fp8 && format.input.is_some_and(|input| input.codes == InputCodes::Int8)
}

/// Where the parts of a packed weight lie, in bytes from its start.
#[derive(Clone, Copy)]
pub struct Layout {
    pub scale_dtype: Float,
    panels: usize,
    lines: usize,
    pub groups: usize,
}

impl Layout {
    fn new(format: &Format, (k, n): (usize, usize), scales: usize) -> Self {
        let (panels, lines) = (n.div_ceil(PANEL), k.div_ceil(line_depth(format.codes)));
        Self { scale_dtype: SCALE_DTYPES[scales], panels, lines, groups: format.groups(k) }
    }

    #[inline(always)]
    fn line(&self, panel: usize, line: usize) -> usize {
        (panel * self.lines + line) * PANEL_LINE
    }

    #[inline(always)]
    pub fn scales(&self, panel: usize, group: usize) -> usize {
        self.line(self.panels, 0) + (panel * self.groups + group) * PANEL * element_size(self.scale_dtype)
    }

    /// They are i8, as they were given.
    #[inline(always)]
    pub fn zero_points(&self, panel: usize, group: usize) -> usize {
        self.scales(self.panels, 0) + (panel * self.groups + group) * PANEL
    }
}

/// A weight that [`pack`] wrote, or one in panels of floats, which is one group without scales.
#[derive(Clone, Copy)]
pub struct PackedWeight {
    pub start: *const u8,
    pub layout: Layout,
    pub codes: Option<Codes>,
    pub k: usize,
    /// The steps along K in a line, a power of two, and in a group.
    pub line_depth: usize,
    pub group_size: usize,
    pub has_zero_point: bool,
    pub input_has_zero_point: bool,
}

// SAFETY: it is only an address with extents; whoever dereferences it must justify that.
unsafe impl Sync for PackedWeight {}

impl PackedWeight {
    pub fn of_codes(start: *const u8, packing: &Packing) -> Self {
        let (format, k) = (&packing.format, packing.extents().0);
        Self {
            start,
            layout: Layout::new(format, packing.extents(), (packing.layout - FIRST_TAG) as usize),
            codes: Some(format.codes),
            k,
            line_depth: line_depth(format.codes),
            group_size: format.group_size(k),
            has_zero_point: format.has_zero_point,
            input_has_zero_point: format.input.is_some_and(|input| input.has_zero_point),
        }
    }

    /// The address of a line, which need not exist.
    #[inline(always)]
    pub fn line(&self, panel: usize, line: usize) -> *const u8 {
        self.start.wrapping_add(self.layout.line(panel, line))
    }

    pub fn of_floats(start: *const u8, dtype: Float, (k, n): (usize, usize)) -> Self {
        let line_depth = 4 / element_size(dtype);
        let layout = Layout { scale_dtype: dtype, panels: n / PANEL, lines: k / line_depth, groups: 1 };
        let (has_zero_point, input_has_zero_point) = (false, false);
        Self {
            start,
            layout,
            codes: None,
            k,
            line_depth,
            group_size: k,
            has_zero_point,
            input_has_zero_point,
        }
    }
}

/// Packs `weight` for [`Compute`](crate::Compute).
pub fn pack(weight: &HostWeight) -> Result<Packed> {
    let HostWeight { format, k, n, .. } = *weight;
    let holds_all = |dtype| {
        (0..n).flat_map(|feature| weight.scales(feature)).all(|&scale| narrowed(scale, dtype).is_some())
    };
    let scales = SCALE_DTYPES.into_iter().take_while(|&dtype| !holds_all(dtype)).count();
    let layout = Layout::new(&format, (k, n), scales);
    let end = layout.zero_points(if format.has_zero_point { layout.panels } else { 0 }, 0);
    let mut packed = Packed::zeroed(FIRST_TAG + scales as u32, end)?;
    let (bytes, scale_size) = (&mut packed.bytes[..], element_size(layout.scale_dtype));
    for feature in 0..n {
        let (panel, lane) = (feature / PANEL, feature % PANEL);
        let lines = &mut bytes[layout.line(panel, 0)..layout.line(panel + 1, 0)];
        match (weight.codes(feature), format.codes) {
            (row, Codes::Int8) => pack_codes(row, lines, |steps: [u8; 4], line| {
                line[4 * lane..][..4].copy_from_slice(&unsigned(steps, Codes::Int8))
            }),
            (row, Codes::Int4) if !multiplies_integers(&format) => {
                pack_codes(row, lines, |steps: [u8; 8], line| {
                    let steps = unsigned(steps, Codes::Int4);
                    line[4 * lane..][..4]
                        .copy_from_slice(&[0, 4, 1, 5].map(|step| steps[step] | steps[step + 2] << 4));
                })
            }
            (row, Codes::Int4) => pack_codes(row, lines, |steps: [u8; 8], line| {
                let both = u64::from_le_bytes(unsigned(steps, Codes::Int4));
                line[4 * lane..][..4].copy_from_slice(&(both | both >> 28).to_le_bytes()[..4]);
            }),
            (row, Codes::Fp8) => pack_codes(row, lines, |steps: [u8; 4], line| {
                (0..4).for_each(|step| line[PANEL * step + lane] = steps[step])
            }),
        }
        for (group, &scale) in weight.scales(feature).iter().enumerate() {
            let narrow = narrowed(scale, layout.scale_dtype).unwrap_or_default();
            bytes[layout.scales(panel, group) + lane * scale_size..][..scale_size]
                .copy_from_slice(&narrow[..scale_size]);
        }
        for (group, &zero_point) in weight.zero_points(feature).unwrap_or_default().iter().enumerate() {
            bytes[layout.zero_points(panel, group) + lane] = zero_point as u8;
        }
    }
    Ok(packed)
}

/// The bytes of `scale` as a `dtype`, if that holds it.
fn narrowed(scale: f32, dtype: Float) -> Option<[u8; 4]> {
    let (value, [first, second]) = match dtype {
        Float::BF16 => (bf16::from_f32(scale).to_f32(), bf16::from_f32(scale).to_ne_bytes()),
        Float::F16 => (f16::from_f32(scale).to_f32(), f16::from_f32(scale).to_ne_bytes()),
        Float::F32 => return Some(scale.to_ne_bytes()),
    };
    (value == scale).then_some([first, second, 0, 0])
}

fn unsigned<const DEPTH: usize>(steps: [u8; DEPTH], codes: Codes) -> [u8; DEPTH] {
    steps.map(|code| code.wrapping_add(code_offset(codes)))
}

/// Gives `pack_line` each of a panel's `lines`, with its part of one feature's `row` of codes.
fn pack_codes<const DEPTH: usize>(
    row: &[u8],
    lines: &mut [u8],
    pack_line: impl Fn([u8; DEPTH], &mut [u8; PANEL_LINE]),
) {
    let ((whole, rest), mut last) = (row.as_chunks(), [0; DEPTH]);
    last[..rest.len()].copy_from_slice(rest);
    whole
        .iter()
        .chain([&last])
        .zip(lines.as_chunks_mut().0)
        .for_each(|(&steps, line)| pack_line(steps, line));
}
