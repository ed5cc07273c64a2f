//! Properties of all schedules, checked on addresses so that nothing of the builder is trusted.

use std::ptr::without_provenance_mut;

use super::*;
use crate::quant::{Codes, Format, InputCodes, InputFormat, Packing};
use crate::{
    Activation, ByRole, Collective, CollectiveKind, DType, Device, Epilogue, Gemm, Grid2d, Group, Kernel,
    Linear, Matrix, Need, NormOptions, Op, Operands, Primitives, Problem, RankInfo, Reduction, Request,
    Result, Role, Roles, Strategy, StreamRole, Sum, TensorView, WeightLayout,
};

const GPU: BackendCaps = BackendCaps {
    native_world: true,
    native_groups: true,
    native_uneven: true,
    // So small that it adds chunks at the tests' sizes.
    window_bytes: Some(1 << 16),
    always_exact: false,
    side_stream: true,
    max_chunk_bytes: None,
    peer_sums: PeerSums::UpTo(1 << 19),
};
const CPU: BackendCaps = BackendCaps {
    native_world: false,
    native_groups: false,
    native_uneven: false,
    window_bytes: None,
    always_exact: true,
    side_stream: false,
    max_chunk_bytes: Some(1 << 20),
    peer_sums: PeerSums::None,
};

const NPU: BackendCaps =
    BackendCaps { native_groups: false, native_uneven: false, window_bytes: None, side_stream: false, ..GPU };

fn random_caps(rng: &mut fastrand::Rng) -> BackendCaps {
    [GPU, GPU, NPU, CPU, CPU][rng.usize(..5)]
}

/// A matrix at an address of its own, which is never read.
fn matrix(slot: usize, dtype: DType, (rows, cols): (usize, usize), packed: bool) -> Matrix {
    Matrix { ptr: without_provenance_mut(slot << 40), dtype, rows, cols, pitch: cols + usize::from(!packed) }
}

fn view(matrix: Matrix) -> TensorView<'static> {
    // SAFETY: no test here touches the elements.
    unsafe { TensorView::from_matrix(matrix, Device::Cpu, None) }
}

fn random_format(rng: &mut fastrand::Rng) -> Format {
    let is_static = rng.bool();
    let input = InputFormat { codes: InputCodes::Int8, is_static, has_zero_point: is_static && rng.bool() };
    let (group, input) = (rng.u32(..4).try_into().ok(), (rng.usize(..4) > 0).then_some(input));
    Format { codes: Codes::Int8, block_rows: None, group, has_zero_point: false, input }
}

