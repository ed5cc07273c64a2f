//! A rank of a running domain makes another call, is late, leaves or dies.

use std::time::Duration;
use std::{env, process, thread};

use coc_ops::{Context, DType, ErrorKind, Linear, Result, TensorView, TensorViewMut};
use rustix::process::Signal;

use crate::job::{Job, NEVER, Process, checked_sum, join, pause, say, setting};

/// Passes on `outcome`, after checking that a failure has closed the domain.
fn closed_after(ctx: &Context, outcome: Result<()>) -> Result<()> {
    outcome.inspect_err(|_| {
        let later = checked_sum(ctx, 0, 1).unwrap_err();
        assert!(later.to_string().contains("the domain is closed"), "{later}");
    })
}

#[test]
fn different_calls_are_a_mismatch_that_names_both_sides() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        let differs = |what: &str| ctx.rank() == 2 && env::var("DIFFERENCE").unwrap() == what;
        let dtype = if differs("dtype") { DType::F16 } else { DType::F32 };
        let mut tensor = ctx.zeros(dtype, if differs("shape") { &[3, 4] } else { &[2, 6] })?;
        closed_after(&ctx, if differs("op") { ctx.barrier() } else { ctx.all_reduce_in_place(&mut tensor) })
    });
    for (difference, ours, theirs) in
        [("op", "all_reduce", "barrier"), ("dtype", "f32", "f16"), ("shape", "6", "4")]
    {
        let ranks = [0, 1, 2].map(|rank| Process::start(job.command(rank, 3).env("DIFFERENCE", difference)));
        ranks.iter().for_each(|rank| rank.expect(&["mismatch:", "rank 0", "rank 2", ours, theirs]));
    }
}

/// A sleeper asks about a few peers at a time, from the next rank on. Here no other rank is looking.
#[test]
fn the_only_rank_that_waits_finds_a_distant_death() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        checked_sum(&ctx, 1, 4)?;
        if ctx.rank() != 0 {
            pause();
        }
        checked_sum(&ctx, 2, 4)
    });
    let mut ranks = job.start_all(12);
    ranks[1..].iter().for_each(|rank| rank.expect(&["paused"]));
    ranks[11].kill();
    ranks[0].expect(&["rank 11", "died"]);
}

#[test]
fn a_rank_that_dies_panics_or_leaves_is_named_whatever_the_timeout() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        checked_sum(&ctx, 1, 4)?;
        if setting("VICTIM") != Some(ctx.rank()) {
            return closed_after(&ctx, checked_sum(&ctx, 2, 4));
        }
        pause();
        match env::var("FATE").unwrap().as_str() {
            "exits" => process::exit(0),
            "panics" => std::panic::resume_unwind(Box::new("on purpose")),
            "aborts" => ctx.abort("out of tokens"),
            _ => {}
        }
        Ok(())
    });
    let fates = [
        ("is killed", "died"),
        ("exits", "died"),
        ("panics", "panicked"),
        ("aborts", "failed: aborted: out of tokens"),
        ("returns", "left the domain without making call 2 (all_reduce)"),
    ];
    for (victim, (fate, news)) in [0, 2].into_iter().flat_map(|victim| fates.map(|fate| (victim, fate))) {
        let start = |rank| {
            Process::start(
                job.command(rank, 3)
                    .env("VICTIM", victim.to_string())
                    .env("FATE", fate)
                    .stderr(process::Stdio::null()),
            )
        };
        let mut ranks = Vec::from([0, 1, 2].map(start));
        let mut doomed = ranks.remove(victim);
        doomed.expect(&["paused"]);
        if fate == "is killed" {
            doomed.kill()
        } else {
            doomed.resume()
        }
        let news = format!("rank {victim} {news}");
        ranks.iter().for_each(|rank| rank.expect(&["peer_failed:", &news]));
    }
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        if ctx.rank() == 1 {
            // SAFETY: the child only waits until the test closes its input, and exits.
            unsafe {
                if libc::fork() == 0 {
                    libc::read(0, [0_u8].as_mut_ptr().cast(), 1);
                    libc::_exit(0);
                }
            }
            pause();
        }
        checked_sum(&ctx, 1, 4)
    });
    let ranks = job.start_all(2);
    ranks[1].expect(&["paused"]);
    ranks[1].signal(Signal::KILL);
    ranks[0].expect(&["peer_failed:", "rank 1 died"]);
}

