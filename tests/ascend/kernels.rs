//! The four local kernels equal the CPU backend's, on random shapes, pitches and options.

use std::sync::Arc;

use coc_core::{
    Activation, Backend, Batch, DType, Direction, Epilogue, Gemm, Kernel, Matrix, Reduction, Settings,
    Softmax, Sum,
};
use coc_cpu_backend::Compute;
use coc_link::ShmLink;
use coc_ops::{bf16, f16};
use fastrand::Rng;

use crate::harness::scene;

/// The 32-bit words of the one buffer that holds all operands of a kernel.
const WORDS: usize = 4096;

/// Lays out operands in a buffer. Their addresses are offsets into it.
struct Arena<'a> {
    rng: &'a mut Rng,
    words: Vec<u32>,
    used: usize,
}

fn element(words: &[u32], dtype: DType, offset: usize) -> f32 {
    let half = (words[offset / 4] >> (8 * (offset % 4))) as u16;
    match dtype {
        DType::F16 => f16::from_bits(half).into(),
        DType::BF16 => bf16::from_bits(half).into(),
        _ => f32::from_bits(words[offset / 4]),
    }
}

impl Arena<'_> {
    /// `count` matrices that follow each other or interleave, and the distance between them.
    fn stack(&mut self, dtype: DType, count: usize, rows: usize, cols: usize) -> (Matrix, usize) {
        let gap = self.rng.usize(..2) * self.rng.usize(..4);
        let (pitch, stride) =
            if self.rng.bool() { (cols + gap, rows * (cols + gap)) } else { (count * cols + gap, cols) };
        let start = self.used.next_multiple_of(if self.rng.bool() { 64 } else { 4 });
        self.used = start + ((count - 1) * stride + rows * pitch) * dtype.size();
        for offset in (start..self.used).step_by(dtype.size()) {
            let value = match self.rng.usize(..400) {
                0 => f32::NAN,
                _ => self.rng.i32(-64..64) as f32 / 32.0,
            };
            let (word, shift) = (&mut self.words[offset / 4], 8 * (offset % 4));
            match dtype {
                DType::F16 => *word |= u32::from(f16::from_f32(value).to_bits()) << shift,
                DType::BF16 => *word |= u32::from(bf16::from_f32(value).to_bits()) << shift,
                _ => *word = value.to_bits(),
            }
        }
        (Matrix { ptr: std::ptr::without_provenance_mut(start), dtype, rows, cols, pitch }, stride)
    }

    fn any_dtype(&mut self) -> DType {
        DType::FLOATS[self.rng.usize(..DType::FLOATS.len())]
    }

    fn matrix(&mut self, rows: usize, cols: usize) -> Matrix {
        let dtype = self.any_dtype();
        self.stack(dtype, 1, rows, cols).0
    }

    fn epilogue(&mut self, cols: usize) -> Epilogue {
        let activation = Activation::ALL[self.rng.usize(..2) * self.rng.usize(..Activation::ALL.len())];
        Epilogue { bias: self.rng.bool().then(|| self.matrix(1, cols)), activation, gated: false }
    }

    fn matmul(&mut self, [m, k, n]: [usize; 3], count: usize) -> Gemm {
        let dtype = [DType::F16, DType::BF16][self.rng.usize(..2)];
        let [a_transposed, b_transposed, wide, accumulate] = [(); 4].map(|()| self.rng.bool());
        let (a, a_stride) =
            if a_transposed { self.stack(dtype, count, k, m) } else { self.stack(dtype, count, m, k) };
        let (b, b_stride) =
            if b_transposed { self.stack(dtype, count, n, k) } else { self.stack(dtype, count, k, n) };
        let (out, out_stride) = self.stack(if wide { DType::F32 } else { dtype }, count, m, n);
        let (accumulate, scale) = (wide && accumulate, [1.0, -0.375][self.rng.usize(..2)]);
        let epilogue = if accumulate { Epilogue::NONE } else { self.epilogue(n) };
        let batch = Batch { count, a_stride, b_stride: b_stride * self.rng.usize(..2), out_stride };
        Gemm { a, a_transposed, b, b_transposed, out, scale, accumulate, epilogue, batch }
    }

    fn kernel(&mut self) -> Kernel {
        let ([m, k, n], count) = ([(); 3].map(|()| self.rng.usize(1..8)), self.rng.usize(1..4));
        let dtype = self.any_dtype();
        match self.rng.usize(..6) {
            0 => Kernel::Copy { from: self.stack(dtype, 1, m, n).0, to: self.stack(dtype, 1, m, n).0 },
            1 => {
                let queries = m.min(n);
                let (scores, out) =
                    (self.stack(DType::F32, 1, count * queries, n).0, self.matrix(count * queries, n));
                Kernel::Softmax(Softmax { scores, out, causal_queries: self.rng.bool().then_some(queries) })
            }
            2 => {
                let ((first, stride), count) = (self.stack(dtype, 5, m, n), self.rng.usize(..=5));
                let out = if count == 1 && self.rng.bool() { first } else { self.matrix(m, n) };
                Kernel::Sum(Sum {
                    first,
                    count,
                    stride,
                    epilogue: self.epilogue(n),
                    residual: None,
                    norm: None,
                    out,
                })
            }
            _ => Kernel::Gemm(self.matmul([m, k, n], count)),
        }
    }
}