/// One call on all ranks, which differ in all that they may differ in.
fn random_problems(rng: &mut fastrand::Rng, most_rows: usize) -> Vec<Problem> {
    let op = Op::ALL[rng.usize(..=Op::AllReduceWith as usize)];
    let (ag_dim, rs_dim) = (rng.usize(1..=4), rng.usize(1..=4));
    let grid = (op == Op::AllGatherMatmulReduceScatter).then(|| Grid2d::new(ag_dim, rs_dim, rng.bool()));
    let size = if grid.is_some() { ag_dim * rs_dim } else { rng.usize(1..=8) };
    let m = rng.usize(..=most_rows).next_multiple_of(grid.map_or(1, Grid2d::cells));
    let (dtype, reduction) = (DType::FLOATS[rng.usize(..3)], Reduction::ALL[rng.usize(..2)]);
    let (uneven, activation, gated) =
        (rng.bool(), Activation::ALL[rng.usize(..2)], op.takes_gate() && rng.bool());
    let format = (op.has_matmul() && rng.bool()).then(|| random_format(rng));
    let stated = ByRole::from_fn(|role| {
        let is_given = role.need(op) == Need::Always || (role.need(op) == Need::Optional && rng.bool());
        let may_be_wide =
            (op.has_matmul() && format.is_none()) || ((op.has_matmul() || op.sums()) && role != Role::Input);
        is_given.then(|| if may_be_wide && rng.usize(..4) == 0 { DType::F32 } else { dtype })
    });
    let norm = stated[Role::NormWeight].map(|_| NormOptions::new(1e-6, 0.0));
    let widths: Vec<_> = (0..2 * size).map(|_| [0, 1, 5, 8, 20_000][rng.usize(..5)]).collect();
    let problem = |rank| {
        let place = RankInfo { rank, size, device: Device::Cpu, reduction };
        let (k_from, n_from) = match grid.map(|grid| grid.groups(rank)) {
            _ if !uneven || !op.has_matmul() => (0, 0),
            Some((gather, scatter)) => (gather.first, scatter.first),
            None if op.sums() => (rank, 0),
            None => (0, rank),
        };
        let (k, n) = (widths[k_from], widths[size + n_from] * if gated { 2 } else { 1 });
        let mut request = Request::new(op);
        if op.has_matmul() {
            let layout = WeightLayout::ALL[rng.usize(..2)];
            let stored = if layout == WeightLayout::Nk { (n, k) } else { (k, n) };
            let linear = Linear::new(view(matrix(2, dtype, stored, true)), layout);
            request = linear.activation(activation).gated(gated).uneven(uneven).outline(op, m, grid);
            if let Some(format) = format {
                let packing = Packing { format, k: k as u32, n: n as u32, layout: 0, bytes: 256 + k * n };
                request.options.packing = Some(packing);
                request.read(Role::Weight, view(matrix(2, DType::U8, (1, packing.bytes), true)));
            }
        } else {
            (request.rows, request.cols) = (Some(m), Some(n));
        }
        (request.stated, request.options.norm) = (stated, norm);
        if op.kernel_writes_partials() {
            (request.stated[Role::Output], request.options.partial) = (Some(dtype), Some(DType::F32));
        }
        let problem = Problem::of_outline(place, &request).unwrap();
        let is_like_output = |role| problem.has(role) && problem.spec(role) == problem.spec(Role::Output);
        let in_place = op == Op::AllReduce && is_like_output(Role::Input) && rng.bool();
        let residual_is_output = is_like_output(Role::Residual) && norm.is_none() && rng.bool();
        let mut packed =
            Roles::from_fn(|role| matches!(role, Role::Weight | Role::Bias | Role::NormWeight) || rng.bool());
        for (role, is_output) in [(Role::Input, in_place), (Role::Residual, residual_is_output)] {
            packed[role] = packed[if is_output { Role::Output } else { role }];
        }
        Problem { in_place, residual_is_output, packed, ..problem }
    };
    (0..size).map(problem).collect()
}

/// Half the time, where the op takes them: counts from nearly even to all on one rank.
fn random_counts(rng: &mut fastrand::Rng, problem: &Problem) -> Option<Vec<usize>> {
    if !problem.op().takes_counts() || rng.bool() {
        return None;
    }
    let (blocks, size) = (problem.blocks(None), problem.place().size);
    let mut counts = Vec::from_iter((0..size).map(|index| blocks.of(index).len()));
    let favoured = rng.usize(..size);
    for _ in 0..rng.usize(..4 * size) {
        let from = rng.usize(..size);
        let moved = if rng.bool() { counts[from] } else { rng.usize(..=counts[from]) };
        counts[from] -= moved;
        counts[if rng.bool() { favoured } else { rng.usize(..size) }] += moved;
    }
    Some(counts)
}

fn with_counts(problem: &Problem, counts: &Option<Vec<usize>>) -> Problem {
    Problem { own_count: counts.as_ref().map(|counts| counts[problem.place().rank]), ..*problem }
}

/// The steps that a call takes, kept as a schedule even if it has counts.
fn schedule_of(
    problem: &Problem,
    counts: &Option<Vec<usize>>,
    caps: &BackendCaps,
    strategy: Option<Strategy>,
) -> Schedule {
    ops::compose(&with_counts(problem, counts), counts.as_deref(), caps, caps.resolve(problem, strategy))
}

fn random_strategy(rng: &mut fastrand::Rng) -> Option<Strategy> {
    let overlapped = Strategy::Overlapped {
        chunks: rng.usize(1..=9),
        window: rng.bool(),
        one_stream: rng.usize(..4) == 0,
    };
    [None, Some(Strategy::Unfused), Some(Strategy::Fused), Some(overlapped)][rng.usize(..6).min(3)]
}

