//! The four local kernels equal the CPU backend's, on random shapes, pitches and options.

use std::sync::Arc;

use coc_core::{
    Activation, Backend, Batch, DType, Direction, Epilogue, Gemm, Kernel, Matrix, Norm, Reduction, Settings,
    Softmax, Sum,
};
use coc_cpu_backend::Compute;
use coc_link::ShmLink;
use coc_ops::{bf16, f16};
use fastrand::Rng;

use crate::harness::{count_here, older_cann, scene};

/// The 32-bit words of the one buffer that holds all operands of a kernel.
const WORDS: usize = 2048;

/// Lays out operands in a buffer. Their addresses are offsets into it.
struct Arena<'a> {
    rng: &'a mut Rng,
    words: Vec<u32>,
    used: usize,
    /// If set, the dtype of most operands, since Huawei's fused operators take only one.
    usual: Option<DType>,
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
        let start = self.used.next_multiple_of(if self.rng.bool() { 64 } else { dtype.size() });
        self.used = start + ((count - 1) * stride + rows * pitch) * dtype.size();
        for offset in (start..self.used).step_by(dtype.size()).filter(|_| DType::FLOATS.contains(&dtype)) {
            let value = match self.rng.usize(..400) {
                0 => f32::NAN,
                _ => self.rng.i32(-64..64) as f32 / 32.0,
            };
            let (word, shift) = (&mut self.words[offset / 4], 8 * (offset % 4));
            match dtype {
                DType::F16 => *word |= u32::from(f16::from_f32(value).to_bits()) << shift,
                DType::BF16 => *word |= u32::from(bf16::from_f32(value).to_bits()) << shift,
                // Neither 16-bit dtype holds most of these.
                _ => *word = (value + self.rng.u8(..16) as f32 / 8192.0).to_bits(),
            }
        }
        (Matrix { ptr: std::ptr::without_provenance_mut(start), dtype, rows, cols, pitch }, stride)
    }

    fn any_dtype(&mut self) -> DType {
        let any = DType::FLOATS[self.rng.usize(..DType::FLOATS.len())];
        self.usual.filter(|_| self.rng.usize(..8) > 0).unwrap_or(any)
    }

    fn matrix(&mut self, rows: usize, cols: usize) -> Matrix {
        let dtype = self.any_dtype();
        self.stack(dtype, 1, rows, cols).0
    }

    /// The epilogue of a result with `cols` columns.
    fn epilogue(&mut self, cols: usize, gated: bool) -> Epilogue {
        let usual = if gated { Activation::Silu } else { Activation::None };
        let activation =
            if self.rng.bool() { usual } else { Activation::ALL[self.rng.usize(..Activation::ALL.len())] };
        Epilogue { bias: self.rng.bool().then(|| self.matrix(1, cols)), activation, gated }
    }

    fn matmul(&mut self, [m, k, cols]: [usize; 3], count: usize) -> Gemm {
        let dtype = [DType::F16, DType::BF16][self.rng.usize(..2)];
        let [a_transposed, b_transposed, wide_a, wide, accumulate, gated] = [(); 6].map(|()| self.rng.bool());
        let (accumulate, scale) = (wide && accumulate, [1.0, 1.0, -0.375][self.rng.usize(..3)]);
        let gated = gated && count == 1 && !accumulate;
        let n = if gated { 2 * cols } else { cols };
        let (a, a_stride) = if a_transposed {
            self.stack(dtype, count, k, m)
        } else {
            self.stack(if wide_a && count == 1 { DType::F32 } else { dtype }, count, m, k)
        };
        let (b, b_stride) =
            if b_transposed { self.stack(dtype, count, n, k) } else { self.stack(dtype, count, k, n) };
        let (out, out_stride) = self.stack(if wide { DType::F32 } else { dtype }, count, m, cols);
        let epilogue = if accumulate { Epilogue::NONE } else { self.epilogue(n, gated) };
        let batch = Batch { count, a_stride, b_stride: b_stride * self.rng.usize(..2), out_stride };
        Gemm { a, a_transposed, b, b_transposed, panels_from: None, out, scale, accumulate, epilogue, batch }
    }

    fn sum(&mut self, rows: usize, cols: usize) -> Sum {
        let (dtype, gated) = (self.any_dtype(), self.rng.usize(..3) == 0);
        let n = if gated { 2 * cols } else { cols };
        let (first, stride) = self.stack(dtype, 5, rows, n);
        let count = if self.rng.bool() { 1 } else { self.rng.usize(..=5) };
        let residual = self.rng.bool().then(|| self.matrix(rows, cols));
        let norm = self.rng.bool().then(|| Norm {
            weight: self.matrix(1, cols),
            eps: [1e-5, 0.25][self.rng.usize(..2)],
            offset: [0.0, 0.0, 1.0, 0.3][self.rng.usize(..4)],
        });
        let out = match (self.rng.usize(..3), residual) {
            (0, _) if count == 1 && !gated => first,
            (1, Some(residual)) if norm.is_none() => residual,
            _ => self.matrix(rows, cols),
        };
        let epilogue = if gated || self.rng.bool() { self.epilogue(n, gated) } else { Epilogue::NONE };
        Sum { first, count, stride, epilogue, residual, norm, out }
    }

    fn kernel(&mut self) -> Kernel {
        let [m, k, n] = [(); 3].map(|()| self.rng.usize(1..8));
        let count = if self.rng.bool() { 1 } else { self.rng.usize(2..4) };
        match self.rng.usize(..10) {
            0 => {
                let dtype = DType::ALL[self.rng.usize(..DType::ALL.len())];
                let copy =
                    Kernel::Copy { from: self.stack(dtype, 1, m, n).0, to: self.stack(dtype, 1, m, n).0 };
                self.words.fill_with(|| self.rng.u32(..));
                copy
            }
            1 => {
                let queries = m.min(n);
                let (scores, out) =
                    (self.stack(DType::F32, 1, count * queries, n).0, self.matrix(count * queries, n));
                Kernel::Softmax(Softmax { scores, out, causal_queries: self.rng.bool().then_some(queries) })
            }
            2..6 => Kernel::Sum(self.sum(m, n)),
            _ => Kernel::Gemm(self.matmul([m, k, n], count)),
        }
    }
}

