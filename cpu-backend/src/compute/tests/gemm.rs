use coc_core::quant::Panels;
use coc_core::{Batch, Epilogue, Gemm, Matrix, Sum, WeightLayout};

use super::operand::Operand;
use super::*;

/// A product's values, apart from where they lie in memory.
#[derive(Clone)]
struct Case {
    shape: Shape,
    a: Vec<f32>,
    b: Vec<f32>,
    bias: Vec<f32>,
    old_out: Vec<f32>,
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    extents: (usize, usize, usize),
    batch: usize,
    shared_b: bool,
    dtype: DType,
    a_dtype: DType,
    out: DType,
    a_transposed: bool,
    b_transposed: bool,
    in_panels: bool,
    scale: f32,
    accumulate: bool,
    bias: Option<DType>,
    activation: Activation,
    gated: bool,
}

impl Shape {
    fn plain(extents: (usize, usize, usize), dtype: DType, b_transposed: bool) -> Self {
        Self {
            extents,
            batch: 1,
            shared_b: false,
            dtype,
            a_dtype: dtype,
            out: DType::F32,
            a_transposed: false,
            b_transposed,
            in_panels: false,
            scale: 1.0,
            accumulate: false,
            bias: None,
            activation: Activation::None,
            gated: false,
        }
    }

    fn with_random_options(self, rng: &mut Rng) -> Self {
        let (a_transposed, shared_b, scale) = (rng.u8(..3) == 0, rng.bool(), pick(rng, &[1.0, 0.125, -0.7]));
        let a_dtype = if !a_transposed && self.batch == 1 && rng.bool() { DType::F32 } else { self.dtype };
        let shape = Self { a_dtype, a_transposed, shared_b, scale, ..self };
        if rng.u8(..4) == 0 {
            return Self { accumulate: true, ..shape };
        }
        let (out, bias) =
            (pick(rng, &[self.dtype, DType::F32]), rng.bool().then(|| pick(rng, DType::FLOATS)));
        let activation = if rng.bool() { pick(rng, Activation::ALL) } else { Activation::None };
        let shape = Self { out, bias, activation, ..shape };
        if self.batch == 1 && rng.u8(..3) == 0 { shape.with_gate() } else { shape }
    }

    fn with_gate(self) -> Self {
        let (m, k, n) = self.extents;
        Self { extents: (m, k, n.next_multiple_of(2)), gated: true, ..self }
    }

    /// Where element `(row, k)` of `a` is stored.
    fn a_index(&self, row: usize, k: usize) -> usize {
        if self.a_transposed { k * self.extents.0 + row } else { row * self.extents.1 + k }
    }

    fn b_index(&self, k: usize, col: usize) -> usize {
        if self.b_transposed { col * self.extents.1 + k } else { k * self.extents.2 + col }
    }
}

impl Case {
    fn new(rng: &mut Rng, shape: Shape) -> Self {
        let Shape { extents: (m, k, n), batch, dtype, .. } = shape;
        Self {
            shape,
            a: random(rng, shape.a_dtype, batch * m * k),
            b: random(rng, dtype, if shape.shared_b { k * n } else { batch * k * n }),
            bias: shape.bias.map_or(Vec::new(), |dtype| random(rng, dtype, n)),
            old_out: random(rng, DType::F32, if shape.accumulate { batch * m * n } else { 0 }),
        }
    }

    fn reference(&self) -> Vec<f64> {
        self.factors().into_iter().map(|(activated, up)| activated * up).collect()
    }

    /// The two factors of each element of the output.
    fn factors(&self) -> Vec<(f64, f64)> {
        let shape @ Shape { extents: (m, k, n), .. } = self.shape;
        let (mut results, a) = (Vec::new(), Vec::from_iter(self.a.iter().map(|&a| round(shape.dtype, a))));
        for index in 0..shape.batch {
            let (a, b) = (&a[index * m * k..], &self.b[if shape.shared_b { 0 } else { index * k * n }..]);
            for (row, col) in (0..m).flat_map(|row| (0..n).map(move |col| (row, col))) {
                let term = |i| f64::from(a[shape.a_index(row, i)]) * f64::from(b[shape.b_index(i, col)]);
                let addend =
                    self.bias.get(col).or(self.old_out.get(results.len())).map_or(0.0, |&v| f64::from(v));
                let sum = (0..k).map(term).fold(0.0, |sum, term| sum + term);
                results.push(f64::from(shape.scale) * sum + addend);
            }
        }
        activated_and_up(&results, n, shape.activation, shape.gated)
    }