struct Access {
    stream: usize,
    clock: [usize; 3],
    matrix: Matrix,
    writes: bool,
}

/// A device that only notes which bytes each step touches, and what is known to precede it.
#[derive(Default)]
struct Recorder {
    clocks: [[usize; 3]; 3],
    events: std::collections::HashMap<usize, [usize; 3]>,
    accesses: Vec<Access>,
}

impl Recorder {
    fn step(&mut self, stream: StreamRole, reads: &[Matrix], writes: &[Matrix]) {
        let stream = stream as usize;
        self.clocks[stream][stream] += 1;
        let all =
            reads.iter().map(|&matrix| (matrix, false)).chain(writes.iter().map(|&matrix| (matrix, true)));
        self.accesses.extend(all.map(|(matrix, writes)| Access {
            stream,
            clock: self.clocks[stream],
            matrix,
            writes,
        }));
    }

    fn has_hazard(&self) -> bool {
        self.accesses.iter().enumerate().any(|(index, later)| {
            self.accesses[..index].iter().any(|earlier| {
                later.clock[earlier.stream] < earlier.clock[earlier.stream]
                    && (earlier.writes || later.writes)
                    && earlier.matrix.overlaps(&later.matrix)
            })
        })
    }
}

impl Primitives for Recorder {
    unsafe fn launch(&mut self, stream: StreamRole, kernel: &Kernel) -> Result<()> {
        let reads: Vec<_> = match *kernel {
            Kernel::Gemm(gemm) if gemm.batch.count > 1 => {
                // SAFETY: the recorder touches no memory.
                let single = |index| unsafe { self.launch(stream, &Kernel::Gemm(gemm.single(index))) };
                return (0..gemm.batch.count).try_for_each(single);
            }
            Kernel::Gemm(gemm) => [gemm.a, gemm.b].into_iter().chain(gemm.epilogue.bias).collect(),
            Kernel::QuantGemm(gemm) => {
                [gemm.a, gemm.weight].into_iter().chain(gemm.given).chain(gemm.epilogue.bias).collect()
            }
            Kernel::Quantise(quantise) => [quantise.from].into_iter().chain(quantise.given).collect(),
            Kernel::Sum(sum) => (0..sum.count)
                .map(|index| sum.first.offset(index * sum.stride))
                .chain(sum.epilogue.bias)
                .chain(sum.norm.map(|norm| norm.weight))
                .collect(),
            Kernel::Softmax(softmax) => vec![softmax.scores],
            Kernel::Copy { from, to } => {
                assert_eq!((from.dtype, from.cols), (to.dtype, to.cols));
                vec![from]
            }
        };
        let residual = if let Kernel::Sum(sum) = kernel { sum.residual } else { None };
        self.step(stream, &reads, &Vec::from_iter(residual.into_iter().chain([kernel.output()])));
        Ok(())
    }

    unsafe fn communicate(
        &mut self,
        stream: StreamRole,
        collective: &Collective,
        buffers: &Buffers,
    ) -> Result<()> {
        let (reads, writes): (Vec<_>, Vec<_>) = match collective {
            Collective::Native(call) => {
                (vec![buffers.resolve(call.send)], vec![buffers.resolve(call.receive)])
            }
            Collective::Uneven { kind, own, blocks } => {
                let own = Vec::from_iter(Some(buffers.resolve(*own)).filter(|own| !own.is_empty()));
                let blocks = blocks.iter().map(|block| buffers.resolve(block.region)).collect();
                if *kind == CollectiveKind::AllGather { (own, blocks) } else { (blocks, own) }
            }
            Collective::SendRecv { sends, receives } => [sends, receives]
                .map(|messages| messages.iter().map(|message| buffers.resolve(message.region)).collect())
                .into(),
        };
        assert!(reads.iter().chain(&writes).all(|matrix| matrix.is_packed() && !matrix.is_empty()));
        self.step(stream, &reads, &writes);
        Ok(())
    }

