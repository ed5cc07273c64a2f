//! Tiles against the same kernels on whole operands. Slots are tiny, so small problems have many tiles, and
//! values are small integers, so no order of addition changes a bit.

use std::collections::HashSet;

use coc_core::quant::{Codes, Packing, QuantGemm, Quantise};
use coc_core::schedule::Buffers;
use coc_core::{
    Activation, Blocks, Device, F8E4M3, Gemm, Message, Need, Norm, NormOptions, Op, Options, Primitives,
    RankInfo, Reduction, Request, StreamRole, TensorView, Transport, WeightLayout,
};
use fastrand::Rng;
use parking_lot::Mutex;

use super::*;
use crate::Compute;
use crate::quantised::{Recipe, product};

const SLOT_BYTES: usize = 16 << 10;

/// Gives each round a stage of its own, so that one thread can take all ranks through one step after another.
struct KeptStages {
    stages: Arc<Mutex<Vec<Vec<u64>>>>,
    size: usize,
    step: StageStep,
}

impl SharedStages for KeptStages {
    fn slot_bytes(&self) -> usize {
        SLOT_BYTES
    }

    fn run_pipelined(
        &self,
        tiles: usize,
        reduces: bool,
        work: &mut dyn FnMut(StageStep, usize, Stage) -> Result<()>,
    ) -> Result<()> {
        if self.step == StageStep::Reduce && !reduces {
            return Ok(());
        }
        let (mut stages, slot_words) = (self.stages.lock(), SLOT_BYTES / size_of::<u64>());
        stages.resize(tiles, vec![u64::MAX; (self.size + 1) * slot_words]);
        stages.iter_mut().enumerate().try_for_each(|(tile, words)| {
            let (slots, totals) = words.split_at_mut(self.size * slot_words);
            if reduces && self.step == StageStep::Drain {
                // Peers may be filling them again by now.
                slots.fill(u64::MAX);
            }
            let [start, totals] = [slots, totals].map(|words| words.as_mut_ptr().cast());
            work(self.step, tile, Stage { start, slot_bytes: SLOT_BYTES, totals })
        })
    }
}

struct NoTransport;

impl Transport for NoTransport {
    unsafe fn start(&mut self, _: &[Message], _: &[Message], _: &Buffers) -> Result<()> {
        unreachable!("tiles send no messages")
    }
}

/// Makes packed matrices that last as long as it does, and computes on them.
struct Workbench {
    rng: Rng,
    compute: Compute,
    memory: Vec<Vec<u64>>,
}

impl Workbench {
    fn run(&mut self, kernel: Kernel) {
        // SAFETY: all matrices here come from `poisoned`, and their extents match.
        kernel.without_empty_extents(|kernel| unsafe { self.compute.run(kernel) }).unwrap();
    }

    fn poisoned(&mut self, dtype: DType, rows: usize, cols: usize) -> Matrix {
        let mut words = vec![u64::MAX; (rows * cols * dtype.size()).div_ceil(size_of::<u64>())];
        let matrix = Matrix::packed(words.as_mut_ptr().cast(), dtype, rows, cols);
        self.memory.push(words);
        matrix
    }

    fn copy_as(&mut self, dtype: DType, from: Matrix) -> Matrix {
        let to = self.poisoned(dtype, from.rows, from.cols);
        self.run(copy_or_convert(from, to));
        to
    }

    /// Any bits for an integer dtype, and else small multiples of `unit`.
    fn random(&mut self, dtype: DType, rows: usize, cols: usize, unit: f32) -> Matrix {
        if dtype.float().is_err() {
            let matrix = self.poisoned(dtype, rows, cols);
            // SAFETY: these are the new matrix's bytes.
            self.rng.fill(unsafe { std::slice::from_raw_parts_mut(matrix.ptr, matrix.bytes()) });
            return matrix;
        }
        let mut values = Vec::from_iter((0..rows * cols).map(|_| f32::from(self.rng.i8(-3..=3)) * unit));
        self.copy_as(dtype, Matrix::packed(values.as_mut_ptr().cast(), DType::F32, rows, cols))
    }

