//! Every plan that a tuner could pick, and the event waits in them.

use coc_core::{Kernel, Plan, PlanConfig, Problem, RankInfo, Strategy};
use coc_ops::__private::EngineStream;
use coc_ops::{Backend, Context, DType, Device, Linear, Op, Reduction, Stream, TensorView};

use crate::job::{Job, Operands, assert_close};
use crate::support::{backends, count, cuda, drop_event_wait, growth, ranks, role, stall, this_test};

const COLLECTIVE_OPS: &[Op] = Op::FUSED.split_at(1).1;

fn enqueue(plan: &dyn Plan, operands: &Operands, stream: Option<Stream>) {
    // SAFETY: the plan is that of these operands, which are owned tensors.
    unsafe { plan.enqueue(&mut operands.call().operands(None), stream) }.unwrap();
}

#[test]
fn every_choice_gives_what_the_cpu_gives_also_from_a_graph() {
    for (size, reduction, dtype, margin, has_keywords) in [
        (2, Reduction::Fast, DType::F32, 0, false),
        (2, Reduction::Fast, DType::BF16, 0, true),
        (3, Reduction::Exact, DType::F16, 0, false),
        (3, Reduction::Exact, DType::BF16, 1, true),
        (4, Reduction::Fast, DType::BF16, 3, false),
        (6, Reduction::Exact, DType::BF16, 1, false),
    ] {
        let jobs = Op::FUSED.map(|op| {
            let m = if op == Op::AllGatherMatmulReduceScatter { 18 * size } else { 9 * size + 1 };
            let job = Job {
                dtype,
                margin,
                ..if has_keywords { Job::with_keywords(op, m)[1] } else { Job::new(op, m) }
            };
            (job, job.expected(size, 2))
        });
        backends(Backend::Cuda, size, reduction, |rank, backend, ctx| {
            let stream = EngineStream::new(ctx.device()).unwrap();
            for (job, expected) in &jobs {
                let mut operands = job.at(ctx, RankInfo { rank, size, device: ctx.device(), reduction });
                let problem = operands.problem(rank, size, reduction);
                let choices = backend.choices(&problem);
                assert!(choices.len() >= if job.op == Op::PureMatmul { 4 } else { 16 }, "{choices:?}");
                backend.reserve(&problem, None).unwrap();
                // Each strategy and each algorithm, but not all their pairs.
                for choice in
                    choices.into_iter().filter(|c| c.algorithm == 0 || c.strategy == Strategy::Unfused)
                {
                    let plan = backend.plan(&problem, Some(choice)).unwrap();
                    operands.fill(ctx, 0);
                    let [split] = growth([c"split products"], || enqueue(&*plan, &operands, None));
                    assert_eq!(split > 0, choice.algorithm > 0, "the algorithm must reach cuBLASLt");
                    println!("rank {rank} checks {choice:?} and its replay");
                    assert_close(&operands.results(ctx).unwrap(), &expected[rank][0], *job);

                    let capture = || {
                        enqueue(&*plan, &operands, Some(stream.handle()));
                        Ok(())
                    };
                    let graph = stream.capture(capture).unwrap();
                    operands.fill(ctx, 1);
                    // SAFETY: the operands and the backend outlive the wait.
                    unsafe { graph.launch() }.and_then(|()| stream.synchronize()).unwrap();
                    assert_close(&operands.results(ctx).unwrap(), &expected[rank][1], *job);
                }
            }
        });
    }
}

#[test]
fn nothing_overlaps_by_default_and_a_prefills_candidates_use_three_streams() {
    for size in [2, 4] {
        backends(Backend::Cuda, size, Reduction::Fast, |rank, backend, _| {
            let (device, address) = (Device::Cuda(rank), std::ptr::without_provenance(256));
            // SAFETY: the weight is only planned for.
            let weight =
                unsafe { TensorView::from_raw_parts(device, address, DType::BF16, &[8192, 7168], None) };
            let place = RankInfo { rank, size, device, reduction: Reduction::Fast };
            for &op in COLLECTIVE_OPS {
                let grid = Job::new(op, 0).grid(size);
                let problem = |m| {
                    Problem::of_outline(place, &Linear::nk(weight.clone().unwrap()).outline(op, m, grid))
                        .unwrap()
                };
                let default = backend.plan(&problem(4096), None).unwrap().to_string();
                assert!(default.starts_with("Unfused") && !default.contains("event"), "{op}: {default}");
                let candidates = backend.candidates(&problem(4096)).unwrap();
                assert_eq!(candidates.len(), 2, "{op}");
                for candidate in candidates {
                    let plan = backend.plan(&problem(4096), Some(candidate)).unwrap().to_string();
                    assert!(
                        ["Main  matmul", "Side  matmul", "Comm  "].iter().all(|step| plan.contains(step)),
                        "{plan}"
                    );
                }
            }
        });
    }
}