    unsafe fn peer_sum(&mut self, stream: StreamRole, sum: &Sum) -> Result<()> {
        assert!(sum.count == 1 && !sum.out.is_empty());
        // SAFETY: the recorder touches no memory.
        unsafe { self.launch(stream, &Kernel::Sum(*sum)) }
    }

    fn record(&mut self, stream: StreamRole, event: usize) -> Result<()> {
        assert!(self.events.insert(event, self.clocks[stream as usize]).is_none());
        Ok(())
    }

    fn wait(&mut self, stream: StreamRole, event: usize) -> Result<()> {
        let clock = &mut self.clocks[stream as usize];
        *clock = std::array::from_fn(|stream| clock[stream].max(self.events[&event][stream]));
        Ok(())
    }
}

fn without_step(schedule: &Schedule, index: usize) -> Schedule {
    let mut broken = schedule.clone();
    broken.steps.remove(index);
    broken
}

/// Whether two unordered steps touch the same bytes with a write. The caller's work before and
/// after the call counts as writing everything.
fn has_hazard(problem: &Problem, schedule: &Schedule) -> bool {
    let workspace = matrix(6, DType::F16, (1, schedule.workspace_bytes() / 2), true);
    let writes = problem.op().sums();
    let mut user_kernel = |device: &mut dyn Primitives, _, matrix: Matrix| {
        let nothing = Matrix { rows: 0, ..matrix };
        let (from, to) = if writes { (nothing, matrix) } else { (matrix, nothing) };
        // SAFETY: the recorder touches no memory.
        unsafe { device.launch(StreamRole::Main, &Kernel::Copy { from, to }) }
    };
    let matrices = ByRole::from_fn(|role| {
        let role = if role == Role::Input && problem.in_place { Role::Output } else { role };
        let role = if role == Role::Residual && problem.residual_is_output { Role::Output } else { role };
        let spec = problem.spec(role);
        matrix(role as usize + 16, spec.dtype, spec.shape, problem.packed()[role])
    });
    let mut operands =
        Operands { matrices, owners: ByRole::default(), counts: None, user_kernel: Some(&mut user_kernel) };
    let everything = [&matrices.0[..], &[workspace]].concat();
    let mut recorder = Recorder::default();
    recorder.step(StreamRole::Main, &[], &everything);
    // SAFETY: the recorder touches no memory.
    unsafe { schedule.run(&mut recorder, &mut operands, workspace.ptr) }.unwrap();
    recorder.step(StreamRole::Main, &[], &everything);
    let past_workspace = matrix(6, DType::F16, (1, 1 << 38), true).offset(workspace.cols);
    assert!(!recorder.accesses.iter().any(|access| access.matrix.overlaps(&past_workspace)));
    recorder.has_hazard()
}

#[test]
fn unordered_steps_never_touch_the_same_bytes() {
    let mut rng = fastrand::Rng::with_seed(2);
    for round in 0..600 {
        let (caps, strategy) = (random_caps(&mut rng), random_strategy(&mut rng));
        let problems = random_problems(&mut rng, if round % 8 == 0 && caps != CPU { 3000 } else { 40 });
        let counts = random_counts(&mut rng, &problems[0]);
        for problem in problems {
            let schedule = schedule_of(&problem, &counts, &caps, strategy);
            assert!(
                !has_hazard(&with_counts(&problem, &counts), &schedule),
                "{problem:?} {counts:?}\n{schedule}"
            );
        }
    }
}

#[test]
fn deleting_any_wait_makes_a_hazard() {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut deleted = 0;
    for _ in 0..300 {
        let problem = random_problems(&mut rng, 60)[0];
        let ((m, k, n), place) = (problem.extents(), problem.place());
        // With less than an element for each step, a wait may have no bytes to protect.
        if m < 4 * place.size || n < place.size || (k == 0 && problem.op().has_matmul()) {
            continue;
        }
        let schedule = Schedule::new(
            &problem,
            &GPU,
            Some(Strategy::Overlapped { chunks: rng.usize(2..=5), window: rng.bool(), one_stream: false }),
        );
        for (index, step) in schedule.steps().iter().enumerate() {
            if matches!(step.action, Action::Wait(_)) {
                assert!(has_hazard(&problem, &without_step(&schedule, index)), "step {index} of\n{schedule}");
                deleted += 1;
            }
        }
    }
    assert!(deleted > 300, "only {deleted} waits were tried");
}