    /// A weight of small integers. A static input scale is the rank's own.
    fn quantised(&mut self, recipe: Recipe, rank: usize, extents: (usize, usize)) -> (Matrix, Packing) {
        let recipe =
            Recipe { input_scale: recipe.input_scale.map(|scale| scale * (1 << rank) as f32), ..recipe };
        let small = |rng: &mut Rng| rng.i8(-3..=3);
        let code = |rng: &mut Rng| match recipe.codes {
            Codes::Fp8 => F8E4M3::from_f32(small(rng).into()).to_bits(),
            Codes::Int8 | Codes::Int4 => small(rng) as u8,
        };
        let weight = recipe.weight(&mut self.rng, extents, code, |rng| small(rng).into(), small);
        (self.copy_as(DType::U8, weight.matrix()), weight.packing)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}

/// One call, as all ranks make it.
#[derive(Debug)]
struct Call {
    op: Op,
    size: usize,
    extents: (usize, usize, usize),
    counts: Option<Vec<usize>>,
    options: Options,
    dtype: DType,
    dtypes: ByRole<Option<DType>>,
    adds_in_place: bool,
    /// Present if the weight is quantised.
    recipe: Option<Recipe>,
}

/// A rank's operands, and what the written ones must come to hold.
struct Rank {
    operands: ByRole<Option<Matrix>>,
    expected: ByRole<Option<Matrix>>,
    /// What its kernel writes, if the op has one.
    partial: Matrix,
    packing: Option<Packing>,
}

impl Call {
    fn new(bench: &mut Workbench) -> Self {
        use Op::*;
        let sums = [
            MatmulAllReduce,
            MatmulReduceScatter,
            AllReduce,
            ReduceScatter,
            AllReduceWith,
            ReduceScatterWith,
        ];
        let op = bench.pick(&[&sums[..], &[AllGather, AllGatherMatmul, AllGatherMatmulV2]].concat());
        let (size, has_kernel) = (bench.pick(&[2, 3, 4, 5]), op.pattern().local == Local::UserKernel);
        let extents = match (op.gathers_rows(), bench.rng.u8(..5)) {
            (true, _) => (bench.rng.usize(..400), bench.rng.usize(..200), 2 * bench.rng.usize(..100)),
            (false, 0) => (bench.rng.usize(..4), bench.rng.usize(..5), bench.rng.usize(4000..10_000)),
            (false, 1) => (bench.rng.usize(..400), bench.rng.usize(..5), bench.rng.usize(..64)),
            (false, _) => (bench.rng.usize(..200), bench.rng.usize(..5), bench.rng.usize(..300)),
        };
        let counts = (op.takes_counts() && bench.rng.bool()).then(|| {
            let mut counts = vec![0; size];
            let owners = [(); 3].map(|()| bench.rng.usize(..size));
            (0..extents.0).for_each(|_| counts[bench.pick(&owners)] += 1);
            counts
        });
        let dtype = bench.pick(if op == AllGather { DType::ALL } else { DType::FLOATS });
        let recipe = (op.has_matmul() && bench.rng.bool()).then(|| Recipe::random(&mut bench.rng));
        let sets_dtype = [
            (Role::Weight, op.has_matmul() && recipe.is_none()),
            (Role::Output, has_kernel),
            (Role::Input, true),
        ];
        let sets_dtype = sets_dtype.into_iter().find_map(|(role, does)| does.then_some(role));
        let mut dtypes = ByRole::from_fn(|role| {
            let is_given = match role.need(op) {
                Need::Never => false,
                Need::Optional => bench.rng.bool(),
                Need::Always => true,
            };
            let is_wide = op != AllGather && Some(role) != sets_dtype && bench.rng.bool();
            is_given.then_some(if is_wide { DType::F32 } else { dtype })
        });
        let mut options = Options {
            norm: dtypes[Role::NormWeight].map(|_| NormOptions::new(1e-5, 1.0)),
            partial: has_kernel.then(|| bench.pick(&[dtype, DType::F32])),
            ..Options::NONE
        };
        if op.has_matmul() {
            options.layout =
                if recipe.is_some() || bench.rng.bool() { WeightLayout::Nk } else { WeightLayout::Kn };
            options.activation = bench.pick(&[Activation::None, Activation::Silu]);
            options.gated = op.takes_gate() && bench.rng.bool();
        }
        let adds_in_place = dtypes[Role::Residual].is_some() && options.norm.is_none() && bench.rng.bool();
        if adds_in_place {
            dtypes[Role::Residual] = dtypes[Role::Output];
        }
        Self { op, size, extents, counts, options, dtype, dtypes, adds_in_place, recipe }
    }

