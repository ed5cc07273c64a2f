//! Every plan that a tuner could pick.

use std::time::Duration;

use coc_core::{Backend, PlanConfig, Problem, RankInfo, Request, Role, Settings, Strategy};
use coc_link::{JoinParams, Rendezvous};
use coc_ops::{Context, ErrorKind, Op, Reduction, Stream};

use crate::case::{COMMUNICATING, Case, Tensors};
use crate::harness::{assert_fails, assert_is_freed, count, engine_stream, scene};

/// A bare backend beside the context that holds the tensors.
fn open(ctx: &Context, reduction: Reduction) -> (Box<dyn Backend>, RankInfo) {
    let (rank, size) = (ctx.rank(), ctx.size());
    let name = ctx.all_gather_bytes(coc_link::random_token().as_bytes()).unwrap().remove(0);
    let (job, timeout) = (String::from_utf8(name).unwrap(), Duration::from_secs(60));
    let params = JoinParams { job, name: String::new(), rank, size, timeout };
    let link = params.join(Rendezvous::Socket).unwrap().link;
    let settings = Settings {
        device: None,
        local_rank: rank,
        threads: 1,
        reduction,
        lcoc_domain: None,
        adopt_context: false,
        needs_all_ops: false,
    };
    let backend = coc_ascend_backend::open(link, &settings).unwrap();
    (backend, RankInfo { rank, size, device: ctx.device(), reduction })
}

fn describe<'a>(case: &Case, tensors: &'a mut Tensors, size: usize) -> Request<'a> {
    let mut request = case.linear(&tensors.weight, &tensors.bias).request(case.op);
    request.read(Role::Input, &tensors.input).write(Role::Output, &mut tensors.output);
    if case.op == Op::AllGatherMatmulV2 {
        request.write(Role::Gathered, &mut tensors.gathered);
    }
    request.options.grid = case.op.has_grid().then(|| case.grid(size));
    request
}

fn enqueue(
    backend: &dyn Backend,
    place: RankInfo,
    call: &Request,
    choice: PlanConfig,
    stream: Option<Stream>,
) {
    let plan = backend.plan(&Problem::new(place, call).unwrap(), Some(choice)).unwrap();
    // SAFETY: the plan is that of these operands, which are owned tensors.
    unsafe { plan.enqueue(&mut call.operands(None), stream) }.unwrap();
}

#[test]
fn every_choice_is_right() {
    for (size, reduction) in [(3, Reduction::Exact), (4, Reduction::Fast)] {
        scene("choices", size, &[], |rank| {
            let ctx = rank.join();
            let (backend, place) = open(&ctx, reduction);
            for case in COMMUNICATING.map(|op| Case { m: 96, bias: true, ..Case::new(op) }) {
                let choices = backend
                    .choices(&Problem::new(place, &describe(&case, &mut case.tensors(&ctx), size)).unwrap());
                assert!(choices.len() >= 4, "{choices:?}");
                for choice in choices {
                    let mut tensors = case.tensors(&ctx);
                    enqueue(&*backend, place, &describe(&case, &mut tensors, size), choice, None);
                    case.check(&ctx, &tensors);
                }
            }
            // A tuning cache may still ask for the fused plan.
            let small = Case::new(Op::MatmulAllReduce);
            let mut tensors = small.tensors(&ctx);
            enqueue(&*backend, place, &describe(&small, &mut tensors, size), Strategy::Fused.into(), None);
            small.check(&ctx, &tensors);
            assert_eq!(count(c"lcoc small all-reduces"), 0);
        });
    }
}

#[test]
fn lcoc_and_overlapped_plans_are_the_candidates_at_prefill_sizes_and_none_at_decode_sizes() {
    let case = Case { n: 8192, ..Case::new(Op::MatmulAllReduce) };
    scene("candidates", 2, &[("HCCL_OP_EXPANSION_MODE", "AIV")], |rank| {
        let ctx = rank.join();
        let (backend, place) = open(&ctx, Reduction::Fast);
        let problem = Problem::new(place, &describe(&case, &mut case.tensors(&ctx), 2)).unwrap();
        let offered = |rows| {
            Vec::from_iter(backend.candidates(&problem.with_rows(rows)).unwrap().iter().map(|it| it.strategy))
        };
        assert_eq!(offered(8192), [Strategy::Fused, Strategy::overlapped(5), Strategy::overlapped(3)]);
        assert_eq!(offered(8), []);
        assert_eq!(backend.site(), format!("Ascend910B3 {}, lcoc, HCCL_OP_EXPANSION_MODE=AIV", rank.rank));
    });
}

#[test]
fn an_engines_stream_that_waits_for_stuck_transfers_is_aborted_with_them() {
    let case = Case::new(Op::MatmulAllReduce);
    scene("overlapped", 2, &[], |rank| {
        let ctx = rank.join();
        let ((backend, place), mut tensors) = (open(&ctx, Reduction::Fast), case.tensors(&ctx));
        let (stream, _) = engine_stream(&ctx);
        backend.reserve(&Problem::new(place, &describe(&case, &mut tensors, 2)).unwrap(), None).unwrap();
        if rank.rank == 0 {
            let overlapped = Strategy::overlapped(2).into();
            enqueue(&*backend, place, &describe(&case, &mut tensors, 2), overlapped, Some(stream));
        }
        rank.meet("queued");
        if rank.rank == 1 {
            rank.die();
        }
        assert_is_freed(&ctx, stream);
        assert_fails(backend.status(), ErrorKind::PeerFailed, "rank 1");
    });
}