#[test]
fn an_epilogue_waits_for_the_step_that_writes_its_operand() {
    for in_gemm in [false, true] {
        let mut graph = graph::Graph::new();
        let problem = llama_problem(Op::PureMatmul, 1, 1);
        let mut steps = builder::Builder::new(&mut graph, &problem);
        let [a, b, out, from, bias] = [(); 5].map(|()| steps.workspace(DType::F32, 1, 1));
        let epilogue = Epilogue { bias: Some(bias), ..Epilogue::NONE };
        steps.copy(StreamRole::Comm, from, bias);
        let gemm = Kernel::Gemm(Gemm { epilogue, ..Gemm::new(a, b, false, out) });
        steps.kernel(
            StreamRole::Main,
            if in_gemm { gemm } else { Kernel::Sum(Sum::convert(a, epilogue, out)) },
        );
        let bytes = steps.workspace_bytes;
        let schedule = graph.into_schedule(Strategy::Unfused, (bytes, 0));
        assert!(!has_hazard(&problem, &schedule), "{schedule}");
    }
}

/// An operand that validation accepts and no step touches would be ignored silently.
#[test]
fn every_operand_is_used() {
    let mut rng = fastrand::Rng::with_seed(6);
    let mut checked = Vec::new();
    for _ in 0..600 {
        let (caps, strategy) = (random_caps(&mut rng), random_strategy(&mut rng));
        for problem in random_problems(&mut rng, 40) {
            let (roles, problem) =
                (problem.roles(), Problem { in_place: false, residual_is_output: false, ..problem });
            let is_empty = |role| matches!(problem.spec(role).shape, (0, _) | (_, 0));
            if roles.iter().any(is_empty) {
                continue;
            }
            let text = format!("{:?}", Schedule::new(&problem, &caps, strategy).steps);
            for role in roles.iter() {
                assert!(text.contains(&format!("{:?}", Buffer::Operand(role))), "no {role} in {problem:?}");
                checked.push(role);
            }
        }
    }
    assert!(Role::all().all(|role| checked.contains(&role)));
}