    /// Computes it with pitches and alignments drawn from `rng`.
    fn compute(&self, compute: &mut Compute, rng: &mut Rng) -> Vec<f64> {
        let shape @ Shape { extents: (m, k, n), batch, dtype, .. } = self.shape;
        let stored = |rows, cols, transposed| if transposed { (cols, rows) } else { (rows, cols) };
        let (a, b) = (stored(m, k, shape.a_transposed), stored(k, n, shape.b_transposed));
        let a = Operand::new(rng, shape.a_dtype, batch, a.0, a.1).holding(&self.a);
        let b = Operand::new(rng, dtype, if shape.shared_b { 1 } else { batch }, b.0, b.1).holding(&self.b);
        let b = if shape.in_panels { self.in_panels(&b) } else { b };
        let bias = shape.bias.map(|dtype| Operand::new(rng, dtype, 1, 1, n).holding(&self.bias));
        let out = Operand::new(rng, shape.out, batch, m, if shape.gated { n / 2 } else { n });
        let out = if shape.accumulate { out.holding(&self.old_out) } else { out };
        let b_stride = if shape.shared_b { 0 } else { b.stride };
        let gemm = Gemm {
            a_transposed: shape.a_transposed,
            panels_from: shape.in_panels.then_some(0),
            scale: shape.scale,
            accumulate: shape.accumulate,
            epilogue: Epilogue {
                bias: bias.as_ref().map(|bias| bias.matrix),
                activation: shape.activation,
                gated: shape.gated,
            },
            batch: Batch { count: batch, a_stride: a.stride, b_stride, out_stride: out.stride },
            ..Gemm::new(a.matrix, b.matrix, shape.b_transposed, out.matrix)
        };
        run(compute, Kernel::Gemm(gemm));
        out.into_result()
    }

    fn in_panels(&self, plain: &Operand) -> Operand {
        let Shape { extents: (_, k, n), dtype, b_transposed, .. } = self.shape;
        let layout = if b_transposed { WeightLayout::Nk } else { WeightLayout::Kn };
        let packed = Operand::poisoned(Matrix { pitch: plain.matrix.cols, ..plain.matrix }, 1, 0);
        let panels = Panels::new(dtype, layout, (k, n)).unwrap();
        // SAFETY: both operands hold the weight.
        unsafe { panels.pack(plain.matrix.ptr, plain.matrix.pitch, packed.matrix.ptr) };
        packed
    }

    fn check(&self, computes: &mut [Compute], rng: &mut Rng) {
        let (factors, size) = (self.factors(), 1.0 + (self.shape.extents.1 as f64).sqrt() / 3.0);
        let expected = Vec::from_iter(factors.iter().map(|(activated, up)| activated * up));
        let error = |value: f64| 3e-6 * (value.abs() + size);
        let slack = |index: usize| match factors[index] {
            (activated, up) if self.shape.gated => error(activated) * up.abs() + error(up) * activated.abs(),
            (activated, _) => error(activated),
        };
        for compute in computes {
            let (got, name) = (self.compute(compute, rng), self.name(compute));
            assert_close_at(&got, &expected, self.shape.out, slack, &name);
        }
    }

    fn name(&self, compute: &Compute) -> String {
        format!("{} {:?}", compute.isa.name(), self.shape)
    }
}

/// A plain product of each of these extents, in each dtype and weight layout.
fn variants(extents: &[(usize, usize, usize)]) -> impl Iterator<Item = Shape> {
    let layouts = |extents, dtype| [false, true].map(|transposed| Shape::plain(extents, dtype, transposed));
    extents
        .iter()
        .flat_map(move |&extents| DType::FLOATS.iter().flat_map(move |&dtype| layouts(extents, dtype)))
}

