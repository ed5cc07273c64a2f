//! A process of another user, against the socket, the memory and the folder of the test's own ranks.

use std::io::ErrorKind::PermissionDenied;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::{env, fs};

use rustix::net::{self, RecvFlags, SendFlags};

use crate::job::{Job, NEVER, Process, checked_sum, join, pause, until};
use crate::sockets::{address, call, hello, meeting_name, socket};

const NOBODY: u32 = 65534;

/// In the other user's process: what it is to try.
fn target_of_stranger() -> Option<String> {
    let target = env::var("STRANGERS_TARGET").ok()?;
    // SAFETY: these calls take plain numbers, and an empty list.
    unsafe {
        assert!(libc::setgroups(0, std::ptr::null()) | libc::setgid(NOBODY) | libc::setuid(NOBODY) == 0)
    };
    Some(target)
}

fn start_stranger(job: &Job, target: impl AsRef<std::ffi::OsStr>) -> Process {
    Process::start(job.under(&[]).env("STRANGERS_TARGET", target))
}

#[test]
fn another_user_cannot_take_a_seat() {
    let job = Job::new(|| {
        let Some(name) = target_of_stranger() else { return checked_sum(&join(NEVER)?, 1, 4) };
        let socket = call(&name);
        let _ = net::send(&socket, &hello(1, 2, env!("CARGO_PKG_VERSION")), SendFlags::NOSIGNAL);
        let answer = net::recv(&socket, &mut [0; 64], RecvFlags::empty());
        assert_eq!(answer.map_or(0, |(len, _)| len), 0, "rank 0 answered");
        Ok(())
    });
    let host = job.start(0, 2);
    start_stranger(&job, meeting_name(&host)).expect_ok();
    job.start(1, 2).expect_ok();
    host.expect_ok();
}

#[test]
fn another_user_cannot_pose_as_rank_0() {
    let job = Job::new(|| {
        let Some(name) = target_of_stranger() else { return join(NEVER).map(drop) };
        let listener = socket();
        net::bind(&listener, &address(&name)).and_then(|()| net::listen(&listener, 8)).unwrap();
        pause();
        Ok(())
    });
    let name = meeting_name(&job.start(0, 2));
    let stranger = start_stranger(&job, name);
    stranger.expect(&["paused"]);
    for rank in [0, 1] {
        job.start(rank, 2).expect(&["setup:", "another user's process listens"]);
    }
}

#[test]
fn another_user_cannot_open_the_shared_memory() {
    let job = Job::new(|| {
        match target_of_stranger() {
            Some(path) => assert_eq!(fs::File::open(path).unwrap_err().kind(), PermissionDenied),
            None => join(NEVER).map(|_ctx| pause())?,
        }
        Ok(())
    });
    let ranks = job.start_all(2);
    ranks[0].expect(&["paused"]);
    let mut descriptors =
        fs::read_dir(format!("/proc/{}/fd", ranks[0].id())).unwrap().map(|it| it.unwrap().path());
    let memory =
        descriptors.find(|path| fs::read_link(path).unwrap().to_string_lossy().contains("memfd:")).unwrap();
    assert_eq!(fs::metadata(&memory).unwrap().permissions().mode() & 0o777, 0o600);
    start_stranger(&job, memory).expect_ok();
}

#[test]
fn another_user_can_neither_read_a_session_nor_offer_one() {
    let job = Job::new(|| {
        let Some(session) = target_of_stranger() else { return checked_sum(&join(NEVER)?, 1, 4) };
        assert_eq!(fs::read_dir(&session).unwrap_err().kind(), PermissionDenied);
        let look_alike = format!("{}{}", &session[..session.len() - 32], "0".repeat(32));
        fs::DirBuilder::new().mode(0o700).create(&look_alike).unwrap();
        let created = fs::metadata(&look_alike).unwrap().modified().unwrap();
        pause();
        assert_eq!(
            fs::metadata(&look_alike).unwrap().modified().unwrap(),
            created,
            "a rank took a seat in it"
        );
        Ok(())
    });
    fs::set_permissions(job.folder(), PermissionsExt::from_mode(0o1777)).unwrap();
    let host = job.start_in_folder(0, 2);
    let session = until(|| fs::read_dir(job.folder()).unwrap().next()).unwrap().path();
    let mut stranger = start_stranger(&job, session);
    stranger.expect(&["paused"]);
    job.start_in_folder(1, 2).expect_ok();
    host.expect_ok();
    stranger.resume();
    stranger.expect_ok();
}