#[test]
fn all_ranks_issue_matching_collectives() {
    let mut rng = fastrand::Rng::with_seed(4);
    let mut windowed = 0;
    for round in 0..1500 {
        let (caps, strategy) = (random_caps(&mut rng), random_strategy(&mut rng));
        let (caps, strategy) =
            if round % 5 == 0 { (GPU, Some(Strategy::windowed(3))) } else { (caps, strategy) };
        let problems = random_problems(&mut rng, if round % 4 == 0 { 9000 } else { 40 });
        let counts = random_counts(&mut rng, &problems[0]);
        let collectives = |problem| -> Vec<Collective> {
            let steps = schedule_of(problem, &counts, &caps, strategy).steps.into_iter();
            steps
                .filter_map(|step| {
                    if let Action::Collective(collective) = step.action { Some(collective) } else { None }
                })
                .collect()
        };
        let all: Vec<_> = problems.iter().map(collectives).collect();
        // A vendor's kernel finds its peers' buffers at its own offsets.
        let in_window = |collectives: &Vec<Collective>| -> Vec<_> {
            let large_buffer = |collective: &Collective| {
                let Collective::Native(call) = collective else { return None };
                let [send, receive] =
                    [call.send, call.receive].map(|it| matches!(it.buffer, Buffer::Window { .. }));
                assert_eq!(send, receive, "{problems:?}");
                send.then_some(if call.kind == CollectiveKind::AllGather { call.receive } else { call.send })
            };
            collectives.iter().map(large_buffer).enumerate().filter(|(_, it)| it.is_some()).collect()
        };
        assert!(all.iter().all(|own| in_window(own) == in_window(&all[0])), "{problems:?}");
        let window_bytes = |problem| schedule_of(problem, &counts, &caps, strategy).window_bytes();
        let first = window_bytes(&problems[0]);
        assert!(
            problems.iter().all(|problem| window_bytes(problem) == first)
                && first <= caps.window_bytes.unwrap_or(0)
        );
        windowed += usize::from(first > 0);
        // All that a peer sum's protocol rests on.
        let peer_sum = |problem| match schedule_of(problem, &counts, &caps, strategy).steps.pop()?.action {
            Action::PeerSum(Sum { first, norm, .. }) => {
                Some((first.dtype, first.rows, first.cols, norm.is_some()))
            }
            Action::Kernel(_) | Action::Collective(_) | Action::UserKernel { .. } => None,
            Action::Record(_) | Action::Wait(_) => None,
        };
        assert!(problems.iter().all(|problem| peer_sum(problem) == peer_sum(&problems[0])), "{problems:?}");
        // What `rank` expects of `peer`, in order: the kind of each step, and the bytes out and in.
        let between = |rank: usize, peer: usize| -> Vec<(_, usize, usize)> {
            let with_peer = |group: &Group| (0..group.size).any(|index| group.member(index) == peer);
            let bytes = |messages: &[crate::Message]| {
                messages
                    .iter()
                    .filter(|message| message.peer == peer)
                    .map(|message| message.region.bytes())
                    .sum()
            };
            let steps = all[rank].iter().filter_map(|collective| match collective {
                Collective::Native(crate::NativeCollective { kind, group, send, .. }) => {
                    with_peer(group).then(|| (Some(*kind), send.bytes(), send.bytes()))
                }
                Collective::Uneven { kind, blocks, .. } => {
                    let weighted = blocks.iter().map(|block| (block.peer + 1) * block.region.bytes()).sum();
                    Some((Some(*kind), weighted, weighted))
                }
                Collective::SendRecv { sends, receives } => Some((None, bytes(sends), bytes(receives))),
            });
            steps.collect()
        };
        for (rank, problem) in problems.iter().enumerate() {
            for peer in 0..rank {
                let mirrored: Vec<_> =
                    between(peer, rank).into_iter().map(|(kind, out, back)| (kind, back, out)).collect();
                assert_eq!(between(rank, peer), mirrored, "{problem:?}");
            }
        }
    }
    assert!(windowed > 20, "only {windowed} calls used a window");
}

#[test]
fn a_reservation_covers_every_smaller_call() {
    let mut rng = fastrand::Rng::with_seed(5);
    for round in 0..500 {
        let caps = random_caps(&mut rng);
        let problems = random_problems(&mut rng, if round % 2 == 0 { 20_000 } else { 60 });
        let problem = problems[rng.usize(..problems.len())];
        let strategies = caps.strategies(&problem);
        let reserved = strategies[rng.usize(..strategies.len())];
        let largest = caps.largest_schedules(&problem, (caps != CPU).then_some(reserved));
        let bytes = largest.iter().map(Schedule::workspace_bytes).max().unwrap();
        let events = largest.iter().map(Schedule::events).max().unwrap();
        let unit = problem.grid().map_or(1, Grid2d::cells);
        for _ in 0..6 {
            let rows = problem.extents().0 >> rng.usize(..4).pow(2);
            let smaller = problem.with_rows(rng.usize(rows / 2..=rows) / unit * unit);
            if let Some(counts) = random_counts(&mut rng, &smaller) {
                let counted = with_counts(&smaller, &Some(counts.clone()));
                let needed =
                    CountedCalls::new(caps, counts.len()).workspace_bytes(&counted, None, Some(&counts));
                assert!(needed <= bytes, "{bytes} for {problem:?}\n{smaller:?} {counts:?}");
            }
            let covered = if caps == CPU { caps.strategies(&smaller) } else { vec![reserved] };
            for strategy in covered.into_iter().map(Some).chain([None]) {
                let schedule = Schedule::new(&smaller, &caps, strategy);
                assert!(
                    schedule.workspace_bytes() <= bytes,
                    "{bytes} for {problem:?}\n{smaller:?} {strategy:?}"
                );
                assert!(caps == CPU || schedule.events() <= events, "{events} for {problem:?}\n{schedule}");
            }
        }
    }
}

