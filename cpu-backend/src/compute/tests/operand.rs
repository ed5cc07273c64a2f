//! Test operands: NaN in every gap, and a page that faults right after the last element.

use coc_core::{DType, Float, Matrix};
use fastrand::Rng;
use half::{bf16, f16};

/// A multiple of every page size in use.
const GUARD: usize = 1 << 16;
/// Every dtype reads this byte, repeated, as NaN.
const POISON: u8 = 0xff;

/// `count` matrices, `stride` elements apart.
pub struct Operand {
    pub matrix: Matrix,
    pub count: usize,
    pub stride: usize,
    mapping: *mut u8,
    usable: usize,
}

impl Operand {
    /// Poisoned, with a random pitch. Its matrices follow each other or interleave.
    pub fn new(rng: &mut Rng, dtype: DType, count: usize, rows: usize, cols: usize) -> Self {
        let gap = if rng.bool() { 0 } else { rng.usize(..20) };
        let interleaved = rng.bool();
        let pitch = if interleaved { count.max(1) * cols + gap } else { cols + gap };
        let stride = if interleaved { cols } else { rows * pitch + gap };
        Self::poisoned(Matrix { ptr: std::ptr::null_mut(), dtype, rows, cols, pitch }, count, stride)
    }

    pub fn poisoned(shape: Matrix, count: usize, stride: usize) -> Self {
        let operand = Self::untouched(shape, count, stride);
        let bytes = operand.bytes().len();
        // SAFETY: these bytes are mapped.
        unsafe { operand.matrix.ptr.write_bytes(POISON, bytes) };
        operand
    }

    /// Zeros that take no memory until they are written.
    pub fn untouched(shape: Matrix, count: usize, stride: usize) -> Self {
        let last = count.saturating_sub(1) * stride + shape.rows.saturating_sub(1) * shape.pitch;
        let bytes = (last + shape.cols) * shape.dtype.size();
        let usable = bytes.max(1).next_multiple_of(GUARD);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a fresh mapping, of which all but the end is opened.
        let mapping = unsafe {
            let mapping = libc::mmap(std::ptr::null_mut(), usable + GUARD, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            assert_eq!(libc::mprotect(mapping, usable, libc::PROT_READ | libc::PROT_WRITE), 0);
            mapping.cast::<u8>()
        };
        Self {
            matrix: Matrix { ptr: mapping.wrapping_add(usable - bytes), ..shape },
            count,
            stride,
            mapping,
            usable,
        }
    }

    /// The addresses of all elements: by matrix, then row, then column.
    fn elements(&self) -> impl Iterator<Item = *mut u8> {
        let rows = (0..self.count).flat_map(move |index| {
            (0..self.matrix.rows)
                .map(move |row| self.matrix.offset(row * self.matrix.pitch + index * self.stride).ptr)
        });
        let size = self.matrix.dtype.size();
        rows.flat_map(move |row| (0..self.matrix.cols).map(move |col| row.wrapping_add(col * size)))
    }

    pub fn filled(self, mut value: impl FnMut() -> f32) -> Self {
        for element in self.elements() {
            // SAFETY: every element is mapped and aligned.
            unsafe {
                match self.matrix.dtype.float().unwrap() {
                    Float::F16 => *element.cast() = f16::from_f32(value()),
                    Float::BF16 => *element.cast() = bf16::from_f32(value()),
                    Float::F32 => *element.cast() = value(),
                }
            }
        }
        self
    }

    pub fn holding(self, values: &[f32]) -> Self {
        let mut values = values.iter().cycle();
        self.filled(|| *values.next().unwrap())
    }

    pub fn values(&self) -> Vec<f64> {
        // SAFETY: every element is mapped and aligned.
        let read = |element: *mut u8| unsafe {
            match self.matrix.dtype.float().unwrap() {
                Float::F16 => element.cast::<f16>().read().to_f64(),
                Float::BF16 => element.cast::<bf16>().read().to_f64(),
                Float::F32 => f64::from(element.cast::<f32>().read()),
            }
        };
        self.elements().map(read).collect()
    }

    pub fn with_random_bits(self, rng: &mut Rng) -> Self {
        for element in self.elements() {
            // SAFETY: every element is mapped.
            rng.fill(unsafe { std::slice::from_raw_parts_mut(element, self.matrix.dtype.size()) });
        }
        self
    }

    /// The bytes of all elements.
    pub fn bits(&self) -> Vec<u8> {
        // SAFETY: every element is mapped, and no kernel is running.
        let read =
            |element: *mut u8| unsafe { std::slice::from_raw_parts(element, self.matrix.dtype.size()) };
        self.elements().flat_map(read).copied().collect()
    }

    fn bytes(&self) -> &[u8] {
        let len = self.mapping.addr() + self.usable - self.matrix.ptr.addr();
        // SAFETY: these bytes are mapped, and no kernel is running.
        unsafe { std::slice::from_raw_parts(self.matrix.ptr, len) }
    }

    /// The values of an output, after checking that nothing around them was written.
    pub fn into_result(self) -> Vec<f64> {
        let values = self.values();
        self.assert_untouched_around();
        values
    }

    pub fn assert_untouched_around(self) {
        // SAFETY: every element is mapped, as is all that comes before the first.
        let before = unsafe {
            self.elements().for_each(|element| element.write_bytes(POISON, self.matrix.dtype.size()));
            std::slice::from_raw_parts(self.mapping, self.matrix.ptr.addr() - self.mapping.addr())
        };
        assert!(self.bytes().iter().all(|&byte| byte == POISON), "a gap was written");
        assert!(before.iter().rev().take(256).all(|&byte| byte == 0), "memory before the output was written");
    }
}

impl Drop for Operand {
    fn drop(&mut self) {
        // SAFETY: mapped in `untouched`.
        unsafe { libc::munmap(self.mapping.cast(), self.usable + GUARD) };
    }
}