/// One for each method and kind of register tile.
const EACH_METHOD: [(usize, usize, usize); 5] =
    [(1, 70, 53), (2, 70, 53), (3, 70, 53), (9, 210, 53), (75, 70, 53)];

#[test]
fn ragged_products_match_f64() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(1));
    for _ in 0..600 {
        let most_rows = pick(&mut rng, &[3, 12, 80]);
        let extents = (rng.usize(..most_rows), rng.usize(..150), rng.usize(..110));
        let shape = Shape::plain(extents, pick(&mut rng, DType::FLOATS), rng.bool());
        let shape = Shape { batch: pick(&mut rng, &[1, 1, 1, 2, 3]), ..shape }.with_random_options(&mut rng);
        Case::new(&mut rng, shape).check(&mut computes, &mut rng);
    }
}

#[test]
fn products_that_span_several_blocks_match_f64() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(2));
    let deep = [
        (1, 4200, 37),
        (2, 16_500, 9),
        (3, 2100, 14),
        (7, 4096, 33),
        (15, 2100, 13),
        (16, 2100, 13),
        (20, 2100, 13),
        (21, 2100, 13),
        (32, 2100, 13),
        (33, 2100, 13),
        (64, 1100, 131),
        (70, 1100, 200),
    ];
    let wide = [(2, 35, 6200), (2, 7, 16_500), (32, 17, 4096), (70, 9, 3100), (512, 3, 1536), (1030, 20, 50)];
    for shape in variants(&deep).chain(variants(&wide)) {
        let shape = shape.with_random_options(&mut rng);
        Case::new(&mut rng, shape).check(&mut computes, &mut rng);
    }
}

#[test]
fn a_gate_has_the_bits_of_a_product_followed_by_a_gated_sum() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(9));
    // Each method with several blocks of columns, and with several passes over K.
    let wide = [(1, 9, 33_000), (2, 35, 6300), (9, 40, 8300), (70, 9, 3100), (513, 3, 1540)];
    let deep = [(2, 16_500, 10), (7, 2100, 150), (35, 1100, 14), (70, 1100, 210)];
    for shape in variants(&wide).chain(variants(&deep)) {
        let ((m, _, n), activation) = (shape.extents, pick(&mut rng, Activation::ALL));
        let plain = Case::new(&mut rng, Shape { bias: Some(shape.dtype), ..shape });
        let gated = Case { shape: Shape { activation, ..plain.shape.with_gate() }, ..plain.clone() };
        for compute in &mut computes {
            let product = Vec::from_iter(plain.compute(compute, &mut rng).iter().map(|&value| value as f32));
            let product = Operand::new(&mut rng, DType::F32, 1, m, n).holding(&product);
            let out = Operand::new(&mut rng, DType::F32, 1, m, n / 2);
            let epilogue = Epilogue { bias: None, activation, gated: true };
            run(compute, Kernel::Sum(Sum::convert(product.matrix, epilogue, out.matrix)));
            assert_same(&gated.compute(compute, &mut rng), &out.into_result(), &gated.name(compute));
        }
    }
}

#[test]
fn an_f32_input_gives_the_bits_of_its_rounded_copy() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(10));
    let deep = [(1, 16_501, 5), (20, 2101, 13), (70, 1101, 53)];
    for shape in variants(&EACH_METHOD).chain(variants(&deep)).filter(|shape| shape.dtype != DType::F32) {
        let ((m, k, _), dtype) = (shape.extents, shape.dtype);
        let mut wide = Case::new(&mut rng, Shape { a_dtype: DType::F32, ..shape });
        // Ties of both dtypes, and a row that only bf16's subnormals hold.
        wide.a[..3].copy_from_slice(&[1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, 1.0 + 1.0 / 2048.0]);
        if m > 2 {
            wide.a[k..2 * k].iter_mut().for_each(|value| *value *= 1e-38);
            wide.a[m * k - 1] = pick(&mut rng, &[f32::MAX, f32::NAN, 65_520.0]);
        }
        let rounded = Case { shape, a: wide.a.iter().map(|&a| round(dtype, a)).collect(), ..wide.clone() };
        for compute in &mut computes {
            let (got, expected) = (wide.compute(compute, &mut rng), rounded.compute(compute, &mut rng));
            assert_same(&got, &expected, &wide.name(compute));
        }
    }
}

