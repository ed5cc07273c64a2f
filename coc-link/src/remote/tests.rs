//! The links between hosts, with threads that each claim a host of their own.

use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use coc_core::{Error, ErrorKind, Link, Op, Signature, decode, encode};

use super::link::RemoteLink;
use super::message::ControlMessage;
use super::peer_table::{PeerTable, introduction};
use super::reports::Report;
use crate::JoinParams;
use crate::join::choose_link;
use crate::rendezvous::callback::CallbackChannel;
use crate::rendezvous::file::FileChannel;

const LONG: Duration = Duration::from_secs(300);

fn params(rank: usize, size: usize, timeout: Duration) -> JoinParams {
    JoinParams { job: "test".to_owned(), name: "test".to_owned(), rank, size, timeout }
}

fn on_ranks(size: usize, rank_main: impl Fn(usize) + Sync) {
    let rank_main = &rank_main;
    thread::scope(|scope| (0..size).for_each(|rank| drop(scope.spawn(move || rank_main(rank)))));
}

/// Rank 0 has `first_timeout` once all have met. Nothing may be left in the folder.
fn in_folder(size: usize, first_timeout: Duration, rank_main: impl Fn(&dyn Link, &std::path::Path) + Sync) {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(size, |rank| {
        let channel =
            FileChannel::start(folder.path().to_owned(), &params(rank, size, LONG), &|| Ok(())).unwrap();
        let timeout = if rank == 0 { first_timeout } else { LONG };
        rank_main(&RemoteLink::new(channel, &params(rank, size, timeout)), folder.path());
    });
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn await_failure(link: &dyn Link) -> Error {
    let started = Instant::now();
    while link.failure().is_none() && started.elapsed() < LONG {
        thread::sleep(Duration::from_millis(5));
    }
    link.failure().expect("no news came")
}

fn peer_table(hosts: &[&str]) -> PeerTable {
    let all = hosts.iter().enumerate().map(|(rank, host)| introduction("", rank, host, false));
    PeerTable::new(&all.collect::<Vec<_>>()).unwrap()
}

#[test]
fn a_folder_carries_rounds_in_order_and_keeps_few_files() {
    in_folder(3, LONG, |link, folder| {
        for round in 0..40_u8 {
            let bytes_of = |rank: usize| vec![round; rank * usize::from(round) * 1000];
            assert_eq!(link.all_gather(&bytes_of(link.rank())).unwrap(), [0, 1, 2].map(bytes_of));
        }
        let session = fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
        assert!(fs::read_dir(session).unwrap().count() <= 1 + 3 * 5);
    });
}

#[test]
fn a_folder_splits_across_hosts() {
    in_folder(4, LONG, |link, _| {
        let members = [[2, 0], [3, 1]][link.rank() % 2];
        let part = link.split(&members).unwrap();
        assert!(!part.on_one_host());
        assert_eq!(part.all_gather(&[link.rank() as u8]).unwrap().concat(), members.map(|rank| rank as u8));
        assert_eq!(link.all_gather(&[]).unwrap().len(), 4);
    });
}

#[test]
fn a_failure_reaches_waiting_and_idle_peers() {
    in_folder(3, LONG, |link, _| {
        let error = match link.rank() {
            0 => link.all_gather(&[]).unwrap_err(),
            1 => await_failure(link),
            _ => return link.close(&Error::backend("the device fell off the bus")),
        };
        assert_eq!((error.kind(), error.rank_at_fault()), (ErrorKind::PeerFailed, Some(2)));
        assert_eq!(error.to_string(), "rank 2 failed: the device fell off the bus");
    });
}

#[test]
fn leaving_fails_only_those_who_make_a_further_call() {
    in_folder(2, LONG, |link, _| {
        link.enter(Op::Barrier);
        link.all_gather(&[]).unwrap();
        if link.rank() == 0 {
            thread::sleep(Duration::from_millis(300));
            assert!(link.failure().is_none());
            link.enter(Op::AllReduce);
            assert_eq!(
                await_failure(link).to_string(),
                "rank 1 left the domain without making call 2 (all_reduce)"
            );
        }
    });
}

#[test]
fn a_timeout_names_those_who_have_not_entered_the_call() {
    in_folder(3, Duration::from_secs(3), |link, _| {
        if link.rank() != 1 {
            link.enter(Op::AllReduce);
        }
        if link.rank() == 0 {
            let queued_work_ends = || Ok(false);
            link.close(&coc_core::wait::poll(link, queued_work_ends).unwrap_err());
        }
        assert_eq!(
            await_failure(link).to_string(),
            "timed out: rank 1 did not enter call 1 (all_reduce) within 3s"
        );
    });
}

#[test]
fn removing_the_folder_closes_the_domain() {
    in_folder(2, LONG, |link, folder| {
        let session = fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
        if link.all_gather(&[]).is_ok() && link.rank() == 0 {
            fs::remove_file(session.join("decision")).unwrap();
        }
        let error = await_failure(link);
        assert!(error.to_string().contains("the domain's files were removed"), "{error}");
    });
}

#[test]
fn a_write_into_a_removed_folder_names_the_removal() {
    in_folder(1, LONG, |link, folder| {
        // The poller is asleep by now, so that its write comes before its next listing.
        thread::sleep(Duration::from_millis(30));
        let session = fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
        // It fails only where the poller has seen the removal and finished it.
        let _ = fs::remove_dir_all(session);
        let _ = link.all_gather(&[]);
        let error = await_failure(link);
        assert!(error.to_string().contains("the domain's files were removed"), "{error}");
    });
}

#[test]
fn the_callers_all_gather_splits_by_host_and_refuses_other_splits() {
    let board = Arc::new((Mutex::new(vec![Vec::new(); 4]), Barrier::new(4)));
    on_ranks(4, |rank| {
        let board = board.clone();
        let all_gather = Box::new(move |own: &[u8]| {
            board.0.lock().unwrap()[rank] = own.to_vec();
            board.1.wait();
            let all = board.0.lock().unwrap().clone();
            board.1.wait();
            Ok(all)
        });
        let params = params(rank, 4, LONG);
        let link = RemoteLink::new(CallbackChannel::start(&params, all_gather).unwrap(), &params);
        let joined = choose_link(link, &peer_table(&["a", "b", "a", "b"])).unwrap();
        assert_eq!((joined.local_rank, joined.local_size), (rank / 2, 2));

        // Ranks 2 and 3 could have their parts, but all must get the same answer.
        let across_hosts = joined.link.split([&[0, 1][..], &[0, 1], &[2], &[3]][rank]);
        assert_eq!(across_hosts.err().map(|error| error.kind()), Some(ErrorKind::Unsupported));
        let part = joined.link.split(&[rank % 2, rank % 2 + 2]).unwrap();
        assert!(part.on_one_host());
        assert_eq!(part.all_gather(&[rank as u8]).unwrap().concat(), [[0, 2], [1, 3]][rank % 2]);
    });
}

#[test]
fn ranks_that_do_not_belong_together_are_refused() {
    let first = introduction("tensor", 0, "a", false);
    let other_release = encode(&("coc-ops", "0.0.1", "in a format of its own"));
    for (second, fault) in
        [(introduction("pipeline", 1, "a", false), "another name"), (other_release, "0.0.1")]
    {
        let error = PeerTable::new(&[first.clone(), second]).err().unwrap();
        assert!(error.to_string().contains(fault) && error.rank_at_fault() == Some(1), "{error}");
    }
}

#[test]
fn messages_survive_encoding_and_cut_ones_are_refused() {
    let closed = ControlMessage::Closed(Error::new(ErrorKind::Timeout, "late").with_rank_at_fault(7));
    let signatures = vec![Signature::of_op(Op::Barrier)];
    let report =
        Report { calls: 1, progress: 2, asked: 3, answered: vec![4, 5], compared: 6, first: 7, signatures };
    for message in [
        ControlMessage::Round(vec![1, 2]),
        ControlMessage::Report(report),
        ControlMessage::Left { calls: 1, rounds: 2 },
        closed,
    ] {
        assert_eq!(
            format!("{:?}", decode::<ControlMessage>(&encode(&message)).unwrap()),
            format!("{message:?}")
        );
    }
    for bytes in [&[][..], &[1, 0], &[2; 16], &[3, 200, 0, 0, 0, 0], &[3, 0, 0], &[4]] {
        assert!(decode::<ControlMessage>(bytes).is_none());
    }
}
