//! Failures over MPI, under a real mpirun.

use std::time::Duration;
use std::{fs, process, thread};

use coc_ops::{Domain, Linear, TensorView, TensorViewMut};

use crate::job::{Job, NEVER, Process, checked_sum, join, join_domain, say, setting, until};

/// Runs on two hosts. Its process namespace ends whatever the test leaves.
fn on_two_hosts(job: &Job, ranks_per_host: &str) -> Process {
    Process::start(&mut job.under(&[
        concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/two-hosts"),
        ranks_per_host,
        "0",
    ]))
}

fn hear_sorted(launcher: &Process, lines: usize) -> Vec<String> {
    let mut heard: Vec<_> = (0..lines).map(|_| launcher.hear()).collect();
    heard.sort();
    heard
}

fn uses_shared_memory() -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:coc-ops")
}

#[test]
fn domains_and_their_parts_share_mpi_without_mixing() {
    let job = Job::new(|| {
        let work = |name: &str| {
            let ctx = join_domain(Domain::from_env()?.named(name)?, NEVER)?;
            let across_hosts = ctx.split(ctx.rank() % 2, 4 - ctx.rank())?;
            for number in 0..20 {
                checked_sum(&across_hosts, number, name.len())?;
                checked_sum(&ctx, number, 1 << number)?;
            }
            assert_eq!(ctx.all_gather_bytes(&vec![7; 100_000 * ctx.rank()])?[3], [7; 300_000]);
            Ok(ctx)
        };
        let ctx: coc_ops::Context = thread::scope(|scope| {
            let other = scope.spawn(|| work("pipeline"));
            work("tensor").and(other.join().unwrap())
        })?;
        assert!(!uses_shared_memory());
        ctx.barrier()?;
        let within_host = ctx.split(ctx.rank() / 2, 0)?;
        assert!(uses_shared_memory());
        checked_sum(&within_host, 1, 4)
    });
    let mut launcher = on_two_hosts(&job, "2");
    assert_eq!(hear_sorted(&launcher, 4), ["ok"; 4]);
    assert!(launcher.succeeds());
}

#[test]
fn mpi_can_be_forced_on_one_host() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        assert!(!uses_shared_memory());
        // Several chunks, whose transfers are under way while the next is multiplied.
        let (m, n) = (3001, 1024);
        let input = Vec::from_iter((0..m).map(|row| (row + ctx.rank()) as f32));
        let (weight, mut output) = (vec![1.0_f32; n], vec![f32::NAN; m * n]);
        let linear = Linear::kn(TensorView::new(&weight, &[1, n])?);
        ctx.matmul_all_reduce(
            TensorView::new(&input, &[m, 1])?,
            &linear,
            TensorViewMut::new(&mut output, &[m, n])?,
        )?;
        assert!(output.iter().enumerate().all(|(at, &sum)| sum == (at / n * 3 + 3) as f32));
        Ok(())
    });
    let private_network = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"];
    // Open MPI names its shared memory by host and process id, which are the same in every such namespace.
    let mpirun = "mount -t tmpfs none /dev/shm && ip link set lo up && \
                  mpirun --allow-run-as-root --oversubscribe --bind-to none -n 3 \"$@\"";
    let mut command = job.under(&[&private_network[..], &[mpirun, "sh"]].concat());
    let mut launcher = Process::start(command.env("COC_FORCE_MPI", "1").env("TMPDIR", job.folder()));
    assert_eq!(hear_sorted(&launcher, 3), ["ok"; 3]);
    assert!(launcher.succeeds());
}

#[test]
fn mismatches_leaving_and_lateness_are_named_across_hosts() {
    let job = Job::new(|| {
        let whole = join(NEVER)?;
        let (rank, report) =
            (whole.rank(), |error: coc_ops::Error| say(format_args!("{}: {error}", error.kind())));
        checked_sum(&whole.split(0, 0)?, 1, 4 + rank).map_err(report).unwrap_err();

        let part = whole.split(0, 0)?;
        if rank == 0 {
            checked_sum(&part, 1, 4).map_err(report).unwrap_err();
        }
        drop(part);

        whole.barrier()?;
        let hasty = join_domain(Domain::from_env()?.named("hasty")?, Duration::from_secs(2))?;
        if rank == 0 {
            checked_sum(&hasty, 1, 4).map_err(report).unwrap_err();
        }
        whole.barrier()?;
        assert!(until(|| hasty.status().err()).to_string().contains("rank 1 did not enter call 1"));
        checked_sum(&whole, 1, 4)
    });
    let mut launcher = on_two_hosts(&job, "1");
    let heard = hear_sorted(&launcher, 6);
    let expected = [
        "mismatch:",
        "mismatch:",
        "ok",
        "ok",
        "rank 1 left the domain",
        "rank 1 did not enter call 1 (all_reduce)",
    ];
    assert!(heard.iter().zip(expected).all(|(line, part)| line.contains(part)), "{heard:#?}");
    assert!(launcher.succeeds());
}