fn placed_at(base: *mut u8, kernel: &Kernel) -> Kernel {
    kernel.map(|matrix| Matrix { ptr: base.wrapping_add(matrix.ptr.addr()), ..matrix })
}

/// The buffer after a kernel has run on the CPU.
fn on_cpu(kernel: &Kernel, words: &[u32]) -> Vec<u32> {
    let mut words = words.to_vec();
    // SAFETY: the arena keeps all operands within the buffer and apart.
    unsafe { Compute::new(1).unwrap().run(&placed_at(words.as_mut_ptr().cast(), kernel)) }.unwrap();
    words
}

fn on_npu(backend: &dyn Backend, kernel: &Kernel, words: &[u32]) -> Vec<u32> {
    let (mut words, memory) = (words.to_vec(), backend.allocate(4 * WORDS).unwrap());
    let [host, device] =
        [words.as_mut_ptr().cast(), memory.ptr()].map(|ptr| Matrix::packed(ptr, DType::F32, 1, WORDS));
    // SAFETY: the arena keeps all operands within the buffer and apart, and the download waits for the kernel.
    unsafe {
        backend.transfer(host, device, Direction::Upload, Some(&memory), None).unwrap();
        backend.launch(&placed_at(memory.ptr(), kernel), &[Some(&memory)], None).unwrap();
        backend.transfer(device, host, Direction::Download, Some(&memory), None).unwrap();
    }
    words
}

/// The 16-bit elements that were compared, and those whose last bit differs.
#[derive(Default)]
struct Tally {
    elements: usize,
    differences: usize,
}