#[test]
fn bits_depend_on_neither_threads_nor_pitch_nor_alignment() {
    let (mut alone, mut threaded, mut rng) = (computes(1), [computes(2), computes(5)], Rng::with_seed(3));
    for shape in variants(&[(1, 1100, 610), (10, 2100, 203), (25, 2500, 70), (130, 450, 101)]) {
        let varied = Shape { batch: rng.usize(1..3), ..shape }.with_random_options(&mut rng);
        let gated = Shape { a_dtype: DType::F32, bias: Some(shape.dtype), ..shape }.with_gate();
        for case in [varied, gated].map(|shape| Case::new(&mut rng, shape)) {
            for (index, alone) in alone.iter_mut().enumerate() {
                let compute = &mut threaded[rng.usize(..2)][index];
                assert_same(
                    &case.compute(compute, &mut rng),
                    &case.compute(alone, &mut rng),
                    &case.name(alone),
                );
            }
        }
    }
}

/// Three blocks of rows do not divide evenly between two threads.
#[test]
fn threads_get_no_more_rows_than_scratch_holds() {
    let rng = &mut Rng::with_seed(5);
    Case::new(rng, Shape::plain((1100, 40, 100), DType::F32, true)).check(&mut computes(2), rng);
}

#[test]
fn nan_and_infinities_reach_only_their_own_row_or_column() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(4));
    for shape in variants(&EACH_METHOD) {
        let (m, k, n) = shape.extents;
        let mut case = Case::new(&mut rng, shape);
        // Leaves NaN all over the scratch, where the next product must not pick it up.
        Case { a: vec![f32::NAN; m * k], b: vec![f32::NAN; k * n], ..case.clone() }
            .check(&mut computes, &mut rng);
        case.b[shape.b_index(k - 1, n - 1)] = f32::INFINITY;
        case.b[shape.b_index(0, 1)] = f32::NAN;
        case.b[shape.b_index(k / 2, 2)] = f32::NEG_INFINITY;
        case.a[shape.a_index(0, k / 2)] = 0.0;
        if m > 1 {
            case.a[shape.a_index(m - 1, k - 1)] = f32::INFINITY;
        }
        case.check(&mut computes, &mut rng);
    }
}

#[test]
fn subnormals_are_kept() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(5));
    for shape in variants(&EACH_METHOD) {
        let smallest = match shape.dtype.float().unwrap() {
            Float::F16 => f16::from_bits(1).to_f32(),
            Float::BF16 => bf16::from_bits(1).to_f32(),
            Float::F32 => f32::from_bits(1),
        };
        let mut case = Case::new(&mut rng, Shape { out: shape.dtype, ..shape });
        let (tiny, signs) = if rng.bool() { (&mut case.a, &mut case.b) } else { (&mut case.b, &mut case.a) };
        tiny.fill(smallest);
        signs.iter_mut().for_each(|value| *value = value.signum());
        for compute in &mut computes {
            assert_same(&case.compute(compute, &mut rng), &case.reference(), &case.name(compute));
        }
    }
}

/// Spans several slabs and passes over an odd K, in each layout of both operands.
fn bf16_tiles() -> impl Iterator<Item = Shape> {
    let shapes = variants(&[(67, 1101, 103)]).filter(|shape| shape.dtype == DType::BF16);
    shapes.flat_map(|shape| [false, true].map(|a_transposed| Shape { a_transposed, ..shape }))
}

