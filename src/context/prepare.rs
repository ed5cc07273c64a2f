//! Copying a weight into the layout that the backend multiplies.

use coc_core::quant::{HostWeight, Packing, has_tiny_bf16, zeroed_bytes};
use coc_core::{Matrix, Options, Owner, require};

use super::Context;
use crate::{DType, Device, PreparedWeight, Result, Tensor, TensorView, Weight};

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
        let storage = Options { packing: Some(packing), ..Options::NONE };
        // SAFETY: the memory is new, and holds what this device's backend packed.
        Ok(unsafe { PreparedWeight::new(memory, whole, self.device(), storage) })
    }

    /// The vendors' float GEMMs read either layout, so on a device the copy keeps the caller's.
    fn prepare_floats(&self, weight: &Weight) -> Result<PreparedWeight> {
        let values = weight.values();
        let (memory, whole) = self.allocate(values.dtype(), values.rows(), values.cols())?;
        let mut storage = Options { layout: weight.layout(), in_panels: true, ..Options::NONE };
        let is_on_cpu = [self.device(), values.device()] == [Device::Cpu; 2];
        storage.in_panels = storage.panels(&values).filter(|_| is_on_cpu).is_some_and(|panels| {
            // SAFETY: the view is host memory, and the new memory has its extents and is aligned.
            let bits = unsafe {
                panels.pack(values.matrix().ptr, values.pitch(), whole.ptr);
                std::slice::from_raw_parts(whole.ptr.cast(), whole.bytes() / size_of::<u16>())
            };
            // Only the GEMM for plain weights looks out for such values.
            values.dtype() != DType::BF16 || !has_tiny_bf16(bits)
        });
        if !storage.in_panels {
            self.fill(&memory, whole, values)?;
        }
        self.shared.lock().and_then(|_guard| self.shared.drain())?;
        // SAFETY: the memory is new, and the copy into it has ended.
        Ok(unsafe { PreparedWeight::new(memory, whole, self.device(), storage) })
    }

    /// A plain copy of a `weight` that is stored as `options` say, if it lies in panels.
    #[doc(hidden)]
    pub fn out_of_panels(&self, weight: TensorView, options: Options) -> Result<Option<Tensor>> {
        let Some(panels) = options.panels(&weight) else { return Ok(None) };
        require!(
            self.device() == Device::Cpu,
            "the weight is on cpu, but the context is on {}",
            self.device()
        )?;
        let mut plain = self.zeros(weight.dtype(), &[weight.rows(), weight.cols()])?;
        // SAFETY: only host memory lies in panels, and the new tensor has its extents.
        unsafe { panels.unpack(weight.matrix().ptr, plain.view_mut().into_view().matrix().ptr) };
        Ok(Some(plain))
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