fn compare(backend: &dyn Backend, reduction: Reduction, rng: &mut Rng, tally: &mut Tally) {
    let usual = [None, Some(DType::F16), Some(DType::BF16)][rng.usize(..3)];
    let mut arena = Arena { rng, words: vec![0; WORDS], used: 0, usual };
    let kernel = arena.kernel();
    let (actual, mut expected) = (on_npu(backend, &kernel, &arena.words), on_cpu(&kernel, &arena.words));
    let mut written = match kernel {
        Kernel::Copy { .. } => Vec::new(),
        Kernel::Gemm(gemm) => {
            Vec::from_iter((0..gemm.batch.count).map(|index| (gemm.single(index).out, None)))
        }
        _ => vec![(kernel.output(), None)],
    };
    if let Kernel::Sum(Sum { residual: Some(residual), norm, out, .. }) = kernel {
        // The output must come from the residual as it was stored, whichever way that was rounded.
        let rest = Kernel::Sum(Sum { norm, ..Sum::convert(residual, Epilogue::NONE, out) });
        written = vec![(residual, None), (out, (out != residual).then(|| on_cpu(&rest, &actual)))];
    }
    for (matrix, own_expected) in written {
        let Matrix { dtype, rows, cols, pitch, .. } = matrix;
        let (relative, absolute) = match (dtype, reduction) {
            (DType::F16, Reduction::Fast) => (5e-3, 5e-3),
            (DType::BF16, Reduction::Fast) => (4e-2, 4e-2),
            (DType::F16, _) => (1e-3, 1e-6),
            (DType::BF16, _) => (8e-3, 1e-6),
            _ => (1e-5, 1e-6),
        };
        for index in 0..rows * cols {
            let offset = matrix.offset(index / cols * pitch + index % cols).ptr.addr();
            let [is, wanted] = [&actual, own_expected.as_ref().unwrap_or(&expected)]
                .map(|words| element(words, dtype, offset));
            let is_same = is == wanted || (is.is_nan() && wanted.is_nan());
            assert!(
                is_same || (is - wanted).abs() <= relative * wanted.abs() + absolute,
                "{is} for {wanted} in {kernel:#?}"
            );
            if dtype != DType::F32 {
                tally.elements += 1;
                tally.differences += usize::from(!is_same);
            }
            let bits = (u32::MAX >> (32 - 8 * dtype.size())) << (8 * (offset % 4));
            expected[offset / 4] = expected[offset / 4] & !bits | actual[offset / 4] & bits;
        }
    }
    assert!(actual == expected, "a copy differs, or an element outside the outputs, in {kernel:#?}");
}

fn compare_many(reduction: Reduction) -> Tally {
    let (backend, mut rng, mut tally) = (open(reduction), Rng::with_seed(1), Tally::default());
    (0..2000).for_each(|_| compare(&*backend, reduction, &mut rng, &mut tally));
    tally
}

fn open(reduction: Reduction) -> Box<dyn Backend> {
    let link = Arc::new(ShmLink::for_threads(1, std::time::Duration::from_secs(60)).unwrap().remove(0));
    let settings = Settings {
        device: None,
        local_rank: 0,
        threads: 1,
        reduction,
        lcoc_domain: None,
        adopt_context: false,
        needs_all_ops: false,
    };
    coc_ascend_backend::open(link, &settings).unwrap()
}

#[test]
fn they_round_once_in_exact_mode_on_both_kinds_of_chip() {
    for chip in ["Ascend910_9391", "Ascend950PR_9599"] {
        scene(chip, 1, &[("COC_STAND_IN_SOC", chip)], |_| {
            // A second rounding would change about a quarter of the elements that it touches.
            let Tally { elements, differences } = compare_many(Reduction::Exact);
            assert!(differences * 500 < elements, "{differences} of {elements}");
        });
    }
}

#[test]
fn huaweis_fused_operators_keep_the_tolerance_of_fast_mode() {
    let home = older_cann();
    for (label, variables, add_and_norm) in [
        ("Atlas A2", &[][..], c"aclnnInplaceAddRmsNorm"),
        ("Ascend 950", &[("COC_STAND_IN_SOC", "Ascend950PR_9599")], c"aclnnInplaceAddRmsNorm"),
        ("older CANN", &[("ASCEND_HOME_PATH", home.path().to_str().unwrap())], c"aclnnAddRmsNorm"),
    ] {
        scene(label, 1, variables, |_| {
            compare_many(Reduction::Fast);
            assert!([add_and_norm, c"aclnnRmsNorm", c"aclnnSwiGlu"].iter().all(|name| count_here(name) > 20));
        });
    }
}

#[test]
fn scales_that_differ_by_less_than_a_millionth_are_told_apart() {
    scene("scales", 1, &[], |_| {
        let (backend, mut one, mut product) = (open(Reduction::Exact), f16::ONE, 0.0_f32);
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