fn llama_problem(op: Op, size: usize, m: usize) -> Problem {
    let place = RankInfo { rank: 0, size, device: Device::Cpu, reduction: Reduction::Fast };
    let linear = Linear::nk(view(matrix(2, DType::BF16, (8192, 4096), true)));
    let packed = Roles::from_fn(|_| true);
    Problem::of_outline(place, &linear.outline(op, m, None)).unwrap().with_packed(packed)
}

#[test]
fn the_default_is_one_matmul_and_one_collective_and_overlap_is_a_candidate_only_for_many_rows() {
    for op in [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul] {
        let decode = Schedule::new(&llama_problem(op, 8, 64), &GPU, None);
        assert_eq!((decode.steps().len(), decode.events()), (2, 0), "{decode}");
        for size in [2, 3, 4, 8] {
            let problem = llama_problem(op, size, 4096);
            assert_eq!(Schedule::new(&problem, &GPU, None).strategy(), Strategy::Unfused);
            assert!(
                !GPU.candidates(&problem).is_empty() && GPU.candidates(&problem.with_rows(256)).is_empty()
            );
            assert!(GPU.strategies(&problem).contains(&Strategy::overlapped(2)), "{op} on {size}");
        }
    }
}

#[test]
fn a_prefill_is_one_collective_of_all_ranks_and_about_one_matmul_for_each_chunk_at_any_rows() {
    let caps = BackendCaps { window_bytes: Some(64 << 20), ..GPU };
    for op in [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul] {
        let candidates = caps.candidates(&llama_problem(op, 8, 4096));
        assert_eq!(candidates, [Strategy::windowed(5), Strategy::windowed(3), Strategy::overlapped(5)]);
        for (m, strategy) in
            [4096, 4093, 3001].into_iter().flat_map(|m| [(m, candidates[0]), (m, candidates[2])])
        {
            let schedule = Schedule::new(&llama_problem(op, 8, m), &caps, Some(strategy));
            let text = schedule.to_string();
            let on_comm = text.lines().filter(|line| line.starts_with("Comm") && !line.contains("event"));
            assert!(on_comm.clone().all(|line| line.contains("all-") || line.contains("reduce-")), "{text}");
            assert_eq!((on_comm.count(), text.matches("matmul").count()), (5, 5), "{text}");
            assert!(text.matches("copy").count() <= 15 && !text.contains("uneven"), "{text}");
            assert_eq!(text.contains("matmul 8 x"), m == 4096 && op != Op::MatmulAllReduce, "{text}");
        }
        let longest = Schedule::new(&llama_problem(op, 8, 1 << 17), &caps, Some(candidates[0]));
        assert_eq!(longest.window_bytes(), 64 << 20);
    }
}

#[test]
fn a_peer_sum_is_offered_up_to_its_limit_and_is_the_only_plan_where_nothing_else_communicates() {
    let (within, beyond) = [64, 65].map(|m| llama_problem(Op::MatmulAllReduce, 8, m)).into();
    let fused = Schedule::new(&within, &GPU, Some(Strategy::Fused));
    assert!(fused.has_peer_sum() && fused.steps().len() == 2, "{fused}");
    assert_eq!(Schedule::new(&within, &GPU, None).strategy(), Strategy::Unfused);
    assert_eq!(Schedule::new(&beyond, &GPU, Some(Strategy::Fused)).strategy(), Strategy::Unfused);
    for offered in [BackendCaps::candidates, BackendCaps::strategies] {
        assert_eq!([within, beyond].map(|it| offered(&GPU, &it).contains(&Strategy::Fused)), [true, false]);
    }

    let (only, large) = (BackendCaps { peer_sums: PeerSums::Always, ..GPU }, within.with_rows(4096));
    assert_eq!((only.candidates(&large), only.strategies(&large)), (vec![], vec![Strategy::Fused]));
    for strategy in [None, Some(Strategy::Unfused), Some(Strategy::overlapped(2))] {
        assert!(Schedule::new(&large, &only, strategy).has_peer_sum());
        assert!(only.largest_schedules(&large, strategy).iter().all(Schedule::has_peer_sum));
    }
}