#[test]
fn a_rank_that_freezes_during_a_transfer_cannot_hang_the_job() {
    let job = Job::new(|| {
        join(NEVER)?.barrier()?;
        let ctx = join(Duration::from_secs(2))?;
        let mut tensor = ctx.zeros(coc_ops::DType::F32, &[8192, 1024])?;
        if setting("OMPI_COMM_WORLD_RANK") == Some(1) {
            thread::spawn(|| {
                thread::sleep(Duration::from_millis(100));
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP)
            });
        }
        let error =
            std::iter::repeat_with(|| ctx.all_reduce_in_place(&mut tensor)).find_map(Result::err).unwrap();
        drop((tensor, ctx));
        say(error);
        process::exit(1)
    });
    let mut launcher = on_two_hosts(&job, "1");
    launcher.expect(&["timed out: rank 1 did not"]);
    assert!(!launcher.succeeds());
}

#[test]
fn an_exit_with_a_live_context_is_named_whatever_the_timeout() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        checked_sum(&ctx, 1, 4)?;
        if ctx.rank() == 1 {
            process::exit(0);
        }
        checked_sum(&ctx, 2, 4)
    });
    on_two_hosts(&job, "1").expect(&["rank 1 left the domain"]);
}

#[test]
fn an_exit_does_not_wait_for_ever_for_a_rank_that_never_ends() {
    let job = Job::new(|| {
        let ctx = join(Duration::from_secs(5))?;
        ctx.barrier()?;
        while ctx.rank() == 1 {
            thread::park();
        }
        // The test hears the library's last words too.
        print!("@@ ");
        std::io::Write::flush(&mut std::io::stdout()).unwrap();
        // SAFETY: both descriptors are open.
        unsafe { libc::dup2(libc::STDOUT_FILENO, libc::STDERR_FILENO) };
        process::exit(0)
    });
    let mut launcher = on_two_hosts(&job, "1");
    launcher.expect(&["timed out", "MPI_Finalize", "within 5s"]);
    assert!(!launcher.succeeds());
}

#[test]
fn a_rank_inherited_from_a_container_does_not_override_mpiruns() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        say(format_args!("{} of {}", ctx.rank(), ctx.size()));
        Ok(())
    });
    let mut command = job.under(&[concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/two-hosts"), "1", "0"]);
    let launcher = Process::start(command.env("RANK", "0").env("WORLD_SIZE", "1"));
    let heard = hear_sorted(&launcher, 4);
    assert_eq!(heard, ["0 of 2", "1 of 2", "ok", "ok"]);
}

#[test]
fn a_join_that_timed_out_can_be_tried_again() {
    let job = Job::new(|| {
        let whole = join(NEVER)?;
        let late = |timeout| join_domain(Domain::from_env()?.named("late")?, timeout);
        if whole.rank() == 0 {
            assert!(late(Duration::from_millis(50)).unwrap_err().to_string().contains("rank 1 did not join"));
        }
        whole.barrier()?;
        checked_sum(&late(NEVER)?, 1, 4)
    });
    assert_eq!(hear_sorted(&on_two_hosts(&job, "1"), 2), ["ok"; 2]);
}

#[test]
fn a_death_ends_the_job_whatever_the_timeout() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        checked_sum(&ctx, 1, 4)?;
        if ctx.rank() == 1 {
            say("dying");
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
        }
        checked_sum(&ctx, 2, 4)
    });
    let mut launcher = on_two_hosts(&job, "1");
    launcher.expect(&["dying"]);
    assert!(!launcher.succeeds());
}