/// Runs an overlapped call, between other work on its operands, with one of rank 0's waits left out.
/// Gives the number of waits in that call.
fn run_without_wait(op: Op, reduction: Reduction, left_out: Option<i32>) -> i64 {
    let size = if op == Op::AllGatherMatmulReduceScatter { 4 } else { 3 };
    let choice = PlanConfig::from(Strategy::overlapped(4));
    backends(Backend::Cuda, size, reduction, |rank, backend, ctx| {
        let operands = Job::new(op, 24).at(ctx, RankInfo { rank, size, device: ctx.device(), reduction });
        let plan = backend.plan(&operands.problem(rank, size, reduction), Some(choice)).unwrap();
        let overwrite_operands = || {
            for tensor in [&operands.input, &operands.weight, &operands.output] {
                let fill = coc_core::Sum::fill(coc_core::Epilogue::NONE, tensor.view().matrix());
                // SAFETY: the tensor is owned.
                unsafe { backend.launch(&Kernel::Sum(fill), &[tensor.view().owner()], None) }.unwrap();
            }
        };
        enqueue(&*plan, &operands, None);
        backend.synchronize().unwrap();
        // Work that the host has seen end would order what follows it.
        stall(rank, true);
        overwrite_operands();
        let before = count(c"event waits");
        left_out.filter(|_| rank == 0).into_iter().for_each(drop_event_wait);
        enqueue(&*plan, &operands, None);
        let waits = count(c"event waits") - before;
        assert_eq!(waits as usize, plan.to_string().matches("wait for").count());
        overwrite_operands();
        enqueue(&*plan, &operands, None);
        stall(rank, false);
        backend.synchronize().unwrap();
        waits
    })[0]
}

#[test]
fn deleting_any_one_event_wait_is_caught() {
    let cases =
        COLLECTIVE_OPS.iter().flat_map(|&op| [Reduction::Fast, Reduction::Exact].map(|mode| (op, mode)));
    // The mode changes only schedules that may use the vendor's sum.
    let cases: Vec<_> = cases
        .filter(|&(op, mode)| {
            mode == Reduction::Fast || matches!(op, Op::MatmulAllReduce | Op::AllGatherMatmulReduceScatter)
        })
        .collect();
    if let Some(role) = role() {
        let (case, left_out) = role.split_once(' ').unwrap();
        let (op, reduction) = cases[case.parse::<usize>().unwrap()];
        return println!("waits={} ", run_without_wait(op, reduction, left_out.parse().ok()));
    }
    for (index, case) in cases.iter().enumerate() {
        let whole = this_test(&format!("{index} none")).output().unwrap();
        crate::support::assert_passed(&whole);
        let printed = String::from_utf8_lossy(&whole.stdout);
        let waits: usize =
            printed.split_once("waits=").unwrap().1.split(' ').next().unwrap().parse().unwrap();
        assert!(waits >= 5, "{case:?} has only {waits} waits");
        for left_out in 0..waits {
            let broken = this_test(&format!("{index} {left_out}")).output().unwrap();
            let complaint = String::from_utf8_lossy(&broken.stderr);
            assert!(
                complaint.contains("stand-in violation: race"),
                "{case:?} without wait {left_out}: {complaint}"
            );
        }
        println!("{case:?}: all {waits} deletions were caught");
    }
}

#[test]
fn flop_counts_equal_the_cpu_backends() {
    let flops = |ctx: Context| {
        for op in Op::FUSED {
            Job::new(op, if op == Op::AllGatherMatmulReduceScatter { 6 } else { 7 })
                .on(&ctx)
                .run(&ctx)
                .unwrap();
        }
        Op::FUSED.map(|op| ctx.flops().of(op))
    };
    let on_cuda = ranks(4, cuda(), flops);
    assert_eq!(on_cuda, ranks(4, Context::builder().backend(Backend::Cpu).threads(1), flops));
    assert_eq!(on_cuda[3], [1792, 1792, 1792, 1792, 1792, 1536]);
}