#[test]
fn an_idle_rank_learns_of_a_death_from_its_status() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        ctx.barrier()?;
        pause();
        ctx.status()
    });
    let mut ranks = job.start_all(2);
    ranks.iter().for_each(|rank| rank.expect(&["paused"]));
    ranks[1].kill();
    ranks[0].resume();
    ranks[0].expect(&["peer_failed:", "rank 1 died"]);
}

#[test]
fn a_timeout_names_the_late_ranks_and_the_call_that_they_owe() {
    let job = Job::new(|| {
        // Only rank 0 runs out of patience, and it starts once the others are waiting for it.
        let is_first = setting("RANK") == Some(0);
        say("started");
        let ctx = join(if is_first { Duration::from_secs(3) } else { NEVER })?;
        checked_sum(&ctx, 1, 4)?;
        if ctx.rank() % 2 == 1 {
            pause();
        }
        closed_after(&ctx, checked_sum(&ctx, 2, 4))
    });
    let mut ranks = Vec::from([1, 2, 3].map(|rank| job.start(rank, 4)));
    ranks.iter().for_each(|rank| rank.expect(&["started"]));
    ranks.insert(0, job.start(0, 4));
    ranks[0].expect(&["started"]);
    let verdict = ["timeout:", "rank 1, rank 3 did not enter call 2 (all_reduce) within 3s"];
    [0, 2].iter().for_each(|&rank| ranks[rank].expect(&verdict));
    for late in [1, 3] {
        ranks[late].expect(&["paused"]);
        ranks[late].resume();
        ranks[late].expect(&verdict);
    }
}

#[test]
fn a_failure_closes_only_its_own_domain() {
    let job = Job::new(|| {
        let whole = join(NEVER)?;
        let (row, column) = (whole.split(whole.rank() / 2, 0)?, whole.split(whole.rank() % 2, 0)?);
        if whole.rank() == 3 {
            row.abort("on purpose");
        }
        let failure = checked_sum(&row, 1, 4).err().map(|error| error.kind());
        assert_eq!(
            failure,
            [None, None, Some(ErrorKind::PeerFailed), Some(ErrorKind::Aborted)][whole.rank()]
        );
        checked_sum(&column, 2, 4)?;
        checked_sum(&whole, 3, 4)
    });
    job.start_all(4).iter().for_each(Process::expect_ok);
}

#[test]
fn many_small_calls_stay_exact_beside_a_slow_rank() {
    let job = Job::new(|| {
        let (ctx, mut rng) = (join(NEVER)?, fastrand::Rng::with_seed(15));
        let weight = [1.0_f32, 2.0];
        let linear = Linear::nk(TensorView::new(&weight, &[2, 1])?);
        for number in 0..100_000 {
            if ctx.rank() == 1 && rng.u8(..) == 0 {
                thread::sleep(Duration::from_micros(rng.u64(..1000)));
            }
            let (input, mut output) = ([(number + ctx.rank()) as f32], [f32::NAN; 2]);
            let view = TensorViewMut::new(&mut output, &[1, 2])?;
            ctx.matmul_all_reduce(TensorView::new(&input, &[1, 1])?, &linear, view)?;
            assert_eq!(output, [1, 2].map(|factor| (factor * (3 * number + 3)) as f32));
        }
        Ok(())
    });
    job.start_all(3).iter().for_each(Process::expect_ok);
}