    fn ranks(&self, bench: &mut Workbench) -> Vec<Rank> {
        let Self { op, size, extents: (m, k, n), options, dtype, dtypes, .. } = *self;
        let (blocks, nk) = (Blocks::new(m, size, self.counts.as_deref()), options.layout == WeightLayout::Nk);
        let (input_dtype, out_cols) =
            (dtypes[Role::Input].unwrap_or(dtype), if options.gated { n / 2 } else { n });
        // An input that is wider than the weight is a little off the integers, until it is rounded.
        let unit = if input_dtype == dtype { 1.0 } else { 1.0001 };
        let inputs = bench.random(input_dtype, size * m, if op.has_matmul() { k } else { n }, unit);
        let partials = bench.poisoned(DType::F32, size * m, n);
        let of_rank = |all: Matrix, rank: usize| all.slice_rows(rank * m..(rank + 1) * m);
        let multiply = |a, weight, packing: Option<Packing>, epilogue, out| match packing {
            Some(packing) => Kernel::QuantGemm(QuantGemm { epilogue, ..product(a, weight, packing, out) }),
            None => Kernel::Gemm(Gemm { epilogue, ..Gemm::new(a, weight, nk, out) }),
        };
        let ranks = Vec::from_iter((0..size).map(|rank| {
            let out_rows = if op.scatters_rows() { blocks.of(rank).len() } else { m };
            let input = if op.sums() { of_rank(inputs, rank) } else { inputs.slice_rows(blocks.of(rank)) };
            let (codes, packing) = self.recipe.map(|recipe| bench.quantised(recipe, rank, (k, n))).unzip();
            let mut operands = ByRole::from_fn(|role| {
                dtypes[role].map(|dtype| match role {
                    Role::Input => input,
                    Role::Weight if nk => codes.unwrap_or_else(|| bench.random(dtype, n, k, 1.0)),
                    Role::Weight => bench.random(dtype, k, n, 1.0),
                    Role::Bias | Role::NormWeight => bench.random(dtype, 1, n, 0.3),
                    Role::Residual => bench.random(dtype, out_rows, n, 0.7),
                    Role::Output => bench.poisoned(dtype, out_rows, out_cols),
                    Role::Gathered => bench.poisoned(dtype, m, k),
                    _ => panic!("no shape is known for the {role}"),
                })
            });
            if self.adds_in_place {
                operands[Role::Output] = operands[Role::Residual];
            }
            match operands[Role::Weight] {
                _ if !op.sums() => {}
                Some(weight) => {
                    bench.run(multiply(input, weight, packing, Epilogue::NONE, of_rank(partials, rank)))
                }
                None => bench.run(copy_or_convert(input, of_rank(partials, rank))),
            }
            let written = |role: Role| operands[role].filter(|_| role.is_written());
            let expected = ByRole::from_fn(|role| written(role).map(|old| bench.copy_as(old.dtype, old)));
            Rank { operands, expected, partial: of_rank(partials, rank), packing }
        }));
        for (rank, Rank { operands, expected, packing, .. }) in ranks.iter().enumerate() {
            let epilogue =
                Epilogue { bias: operands[Role::Bias], activation: options.activation, gated: options.gated };
            let (out, residual) = (expected[Role::Output].unwrap(), expected[Role::Residual]);
            if op.sums() {
                let first = partials.slice_rows(if op.scatters_rows() { blocks.of(rank) } else { 0..m });
                let norm = operands[Role::NormWeight].map(|weight| Norm { weight, eps: 1e-5, offset: 1.0 });
                bench.run(Kernel::Sum(Sum {
                    first,
                    count: size,
                    stride: m * n,
                    epilogue,
                    residual,
                    norm,
                    out,
                }));
                continue;
            }
            let gathered = bench.copy_as(dtype, of_rank(inputs, 0));
            let layout = packing.and_then(|packing| packing.row_layout());
            let a = layout.map_or(gathered, |layout| bench.poisoned(DType::U8, m, layout.bytes));
            for (owner, Rank { operands, packing, .. }) in
                ranks.iter().enumerate().filter(|_| layout.is_some())
            {
                let (from, to, packing) =
                    (gathered.slice_rows(blocks.of(owner)), a.slice_rows(blocks.of(owner)), packing.unwrap());
                let given =
                    packing.given_bytes().map(|bytes| operands[Role::Weight].unwrap().slice_cols(bytes));
                bench.run(Kernel::Quantise(Quantise { from, given, packing, to }));
            }
            let copy = Kernel::Copy { from: gathered, to: out };
            bench.run(
                operands[Role::Weight].map_or(copy, |weight| multiply(a, weight, *packing, epilogue, out)),
            );
            expected[Role::Gathered].into_iter().for_each(|kept| bench.run(copy_or_convert(gathered, kept)));
        }
        ranks
    }

