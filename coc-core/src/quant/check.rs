//! The one place where a weight's description is checked. Its values are checked as they are read.

use std::num::NonZeroU32;

use super::{Codes, Format, InputFormat, InputQuant, Weight};
use crate::limits::MAX_EXTENT;
use crate::{DType, Error, Result, TensorView, name_all, require};

impl Weight<'_> {
    /// The format of a quantised weight, or `None` for floats. It reads no element.
    #[doc(hidden)]
    pub fn format(&self) -> Result<Option<Format>> {
        let Some(codes) = self.codes()? else { return self.check_plain().map(|()| None) };
        let scale = self.scale.ok_or_else(|| Error::invalid(format!("an {codes} weight needs a scale")))?;
        require!(
            scale.dtype().float().is_ok() || [DType::F64, DType::F8E4M3].contains(&scale.dtype()),
            "the scale is {}, but must be a float",
            scale.dtype()
        )?;
        let mut block = self.block_of("scale", scale)?;
        if let Some(zero_point) = self.zero_point {
            require!(codes != Codes::Fp8, "an fp8 weight has no zero point")?;
            let dtype = zero_point.dtype();
            require!(dtype == DType::I8, "the zero point is {dtype}, but must be i8")?;
            block[0] = block[0].or(self.block_of("zero point", zero_point)?[0]);
        }
        let ([block_rows, group], has_zero_point) = (block, self.zero_point.is_some());
        Ok(Some(Format { codes, block_rows, group, has_zero_point, input: self.input_format()? }))
    }

    fn codes(&self) -> Result<Option<Codes>> {
        match (self.values.dtype(), self.bits) {
            (dtype, _) if dtype.float().is_ok() => Ok(None),
            (DType::I8, None | Some(8)) => Ok(Some(Codes::Int8)),
            (DType::I8, Some(4)) => Ok(Some(Codes::Int4)),
            (DType::I8, Some(bits)) => Err(Error::invalid(format!("bits must be 4 or 8, but is {bits}"))),
            (DType::F8E4M3, None | Some(8)) => Ok(Some(Codes::Fp8)),
            (DType::F8E4M3, Some(bits)) => Err(Error::invalid(format!("fp8 codes have 8 bits, not {bits}"))),
            (dtype, _) => Err(Error::invalid(format!(
                "the weight is {dtype}, but must be f16, bf16 or f32, or codes in i8 or f8_e4m3. \
                 int4 codes are given one to an i8, with bits 4"
            ))),
        }
    }

    fn check_plain(&self) -> Result<()> {
        let Self {
            values,
            layout: _,
            scale,
            zero_point,
            block,
            bits,
            input_quant,
            input_scale,
            input_zero_point,
        } = self;
        let arguments = [
            ("scale", scale.is_some()),
            ("zero_point", zero_point.is_some()),
            ("block", block.is_some()),
            ("bits", bits.is_some()),
            ("input_quant", input_quant.is_some()),
            ("input_scale", input_scale.is_some()),
            ("input_zero_point", input_zero_point.is_some()),
        ];
        let given = Vec::from_iter(arguments.iter().filter(|(_, is_given)| *is_given).map(|(name, _)| name));
        require!(
            given.is_empty(),
            "the weight is {}, so it takes no {}: prepare does not quantise a weight, but takes its i8 or f8_e4m3 codes",
            values.dtype(),
            name_all(&given, "or")
        )
    }

    /// The output and input features that share an entry of `table`, where that is not all.
    fn block_of(&self, name: &str, table: TensorView) -> Result<[Option<NonZeroU32>; 2]> {
        let (k, n) = self.layout.k_and_n(&self.values);
        let shape = [table.rows(), table.cols()];
        let fits = |due: [usize; 2]| shape == due || (table.is_flat() && due == [table.cols(), 1]);
        let extents = format!("K = {k} and N = {n} from the {} weight", self.layout);
        let Some((block_n, block_k)) = self.block else {
            let is_per_channel = fits([n, 1]);
            require!(
                is_per_channel || shape == [1, 1],
                "the {name} is {shape:?}, but without a block it must be a scalar, [{n}] or [{n}, 1] ({extents})"
            )?;
            return Ok([is_per_channel.then_some(NonZeroU32::MIN), None]);
        };
        let block = [block_n, block_k];
        require!(
            block.iter().all(|extent| (1..=MAX_EXTENT).contains(extent)),
            "the block is {block:?}, but its extents must be from 1 to {MAX_EXTENT}"
        )?;
        let due = [n.div_ceil(block_n), k.div_ceil(block_k)];
        require!(
            fits(due),
            "the {name} is {shape:?}, but must be {due:?} for blocks of {block:?} ({extents})"
        )?;
        Ok(block.map(|extent| NonZeroU32::new(extent as u32)))
    }

    fn input_format(&self) -> Result<Option<InputFormat>> {
        let (is_static, has_zero_point) = (self.input_scale.is_some(), self.input_zero_point.is_some());
        require!(is_static || !has_zero_point, "an input_zero_point needs an input_scale")?;
        let Some(input_quant) = self.input_quant else {
            return require!(!is_static, "an input_scale needs input_quant").map(|()| None);
        };
        require!(input_quant == InputQuant::Int8 || !has_zero_point, "an fp8 input has no zero point")?;
        if let Some(scale) = self.input_scale {
            require!(
                scale.is_finite() && scale > 0.0,
                "input_scale must be finite and positive, but is {scale}"
            )?;
        }
        Ok(Some(InputFormat { codes: input_quant.exhaustive(), is_static, has_zero_point }))
    }
}