fn compare(backend: &dyn Backend, rng: &mut Rng) {
    let mut arena = Arena { rng, words: vec![0; WORDS], used: 0 };
    let (kernel, memory) = (arena.kernel(), backend.allocate(4 * WORDS).unwrap());
    let (mut expected, mut actual) = (arena.words.clone(), arena.words);
    let at =
        |base: *mut u8| kernel.map(|matrix| Matrix { ptr: base.wrapping_add(matrix.ptr.addr()), ..matrix });
    let [host, device] =
        [actual.as_mut_ptr().cast(), memory.ptr()].map(|ptr| Matrix::packed(ptr, DType::F32, 1, WORDS));
    // SAFETY: the arena keeps all operands within the buffer and apart, and the download waits for the kernel.
    unsafe {
        Compute::new(1).unwrap().run(&at(expected.as_mut_ptr().cast())).unwrap();
        backend.transfer(host, device, Direction::Upload, Some(&memory), None).unwrap();
        backend.launch(&at(memory.ptr()), &[Some(&memory)], None).unwrap();
        backend.transfer(device, host, Direction::Download, Some(&memory), None).unwrap();
    }
    // The two may round a last bit differently. Outside the output, that allows no difference that a kernel makes.
    let dtype = kernel.output().dtype;
    let tolerance = match dtype {
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 1e-5,
    };
    for offset in
        (0..4 * WORDS).step_by(dtype.size()).filter(|offset| actual[offset / 4] != expected[offset / 4])
    {
        let [actual, expected] = [&actual, &expected].map(|words| element(words, dtype, offset));
        let close = (actual - expected).abs() <= tolerance * expected.abs() + 1e-6;
        let exact = matches!(kernel, Kernel::Copy { .. });
        assert!(
            !exact && (close || (actual.is_nan() && expected.is_nan())),
            "{actual} for {expected} in {kernel:#?}"
        );
    }
}

fn open() -> Box<dyn Backend> {
    let link = Arc::new(ShmLink::for_threads(1, std::time::Duration::from_secs(60)).unwrap().remove(0));
    let settings = Settings {
        device: None,
        local_rank: 0,
        threads: 1,
        reduction: Reduction::Exact,
        lcoc_domain: None,
        adopt_context: false,
    };
    coc_ascend_backend::open(link, &settings).unwrap()
}

#[test]
fn they_round_once_in_exact_mode_on_both_kinds_of_chip() {
    for chip in ["Ascend910_9391", "Ascend950PR_9599"] {
        scene(chip, 1, &[("COC_STAND_IN_SOC", chip)], |_| {
            let (backend, mut rng) = (open(), Rng::with_seed(1));
            (0..1500).for_each(|_| compare(&*backend, &mut rng));
        });
    }
}

#[test]
fn scales_that_differ_by_less_than_a_millionth_are_told_apart() {
    scene("scales", 1, &[], |_| {
        let (backend, mut one, mut product) = (open(), f16::ONE, 0.0_f32);
        let memory = backend.allocate(512).unwrap();
        let element = |ptr, dtype| Matrix::packed(ptr, dtype, 1, 1);
        let (a, out) =
            (element(memory.ptr(), DType::F16), element(memory.ptr().wrapping_add(256), DType::F32));
        let (given, taken) =
            (element((&raw mut one).cast(), DType::F16), element((&raw mut product).cast(), DType::F32));
        for scale in [1e-7, 5e-7] {
            // SAFETY: each matrix is one element of its dtype, and the download waits for the kernel.
            unsafe {
                backend.transfer(given, a, Direction::Upload, Some(&memory), None).unwrap();
                let matmul = Gemm { scale, ..Gemm::new(a, a, false, out) };
                backend.launch(&Kernel::Gemm(matmul), &[Some(&memory)], None).unwrap();
                backend.transfer(out, taken, Direction::Download, Some(&memory), None).unwrap();
                assert_eq!(taken.ptr.cast::<f32>().read(), scale);
            }
        }
    });
}
