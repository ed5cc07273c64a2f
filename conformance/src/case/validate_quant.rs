//! Checks that `prepare` takes each rank's weight. Errors name tensors as a case file does.

use coc_core::quant::{Format, Packing};
use coc_core::require;
use coc_ops::{Error, Result};

use super::Case;
use crate::HostTensor;
use crate::quant::QuantWeight;

impl Case {
    /// The rank has the scales and zero points that its peers have, and they suit its weight.
    pub(super) fn validate_quant(&self, rank: usize) -> Result<()> {
        let own = &self.ranks[rank];
        let has_scale = own.quant.weight_scale.is_some();
        let dtype = own.weight().dtype();
        require!(
            has_scale || !self.is_quantised(),
            "rank{rank}.weight has dtype {dtype}, but the tensor rank{rank}.weight_scale is missing"
        )?;
        for ((name, tensor), (_, first)) in own.quant.named().into_iter().zip(self.ranks[0].quant.named()) {
            let (with, without) = if tensor.is_some() { (rank, 0) } else { (0, rank) };
            require!(
                tensor.is_some() == first.is_some(),
                "the ranks disagree: there is a rank{with}.{name}, but no rank{without}.{name}"
            )?;
            let Some(tensor) = tensor else { continue };
            let (name, shape) = (format!("rank{rank}.{name}"), tensor.shape());
            tensor.view().map_err(|error| error.context(&name))?;
            let fits = !name.contains("input") || tensor.count() == 1;
            require!(fits, "{name} has shape {shape:?}, but must be one value for the whole input")?;
            require_all(&name, tensor, f64::is_finite, "finite in f32")?;
        }
        self.format(rank)?;
        let name = format!("rank{rank}.weight");
        match self.quant.bits {
            Some(4) => require_all(&name, own.weight(), |code| (-8.0..8.0).contains(&code), "from -8 to 7"),
            _ if self.is_quantised() => require_all(&name, own.weight(), f64::is_finite, "a number"),
            _ => Ok(()),
        }
    }

    fn format(&self, rank: usize) -> Result<Option<Format>> {
        let (own, layout, options) = (&self.ranks[rank], self.layout, self.quant);
        // A float weight goes this way too, to be told that it takes no scale.
        let weight = QuantWeight { codes: own.weight(), layout, options, tensors: &own.quant };
        let format = weight.describe(own.weight().view()?)?.format();
        format.map_err(|error| error.context(format_args!("rank{rank}.weight")))
    }

    /// What the rank's prepared weight would tell a call, but for its bytes.
    pub(super) fn packing(&self, rank: usize) -> Result<Option<Packing>> {
        let (_, k, n) = self.extents(rank);
        Ok(self.format(rank)?.map(|format| Packing { format, k: k as u32, n: n as u32, layout: 0, bytes: 0 }))
    }
}

fn require_all(name: &str, tensor: &HostTensor, is_right: impl Fn(f64) -> bool, due: &str) -> Result<()> {
    let Some(index) = tensor.iter().position(|value| !is_right(value)) else { return Ok(()) };
    let (value, at) = (tensor.at(index), [index / tensor.extents().1, index % tensor.extents().1]);
    Err(Error::invalid(format!("{name} has {value} at {at:?}, but each value must be {due}")))
}