#[test]
fn a_lone_subnormal_factor_product_or_sum_is_kept() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(7));
    // The factors of two products. With `cancelling`, they leave the lowest bit of the first.
    let cancelling = |a: i32, b: i32| {
        let (a, b) = (2f32.powi(a), 2f32.powi(b));
        [(a * (1.0 + 1.0 / 128.0), b * (1.0 + 1.0 / 128.0)), (-a * (1.0 + 1.0 / 64.0), b)]
    };
    let (subnormal, small) = (-bf16::from_bits(1).to_f32(), 2f32.powi(-100));
    let terms = [
        [(subnormal, 1024.0), (0.0, 0.0)],
        [(0.0, 0.0), (1024.0, subnormal)],
        [(small, 2f32.powi(-40)), (0.0, 0.0)],
        cancelling(-56, -56),
        cancelling(-57, -56),
        cancelling(-56, -57),
    ];
    for (shape, terms) in bf16_tiles().flat_map(|shape| terms.map(|terms| (shape, terms))) {
        let (m, k, n) = shape.extents;
        let mut case = Case { a: vec![0.0; m * k], b: vec![0.0; k * n], ..Case::new(&mut rng, shape) };
        let (row, step, col) = (rng.usize(..m), rng.usize(..k - 1), rng.usize(..n));
        let (row, step, col) = pick(&mut rng, &[(row, step, col), (m - 1, k - 2, n - 1)]);
        let mut expected = vec![0.0; m * n];
        for (i, (a, b)) in terms.into_iter().enumerate() {
            (case.a[shape.a_index(row, step + i)], case.b[shape.b_index(step + i, col)]) = (a, b);
            expected[row * n + col] += f64::from(a) * f64::from(b);
        }
        for compute in &mut computes {
            assert_same(&case.compute(compute, &mut rng), &expected, &case.name(compute));
        }
    }
}

#[test]
fn a_subnormal_changes_no_bit_of_other_rows() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(8));
    // Like sizes round at every step, unlike ones test sticky bits, and the largest overflow.
    for (shape, exponents) in
        bf16_tiles().flat_map(|shape| [0..1, -20..20, 59..65].map(|range| (shape, range)))
    {
        let (_, k, n) = shape.extents;
        let mut plain = Case::new(&mut rng, shape);
        for value in plain.a.iter_mut().chain(&mut plain.b) {
            *value *= 2f32.powi(rng.i32(exponents.clone()));
        }
        let mut marked = plain.clone();
        for step in 0..k {
            marked.a[shape.a_index(0, step)] = bf16::from_bits(1).to_f32();
        }
        for compute in &mut computes {
            let (got, expected) = (marked.compute(compute, &mut rng), plain.compute(compute, &mut rng));
            assert_same(&got[n..], &expected[n..], &plain.name(compute));
        }
    }
}

#[test]
fn offsets_past_32_bits_are_right() {
    let mut rng = Rng::with_seed(6);
    for shape in variants(&[(2, 40, 50), (70, 40, 50)]).filter(|shape| shape.dtype == DType::BF16) {
        let (case, (m, k, n)) = (Case::new(&mut rng, Shape { out: DType::BF16, ..shape }), shape.extents);
        let far_apart = |rows: usize, cols| {
            let packed = Matrix::packed(std::ptr::null_mut(), shape.dtype, rows, cols);
            Operand::untouched(Matrix { pitch: (1 << 32) / (rows - 1) + 1, ..packed }, 1, 0)
        };
        let a = far_apart(m, k).holding(&case.a);
        let b = if shape.b_transposed { far_apart(n, k) } else { far_apart(k, n) }.holding(&case.b);
        for compute in &mut computes(1) {
            let out = far_apart(m, n);
            run(compute, Kernel::Gemm(Gemm::new(a.matrix, b.matrix, shape.b_transposed, out.matrix)));
            assert_same(&out.values(), &case.compute(compute, &mut rng), &case.name(compute));
        }
    }
}

/// Any shape that fills panels, with all that a linear can ask for.
fn in_panels(rng: &mut Rng, (m, k, n): (usize, usize, usize)) -> Shape {
    let extents = (m, k.next_multiple_of(2), n.next_multiple_of(32));
    let shape = Shape::plain(extents, pick(rng, DType::FLOATS), rng.bool());
    let options =
        std::iter::repeat_with(|| shape.with_random_options(rng)).find(|it| !it.accumulate).unwrap();
    Shape { in_panels: true, a_transposed: false, scale: 1.0, ..options }
}

