//! Finds a quantised linear's tensors, and checks them against its scheme.

use coc_core::quant::Codes;
use coc_core::require;
use safetensors::Dtype;

use super::scheme::{InputScale, Lowered, Scheme, Storage};
use super::table::{Layout, Table, Words};
use crate::layers::checkpoint::module::Module;
use crate::layers::checkpoint::read::Source;
use crate::{Error, Result};

const FLOATS: &[Dtype] = &[Dtype::F16, Dtype::BF16, Dtype::F32];

#[derive(Clone)]
pub(in crate::layers::checkpoint) struct Tensors<'a> {
    /// `[N, K]`.
    pub shape: [usize; 2],
    pub(super) scheme: Scheme,
    pub(super) codes: Table<'a>,
    pub(super) scales: Table<'a>,
    /// A symmetric scheme may have them stored too. They must then all be 0.
    pub(super) zero_points: Option<Table<'a>>,
    pub(super) input_scale: Option<f32>,
    pub(super) input_zero_point: Option<i8>,
}

impl<'a> Tensors<'a> {
    /// Takes from `module` what `scheme` calls for. Of the values, it reads only those that all shards share.
    pub fn take(module: &mut Module<'a>, scheme: Scheme) -> Result<Self> {
        let Scheme { storage, block, has_zero_point, .. } = scheme;
        let bits = if scheme.codes == Codes::Int4 { 4 } else { 8 };
        let transposed = matches!(storage, Storage::Gptq(_) | Storage::Awq);
        let packed = |axis, lowered| Layout {
            transposed,
            words: Some(Words { axis, bits, is_awq: storage == Storage::Awq, lowered }),
        };
        let byte = if scheme.codes == Codes::Fp8 { Dtype::F8_E4M3 } else { Dtype::I8 };
        let (codes, shape, dtype, layout) = match storage {
            Storage::Bytes => {
                let codes = module.take(&["weight"])?;
                (codes.clone(), codes.extents()?, byte, Layout::default())
            }
            Storage::Packed => {
                let codes = module.take(&["weight_packed"])?;
                (codes, stated_shape(module.take(&["weight_shape"])?)?, Dtype::I32, packed(1, Lowered::No))
            }
            Storage::Gptq(_) | Storage::Awq => {
                let codes = module.take(&["qweight"])?;
                let ([k, n], axis) = (codes.extents()?, usize::from(storage != Storage::Awq));
                let mut shape = [n, k];
                shape[axis] = shape[axis].saturating_mul(32 / bits);
                (codes, shape, Dtype::I32, packed(axis, Lowered::No))
            }
        };
        let codes = Table::new(codes, &[dtype], shape, layout)?;

        let blocks = [0, 1].map(|axis| block[axis].map_or(1, |size| shape[axis].div_ceil(size)));
        // `weight_scale_inv` multiplies too, despite its name.
        let (scales, zero_points) = match transposed {
            true => (&["scales"][..], &["qzeros"]),
            false => (&["weight_scale", "weight_scale_inv"][..], &["weight_zero_point"]),
        };
        let scales = Table::new(module.take(scales)?, FLOATS, blocks, Layout { transposed, words: None })?;
        let zero_points = module.take_if(has_zero_point, zero_points)?.map(|source| match storage {
            Storage::Gptq(lowered) => Table::new(source, &[Dtype::I32], blocks, packed(0, lowered)),
            Storage::Bytes => Table::new(source, &[byte], blocks, Layout::default()),
            // compressed-tensors packs only those of channels and groups, and its early versions none.
            Storage::Packed if source.info.dtype == byte => {
                Table::new(source, &[byte], blocks, Layout::default())
            }
            Storage::Packed | Storage::Awq => {
                Table::new(source, &[Dtype::I32], blocks, packed(0, Lowered::No))
            }
        });
        let zero_points = zero_points.transpose()?;
        check_group_index(module, scheme, shape[1])?;
        let (input_scale, input_zero_point) = static_input(module, scheme)?;
        Ok(Self { shape, scheme, codes, scales, zero_points, input_scale, input_zero_point })
    }
}

fn stated_shape(source: Source) -> Result<[usize; 2]> {
    let extents = source.read_integers(2)?;
    require!(extents.iter().all(|&extent| extent >= 0), "{source:?} holds {extents:?}")?;
    Ok([extents[0] as usize, extents[1] as usize])
}

/// A `g_idx` gives each column's group. It must not reorder them.
fn check_group_index(module: &mut Module, scheme: Scheme, k: usize) -> Result<()> {
    let refuse = |why: String| Err(Error::unsupported(format!("activation order is not supported: {why}")));
    let Some(source) = module.take_if(false, &["g_idx", "weight_g_idx"])? else {
        return match scheme.needs_group_index {
            true => refuse("the config has desc_act or actorder, and there is no g_idx".to_owned()),
            false => Ok(()),
        };
    };
    let (groups, size) = (source.read_integers(k)?, scheme.block[1].unwrap_or(k));
    match groups.iter().enumerate().find(|&(column, &group)| group != (column / size) as i64) {
        Some((column, group)) => refuse(format!("{source:?} puts column {column} in group {group}")),
        None => Ok(()),
    }
}

fn static_input(module: &mut Module, scheme: Scheme) -> Result<(Option<f32>, Option<i8>)> {
    let Some(InputScale::Static { has_zero_point }) = scheme.input.map(|input| input.scale) else {
        return Ok((None, None));
    };
    let scale =
        Table::new(module.take(&["input_scale", "activation_scale"])?, FLOATS, [1, 1], Layout::default())?;
    let scale = Some(scale.read_floats([0..1, 0..1])?[0]);
    let Some(source) = module.take_if(has_zero_point, &["input_zero_point"])? else {
        return Ok((scale, None));
    };
    match source.read_integers(1)?[0] {
        0 if !has_zero_point => Ok((scale, None)),
        zero @ -128..=127 if has_zero_point && source.info.dtype != Dtype::F8_E4M3 => {
            Ok((scale, Some(zero as i8)))
        }
        zero => {
            Err(Error::invalid(format!("{source:?} holds {zero}, which contradicts the quantisation config")))
        }
    }
}