#[test]
fn a_gather_of_quantised_rows_sends_about_half_the_bytes() {
    let sent = |problem: &Problem, strategy| -> usize {
        let schedule = Schedule::new(problem, &GPU, Some(strategy));
        let bytes = |step: &Step| match &step.action {
            Action::Collective(Collective::Native(call)) => call.send.bytes(),
            Action::Collective(Collective::Uneven { own, .. }) => own.bytes(),
            Action::Collective(Collective::SendRecv { sends, .. }) => {
                sends.iter().map(|it| it.region.bytes()).sum()
            }
            Action::Kernel(_) | Action::PeerSum(_) | Action::UserKernel { .. } => 0,
            Action::Record(_) | Action::Wait(_) => 0,
        };
        schedule.steps().iter().map(bytes).sum()
    };
    let floats = llama_problem(Op::AllGatherMatmul, 2, 64);
    let input = Some(InputFormat { codes: InputCodes::Fp8, is_static: false, has_zero_point: false });
    let format = Format {
        codes: Codes::Fp8,
        block_rows: None,
        group: 128.try_into().ok(),
        has_zero_point: false,
        input,
    };
    let mut quantised = floats;
    quantised.options.packing = Some(Packing { format, k: 4096, n: 8192, layout: 0, bytes: 1 << 25 });
    for strategy in [Strategy::Unfused, Strategy::overlapped(2)] {
        assert_eq!([sent(&floats, strategy), sent(&quantised, strategy)], [32 * 8192, 32 * (4096 + 32 * 4)]);
    }
}

#[test]
fn a_bounded_profile_needs_no_more_workspace_for_more_rows() {
    for op in [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul] {
        let bytes = |m| Schedule::new(&llama_problem(op, 4, m), &CPU, None).workspace_bytes();
        assert!(bytes(163_840) <= bytes(16_384), "{op}");
    }
}

#[test]
fn a_gathers_workspace_does_not_grow_with_the_domain() {
    let bytes =
        |size| Schedule::new(&llama_problem(Op::AllGatherMatmul, size, 16_384), &CPU, None).workspace_bytes();
    assert!(bytes(128) <= bytes(4));
}

#[test]
fn a_ranks_steps_and_received_bytes_do_not_grow_with_the_domain() {
    for op in [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul] {
        for (size, m) in [(16, 1), (128, 1), (128, 5), (16, 1024), (128, 1024)] {
            let schedule = Schedule::new(&llama_problem(op, size, m), &CPU, None);
            let received = Vec::from_iter(schedule.steps().iter().filter_map(|step| {
                let Action::Collective(Collective::SendRecv { receives, .. }) = &step.action else {
                    return None;
                };
                Some(receives.iter().map(|message| message.region.bytes()).sum::<usize>())
            }));
            // A scatter's block has at least one row, of which its owner gets every rank's part.
            let partial_bytes = if op.scatters_rows() { m.max(size) } else { m } * 8192 * 4;
            assert!(received.len() <= 4 && received.iter().sum::<usize>() <= 2 * partial_bytes, "{schedule}");
        }
    }
}

#[test]
fn the_most_rows_give_a_schedule_of_bounded_length() {
    for op in [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul] {
        let schedule = Schedule::new(&llama_problem(op, 4, crate::limits::MAX_EXTENT), &CPU, None);
        assert!(schedule.steps().len() < 16 << 10, "{op}");
    }
}

#[test]
fn a_schedule_prints_its_steps() {
    let text = Schedule::new(&llama_problem(Op::MatmulAllReduce, 2, 1), &GPU, None).to_string();
    let expected = "Unfused, 0 bytes of workspace\n\
                    Main  matmul Input[0..1, 0..4096] -> Output[0..1, 0..8192]\n\
                    Main  all-reduce Output[0..1, 0..8192] -> Output[0..1, 0..8192]\n";
    assert_eq!(text, expected);
}
