//! A weight that owns its memory, in the layout that its backend multiplies.

use std::fmt;

use super::{HostWeight, Packed, Packing, Weight};
use crate::{Device, Matrix, Options, Owner, Result, TensorView};

/// An immutable copy of a weight, from `Context::prepare`. [`Linear::prepared`](crate::Linear::prepared) takes it.
///
/// It serves every context on its device. It may be dropped at any time: queued work keeps its memory alive.
/// A clone shares the memory.
#[derive(Clone)]
pub struct PreparedWeight {
    memory: Owner,
    matrix: Matrix,
    device: Device,
    options: Options,
}

impl PreparedWeight {
    /// The input features, K.
    pub fn k(&self) -> usize {
        self.options.k_and_n(&self.view()).0
    }

    /// The output features, N.
    pub fn n(&self) -> usize {
        self.options.k_and_n(&self.view()).1
    }

    /// The memory that it takes, scales included.
    pub fn nbytes(&self) -> usize {
        self.matrix.bytes()
    }

    /// Where it lives.
    pub fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn view(&self) -> TensorView<'_> {
        // SAFETY: `new` requires a matrix within the memory, which the owner keeps alive and nothing writes.
        unsafe { TensorView::from_matrix(self.matrix, self.device, Some(&self.memory)) }
    }

    pub(crate) fn options(&self) -> Options {
        self.options
    }
}

/// For the crates of this workspace; not part of the stable interface.
#[doc(hidden)]
impl PreparedWeight {
    /// # Safety
    ///
    /// `matrix` must lie within `memory` on `device`, and nothing may write it again. With a `packing`, it is one row
    /// of the bytes that `Packing::of` gave for that device's backend. With `in_panels`, it is what `Panels::pack` gave.
    pub unsafe fn new(memory: Owner, matrix: Matrix, device: Device, storage: Options) -> Self {
        Self { memory, matrix, device, options: Options::NONE.with_storage_of(storage) }
    }
}

impl Packing {
    /// The description of `weight`, and its header and the backend's bytes. `pack` never gets an empty weight.
    pub fn of(
        weight: &Weight,
        host: HostWeight,
        pack: impl FnOnce(&HostWeight) -> Result<Packed>,
    ) -> Result<(Self, [Vec<u8>; 2])> {
        let Packed { layout, bytes } =
            if host.k == 0 || host.n == 0 { Packed::zeroed(0, 0) } else { pack(&host) }?;
        // The limits on a view keep both extents within 32 bits.
        let mut packing = Self { format: host.format, k: host.k as u32, n: host.n as u32, layout, bytes: 0 };
        let mut header = vec![0; packing.packed_bytes().start];
        if let Some((place, scale)) = packing.given_bytes().zip(weight.input_scale) {
            let given = [scale, weight.input_zero_point.unwrap_or(0).into()];
            header[place].copy_from_slice(bytemuck::bytes_of(&given));
        }
        packing.bytes = header.len() + bytes.len();
        Ok((packing, [header, bytes]))
    }
}

impl fmt::Debug for PreparedWeight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.options.packing {
            Some(packing) => write!(f, "{}", packing.format),
            None => write!(f, "{} weight", self.matrix.dtype),
        }?;
        write!(f, ", K = {}, N = {}, on {}", self.k(), self.n(), self.device)
    }
}