#[test]
fn weights_in_panels_match_the_reference() {
    let (mut computes, rng) = (computes(1), &mut Rng::with_seed(20));
    for _ in 0..400 {
        let extents = match rng.u8(..20) {
            0 => (rng.usize(260..290), rng.usize(1..40), rng.usize(1..100)),
            1 | 2 => (rng.usize(1..30), rng.usize(1000..5000), rng.usize(1..200)),
            _ => (rng.usize(1..30), rng.usize(1..200), rng.usize(1..500)),
        };
        let shape = in_panels(rng, extents);
        Case::new(rng, shape).check(&mut computes, rng);
    }
}

#[test]
fn no_cut_of_a_product_with_panels_changes_a_bit() {
    let (mut alone, mut threaded, rng) = (computes(1), computes(5), &mut Rng::with_seed(21));
    for extents in [(1, 2200, 700), (13, 2200, 32), (26, 4200, 64), (70, 300, 400)].repeat(3) {
        let shape = in_panels(rng, extents);
        let mut case = Case::new(rng, shape);
        // Only the block that has this row leaves the dot product.
        case.a[0] = round(shape.dtype, 1e-30);
        for (alone, threaded) in alone.iter_mut().zip(&mut threaded) {
            assert_same(&case.compute(threaded, rng), &case.compute(alone, rng), &case.name(alone));
        }
    }
}

#[test]
fn panels_keep_subnormal_inputs_and_infinities_stay_in_their_rows() {
    let (mut computes, rng) = (computes(1), &mut Rng::with_seed(22));
    for shape in variants(&[(1, 70, 64), (7, 70, 64), (29, 2200, 32)]) {
        for a_dtype in [shape.dtype, DType::F32] {
            let mut case = Case::new(rng, Shape { in_panels: true, a_dtype, ..shape });
            case.a.fill(bf16::from_bits(1).to_f32());
            case.b.iter_mut().for_each(|value| *value = value.signum());
            if shape.extents.0 > 1 {
                case.a[3] = f32::INFINITY;
            }
            for compute in &mut computes {
                assert_same(&case.compute(compute, rng), &case.reference(), &case.name(compute));
            }
        }
    }
}

/// Only whole, aligned cache lines can be streamed, and only plain f32 sums.
#[test]
fn a_product_for_peers_has_the_same_bits() {
    let rng = &mut Rng::with_seed(23);
    for compute in &mut computes(3) {
        for (m, n, in_panels) in
            [(4, 4128, false), (70, 272, false), (70, 280, false), (4, 4128, true), (70, 288, true)]
        {
            let (a, b) =
                (Operand::new(rng, DType::BF16, 1, m, 200), Operand::new(rng, DType::BF16, 1, 1, n * 200));
            let [a, b] = [(a, m), (b, n)].map(|(it, rows)| it.holding(&random(rng, DType::BF16, rows * 200)));
            let b = Matrix::packed(b.matrix.ptr, DType::BF16, n, 200);
            for (offset, activation) in [(0, Activation::None), (1, Activation::None), (0, Activation::Relu)]
            {
                let [own, streamed] = [Reader::ThisRank, Reader::Peers].map(|reader| {
                    let mut memory = vec![f32::NAN; m * n + 32];
                    let start = memory.as_ptr().align_offset(64) + offset;
                    let out = Matrix::packed(memory[start..].as_mut_ptr().cast(), DType::F32, m, n);
                    let (panels_from, epilogue) =
                        (in_panels.then_some(0), Epilogue { activation, ..Epilogue::NONE });
                    let gemm = Gemm { panels_from, epilogue, ..Gemm::new(a.matrix, b, true, out) };
                    // SAFETY: the operands are alive, and their extents match.
                    unsafe { compute.run_for(reader, &Kernel::Gemm(gemm)) }.unwrap();
                    memory[start..][..m * n].to_vec()
                });
                assert!(own == streamed, "{}: {m}x{n} at {offset}, {activation}", compute.isa.name());
            }
        }
    }
}
