use std::fs::{self, File};
use std::path::Path;
use std::thread;
use std::time::Duration;

use coc_conformance::suite::{CaseSize, random_case};
use coc_conformance::{PACKED, Tolerance, run_case};
use coc_ops::mock::MockDomains;
use coc_ops::{Backend, Context, DType, Domain, ErrorKind, Grid2d, Linear, Op, Tuning, WeightLayout};
use serde_json::{Value, json};

use crate::{all_reduce, expect_error};

const FILE: &str = "tuning-v1.json";

fn tune(ctx: &Context, op: Op, layout: WeightLayout, rows: usize) -> coc_ops::Result<Tuning> {
    let weight = ctx.tensor(&[0.5_f32; 64], &[8, 8])?;
    match op {
        Op::AllGatherMatmulReduceScatter => {
            ctx.tune_2d(Grid2d::new(1, ctx.size(), true), &Linear::new(&weight, layout), rows)
        }
        _ => ctx.tune(op, &Linear::new(&weight, layout), rows),
    }
}

fn with_cache(size: usize, folder: &Path) -> MockDomains {
    MockDomains::new(size).configure(|builder| builder.cache_dir(folder))
}

#[test]
fn all_ranks_take_the_same_winner_and_count_no_flops() {
    let folder = tempfile::tempdir().unwrap();
    for op in &Op::FUSED[1..] {
        let tunings = with_cache(3, folder.path())
            .run(|ctx| (tune(&ctx, *op, WeightLayout::Nk, 24).unwrap(), ctx.flops().total()));
        let tunings = tunings.unwrap();
        for (rank, (tuning, flops)) in tunings.iter().enumerate() {
            assert_eq!((&tuning.plan, tuning.seconds, *flops), (&tunings[0].0.plan, tunings[0].0.seconds, 0));
            assert!(tuning.candidates >= 3 && tuning.rejected.is_empty(), "{tuning:?}");
            assert_eq!(tuning.saved_to, (rank == 0).then(|| folder.path().join(FILE)));
        }
    }
}

/// Collects what one thread logs, which includes each plan that it makes.
struct PlanLog(std::sync::Mutex<String>);

impl tracing::Subscriber for PlanLog {
    fn enabled(&self, _: &tracing::Metadata) -> bool {
        true
    }
    fn event(&self, event: &tracing::Event) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            self.0.lock().unwrap().push_str(&format!("{value:?}"));
        });
    }
    fn new_span(&self, _: &tracing::span::Attributes) -> tracing::span::Id {
        tracing::span::Id::from_u64(1)
    }
    fn record(&self, _: &tracing::span::Id, _: &tracing::span::Record) {}
    fn record_follows_from(&self, _: &tracing::span::Id, _: &tracing::span::Id) {}
    fn enter(&self, _: &tracing::span::Id) {}
    fn exit(&self, _: &tracing::span::Id) {}
}

#[test]
fn ranks_whose_caches_differ_all_follow_rank_zeros() {
    let extents = CaseSize { m: 24, k: 8, n: 8, uneven: false };
    let case =
        random_case(&mut fastrand::Rng::with_seed(1), Op::MatmulAllReduce, DType::F32, 3, extents, true);
    let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
    with_cache(3, folders[0].path()).run(|ctx| tune(&ctx, case.op, case.layout, 24).unwrap()).unwrap();
    let mut cache: Value = serde_json::from_slice(&fs::read(folders[0].path().join(FILE)).unwrap()).unwrap();
    for (folder, chunks) in folders.iter().zip([4, 2]) {
        let entries = cache["machines"].as_object_mut().unwrap().values_mut().next().unwrap();
        *entries.as_object_mut().unwrap().values_mut().next().unwrap() =
            json!({ "strategy": "overlapped", "chunks": chunks, "algorithm": 0 });
        fs::write(folder.path().join(FILE), cache.to_string()).unwrap();
    }

    for (first, plan) in [(0, "Overlapped { chunks: 4,"), (1, "Overlapped { chunks: 2,"), (2, "Fused")] {
        let rank_main = |domain: Domain| {
            let log = std::sync::Arc::new(PlanLog(Default::default()));
            let _logging = tracing::subscriber::set_default(log.clone());
            let builder = Context::builder().backend(Backend::Cpu).threads(1);
            let ctx = builder.cache_dir(folders[(first + domain.rank()) % 3].path()).join(domain).unwrap();
            let expected = case.reference(ctx.rank()).output().to_vec();
            for _cold_then_warm in 0..2 {
                let output = run_case(&ctx, &case, PACKED).unwrap().output().clone();
                assert_eq!(Tolerance::NONE.check(&output, |index| expected[index]), (0, None));
            }
            assert!(log.0.lock().unwrap().contains(plan), "{:?}", log.0);
        };
        thread::scope(|scope| {
            Domain::threads(3).unwrap().into_iter().for_each(|domain| drop(scope.spawn(|| rank_main(domain))))
        });
    }
}

#[test]
fn saving_gives_up_when_the_lock_is_held_or_the_folder_cannot_be_made() {
    let folder = tempfile::tempdir().unwrap();
    let lock_file = folder.path().join("tuning-v1.lock");
    let lock = File::create(&lock_file).unwrap();
    lock.lock().unwrap();
    for cache in [folder.path(), &lock_file.join("below-a-file")] {
        let ranks = with_cache(1, cache).configure(|builder| builder.timeout(Duration::from_millis(200)));
        let results = ranks.run(|ctx| {
            (
                tune(&ctx, Op::MatmulAllReduce, WeightLayout::Kn, 4).unwrap().saved_to,
                all_reduce(&ctx).unwrap(),
            )
        });
        assert_eq!(results.unwrap(), [(None, 1.0)]);
    }
    assert!(!folder.path().join(FILE).exists());
}

#[test]
fn a_mock_records_tuning_as_one_call() {
    let folder = tempfile::tempdir().unwrap();
    let mock = with_cache(2, folder.path());
    mock.run(|ctx| {
        (tune(&ctx, Op::MatmulAllReduce, WeightLayout::Nk, 4).unwrap(), all_reduce(&ctx).unwrap())
    })
    .unwrap();
    assert_eq!(mock.calls(1).iter().map(|call| call.preparing).collect::<Vec<_>>(), [true, false]);
}

#[test]
fn ranks_that_tune_different_calls_get_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let results = with_cache(2, folder.path())
        .run(|ctx| tune(&ctx, Op::MatmulAllReduce, WeightLayout::ALL[ctx.rank()], 4));
    expect_error(&results.unwrap()[0], ErrorKind::Mismatch, &["tune for matmul_all_reduce", "kn", "nk"]);
}