    /// Takes all of a rank's tiles through one step. Returns whether there are several rows of them, several
    /// columns, and two steps to their sum.
    fn run(&self, compute: &mut Compute, index: usize, rank: &Rank, stages: KeptStages) -> Option<[bool; 3]> {
        let (mut request, m) = (Request::new(self.op), self.extents.0);
        (request.options, request.rows, request.counts) =
            (Options { packing: rank.packing, ..self.options }, Some(m), self.counts.as_deref());
        for (role, &matrix) in rank.operands.present() {
            // SAFETY: the matrix outlives the request, and nothing else uses it meanwhile.
            request.write(role, unsafe { TensorView::from_matrix(matrix, Device::Cpu, None).assume_mut() });
        }
        let place =
            RankInfo { rank: index, size: self.size, device: Device::Cpu, reduction: Reduction::Fast };
        let (problem, step) = (Problem::new(place, &request).unwrap(), stages.step);
        let tiling = Tiling::new(&problem, Arc::new(stages), 0)?;
        let mut asked = Vec::new();
        let mut kernel = |device: &mut dyn Primitives, rows: Range<usize>, to: Matrix| {
            assert_eq!(
                (Some(to.dtype), to.rows, to.cols),
                (self.options.partial, rows.len(), self.extents.2)
            );
            asked.extend(rows.clone());
            // SAFETY: both have the extents that were just checked.
            unsafe { device.launch(StreamRole::Main, &copy_or_convert(rank.partial.slice_rows(rows), to)) }
        };
        let operands = &mut request.operands(Some(&mut kernel));
        // SAFETY: the operands gave this problem, and all ranks run the same tiling.
        unsafe { tiling.run(&mut CpuPrimitives::new(compute, &mut NoTransport), operands) }.unwrap();
        let is_asked = self.options.partial.is_some() && step == StageStep::Fill && self.extents.2 > 0;
        assert_eq!(asked, Vec::from_iter(0..if is_asked { m } else { 0 }), "{self:?}");
        let two_steps = tiling.sums_in_two_steps(problem.blocks(self.counts.as_deref()));
        Some([tiling.row_tiles > 1, tiling.col_tiles > 1, two_steps])
    }
}

fn copy_or_convert(from: Matrix, to: Matrix) -> Kernel {
    if from.dtype == to.dtype {
        Kernel::Copy { from, to }
    } else {
        Kernel::Sum(Sum::convert(from, Epilogue::NONE, to))
    }
}

/// The calls that must come up, with whether they have a quantised input, a norm, a residual, several tiles of rows,
/// cut rows, and a sum in two steps. The test goes on until it has met them all, so that it does not rest on its seed.
fn due_kinds() -> HashSet<(Op, [bool; 6])> {
    let mut kinds = HashSet::new();
    let inputs = |op: Op| [(op, false), (op, op.has_matmul())];
    for (op, quantises) in [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllReduce, Op::ReduceScatter]
        .into_iter()
        .flat_map(inputs)
    {
        kinds
            .extend([(op, [quantises, true, true, true, true]), (op, [quantises, true, false, true, false])]);
    }
    let others =
        [Op::AllGather, Op::AllGatherMatmul, Op::AllGatherMatmulV2, Op::AllReduceWith, Op::ReduceScatterWith];
    kinds.extend(
        others
            .into_iter()
            .flat_map(inputs)
            .map(|(op, quantises)| (op, [quantises, false, false, true, false])),
    );
    let steps =
        |(op, [a, b, c, d, e]): (Op, [bool; 5])| [false, op.sums()].map(|two| (op, [a, b, c, d, e, two]));
    kinds.into_iter().flat_map(steps).collect()
}

#[test]
fn tiles_give_the_bits_of_whole_operands() {
    let bench =
        &mut Workbench { rng: Rng::with_seed(1), compute: Compute::new(1).unwrap(), memory: Vec::new() };
    let mut unseen = due_kinds();
    for round in 0..20_000 {
        if round >= 800 && unseen.is_empty() {
            break;
        }
        bench.memory.clear();
        let call = Call::new(bench);
        let (ranks, kept, mut tiles) = (call.ranks(bench), Arc::default(), HashSet::new());
        for step in [StageStep::Fill, StageStep::Reduce, StageStep::Drain] {
            for (index, rank) in ranks.iter().enumerate() {
                let stages = KeptStages { stages: Arc::clone(&kept), size: call.size, step };
                tiles.insert(call.run(&mut bench.compute, index, rank, stages));
            }
        }
        let [tiles] = Vec::from_iter(tiles)[..] else { panic!("the ranks' tiles differ: {call:?}") };
        let [has_norm, has_residual] =
            [Role::NormWeight, Role::Residual].map(|role| call.dtypes[role].is_some());
        let Some([has_row_tiles, cuts_rows, two_steps]) = tiles else {
            let gathers_twice = call.dtypes[Role::Gathered].is_some()
                && call.recipe.is_some_and(|recipe| recipe.input_scale.is_some());
            assert!(
                call.options.partial.is_some() || (has_norm && !has_residual) || gathers_twice,
                "no tiles for {call:?}"
            );
            continue;
        };
        let quantises = call.recipe.is_some_and(|recipe| recipe.input.is_some());
        unseen.remove(&(call.op, [quantises, has_norm, has_residual, has_row_tiles, cuts_rows, two_steps]));
        for Rank { operands, expected, .. } in &ranks {
            for (role, &expected) in expected.present() {
                // SAFETY: both are packed matrices of the workbench.
                let [got, expected] = [operands[role].unwrap(), expected]
                    .map(|matrix| unsafe { std::slice::from_raw_parts(matrix.ptr, matrix.bytes()) });
                assert!(got == expected, "the {role} differs: {call:?}");
            }
        }
    }
    assert!(unseen.is_empty(), "these never came up: {unseen:?}");
}
