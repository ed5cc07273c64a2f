//! `coc` runs, or names the cause, whatever limits, signals and variables it inherits.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{Ended, finish, start};

const CASE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cases/all-reduce.safetensors");
const LOCAL_CASE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cases/all-reduce-one-rank.safetensors");

fn run(case: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> Ended {
    finish(start(|command| configure(command.args(["run", case, "--backend", "cpu"]))))
}

fn limit_files(command: &mut Command, bytes: u64) -> &mut Command {
    let limit =
        move || Ok(setrlimit(Resource::Fsize, Rlimit { current: Some(bytes), maximum: Some(bytes) })?);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(limit) }
}

fn full_disk() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

#[test]
fn a_limit_on_file_sizes_is_named() {
    let ended = run(CASE, |command| limit_files(command, 10 << 20)).expect(1, &["ulimit -f", "10240 KiB"]);
    assert!(!ended.stderr.contains("died"), "{}", ended.stderr);

    let folder = tempfile::tempdir().unwrap();
    run(LOCAL_CASE, |command| limit_files(command.arg("--output").arg(folder.path().join("out")), 8))
        .expect(1, &["cannot be written", "File too large"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_full_disk_under_stderr_changes_nothing_and_under_stdout_is_named() {
    let ended = run(CASE, |command| command.env("COC_LOG", "debug").stderr(full_disk())).expect(0, &[]);
    assert!(ended.stdout.contains("0 wrong elements"), "{}", ended.stdout);
    run(CASE, |command| command.stdout(full_disk())).expect(1, &["cannot be printed", "No space left"]);
}

#[test]
fn it_runs_with_sigchld_ignored() {
    let ignore = || {
        // SAFETY: this installs no handler.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        Ok(())
    };
    // SAFETY: the closure makes one system call.
    run(CASE, |command| unsafe { command.pre_exec(ignore) }).expect(0, &[]);
}

#[test]
fn the_timeout_is_the_flags_and_else_that_of_the_variable() {
    let job = format!("timeout-{}", std::process::id());
    let without_its_peer = |variable: &str, flags: &[&str]| {
        let variables = [("RANK", "0"), ("WORLD_SIZE", "2"), ("COC_JOB_ID", &job), ("COC_TIMEOUT", variable)];
        finish(start(|command| command.args(["check", "--backend", "cpu"]).args(flags).envs(variables)))
    };
    without_its_peer("0.2", &[]).expect(1, &["timed out", "200ms"]);
    without_its_peer("soon", &["--timeout", "0.3"]).expect(1, &["timed out", "300ms"]);
    for bad in ["soon", "0", "-1", "nan"] {
        without_its_peer(bad, &[]).expect(2, &["COC_TIMEOUT", bad]);
    }
}
