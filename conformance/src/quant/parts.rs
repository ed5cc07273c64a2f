//! What `prepare` is told beside the codes.

use coc_ops::InputQuant;

use crate::HostTensor;

/// The arguments of `prepare` that are not tensors. All ranks have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QuantOptions {
    /// The output and input features that share a scale.
    pub block: Option<(usize, usize)>,
    /// 4 for int4 codes.
    pub bits: Option<u32>,
    /// The codes to which the input is rounded.
    pub input_quant: Option<InputQuant>,
}

/// The tensors that go with one rank's codes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QuantTensors {
    /// One scale, or one for each output feature or block.
    pub weight_scale: Option<HostTensor>,
    /// The same for the zero points, in i8.
    pub weight_zero_point: Option<HostTensor>,
    /// The one scale of a static input.
    pub input_scale: Option<HostTensor>,
    /// Its one zero point, in i8.
    pub input_zero_point: Option<HostTensor>,
}

impl QuantTensors {
    /// Each tensor with what a file calls it, after `rank{r}.`.
    pub fn named(&self) -> [(&'static str, Option<&HostTensor>); 4] {
        let Self { weight_scale, weight_zero_point, input_scale, input_zero_point } = self;
        [
            ("weight_scale", weight_scale.as_ref()),
            ("weight_zero_point", weight_zero_point.as_ref()),
            ("input_scale", input_scale.as_ref()),
            ("input_zero_point", input_zero_point.as_ref()),
        ]
    }
}
