//! Copying a weight into the layout that the backend multiplies.

use coc_core::quant::{HostWeight, Packing, zeroed_bytes};
use coc_core::{Matrix, Owner, require};

use super::Context;
use crate::{DType, Device, PreparedWeight, Result, TensorView, Weight, WeightLayout};

impl Context {
    /// An owned, immutable copy of `weight` on this context's device, for [`Linear::prepared`](crate::Linear::prepared).
    /// A quantised weight can be used only in this way.
    ///
    /// It is not collective. It waits for the device, so the caller's tensors may be freed when it returns.
    ///
    /// ```
    /// # use coc_ops::{Linear, TensorView, TensorViewMut, Weight, mock::MockDomains};
    /// # MockDomains::new(1).run(|ctx| {
    /// let (codes, scales) = ([1_i8, 2, 3, 4], [1.0_f32, 0.5]);
    /// let weight = Weight::nk(TensorView::new(&codes, &[2, 2])?).scale(TensorView::new(&scales, &[2])?);
    /// let weight = ctx.prepare(weight)?;
    ///
    /// let mut output = [0.0_f32; 2];
    /// let input = TensorView::new(&[1.0_f32, 1.0], &[1, 2])?;
    /// ctx.pure_matmul(input, &Linear::prepared(&weight), TensorViewMut::new(&mut output, &[1, 2])?)?;
    /// assert_eq!(output, [3.0, 3.5]);
    /// # Ok::<(), coc_ops::Error>(())
    /// # })?.into_iter().collect::<Result<(), _>>()?;
    /// # Ok::<(), coc_ops::Error>(())
    /// ```
    pub fn prepare(&self, weight: Weight) -> Result<PreparedWeight> {
        self.prepare_weight(&weight).map_err(|error| self.with_op_and_rank("prepare", error))
    }

    fn prepare_weight(&self, weight: &Weight) -> Result<PreparedWeight> {
        // SAFETY: the caller of `on_stream` promised that the stream stays valid while this handle is used.
        let is_capturing = |stream| unsafe { self.shared.backend.is_capturing(stream) };
        // A captured copy would not run, and so leave a weight of zeros.
        require!(
            !self.stream.map_or(Ok(false), is_capturing)?,
            "cannot prepare a weight during graph capture"
        )?;
        let Some(format) = weight.format()? else { return self.prepare_floats(weight) };
        let host = HostWeight::read(weight, format, |view| self.download(view))?;
        let (packing, parts) = Packing::of(weight, host, |host| self.shared.backend.pack(host))?;
        let (memory, whole) = self.allocate(DType::U8, 1, packing.bytes)?;
        let mut filled = 0;
        for mut part in parts {
            let from = Matrix::packed(part.as_mut_ptr(), DType::U8, 1, part.len());
            // SAFETY: the matrix covers the vector, which outlives a copy from the host.
            let from = unsafe { TensorView::from_matrix(from, Device::Cpu, None) };
            self.fill(&memory, whole.slice_cols(filled..filled + part.len()), from)?;
            filled += part.len();
        }
        // SAFETY: the memory is new, and holds what this device's backend packed.
        Ok(unsafe { PreparedWeight::new(memory, whole, self.device(), WeightLayout::Nk, Some(packing)) })
    }

    /// Every backend's float GEMM reads either layout, so the copy keeps the caller's.
    fn prepare_floats(&self, weight: &Weight) -> Result<PreparedWeight> {
        let values = weight.values();
        let (memory, whole) = self.allocate(values.dtype(), values.rows(), values.cols())?;
        self.fill(&memory, whole, values)?;
        self.shared.lock().and_then(|_guard| self.shared.drain())?;
        // SAFETY: the memory is new, and the copy into it has ended.
        Ok(unsafe { PreparedWeight::new(memory, whole, self.device(), weight.layout(), None) })
    }

    fn allocate(&self, dtype: DType, rows: usize, cols: usize) -> Result<(Owner, Matrix)> {
        let _guard = self.shared.lock()?;
        let memory = self.shared.backend.allocate((rows * cols).saturating_mul(dtype.size()))?;
        let matrix = Matrix::packed(memory.ptr(), dtype, rows, cols);
        Ok((memory, matrix))
    }

    /// Copies `from` to a `part` of `memory` that nothing else uses yet.
    fn fill(&self, memory: &Owner, part: Matrix, from: TensorView) -> Result<()> {
        // SAFETY: each caller cuts the part out of what `allocate` gave.
        self.copy_views(from, unsafe { TensorView::from_matrix(part, self.device(), Some(memory)) })
    }

    /// The packed elements of a tensor on the host or on this context's device.
    fn download(&self, view: TensorView) -> Result<Vec<u8>> {
        let (from, mut bytes) = (view.matrix(), zeroed_bytes(view.matrix().bytes())?);
        let as_bytes = Matrix {
            dtype: DType::U8,
            cols: from.row_bytes(),
            pitch: from.pitch * from.dtype.size(),
            ..from
        };
        let to = Matrix::packed(bytes.as_mut_ptr(), DType::U8, from.rows, from.row_bytes());
        if view.device() == Device::Cpu {
            for (row, target) in bytes.chunks_exact_mut(to.cols.max(1)).enumerate() {
                // SAFETY: these are the bytes of a row of the view, which is borrowed.
                target.copy_from_slice(unsafe {
                    std::slice::from_raw_parts(from.offset(row * from.pitch).ptr, to.cols)
                });
            }
        } else {
            // SAFETY: one view has the bytes of the caller's, and the other the vector, which outlives a copy to the host.
            let [from, to] = unsafe {
                [
                    TensorView::from_matrix(as_bytes, view.device(), view.owner()),
                    TensorView::from_matrix(to, Device::Cpu, None),
                ]
            };
            self.copy_views(from, to)?;
        }
        Ok(bytes)
    }
}
