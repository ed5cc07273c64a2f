use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use crate::{Backend, Context, Domain, ErrorKind, Result};

fn join(domain: Result<Domain>, timeout: Duration) -> Result<Context> {
    Context::builder().backend(Backend::Cpu).threads(1).timeout(timeout).join(domain?)
}

#[test]
fn ranks_of_one_host_use_the_callers_all_gather_once() {
    const SIZE: usize = 3;
    let board = Arc::new((Mutex::new(vec![Vec::new(); SIZE]), Barrier::new(SIZE)));
    let run_rank = |rank: usize| {
        let mut board = Some(board.clone());
        let domain = Domain::from_all_gather(rank, SIZE, move |own| {
            let (parts, barrier) = &*board.take().ok_or("called twice")?;
            parts.lock().unwrap()[rank] = own.to_vec();
            barrier.wait();
            Ok(parts.lock().unwrap().clone())
        });
        let ctx = join(domain, Duration::from_secs(60)).unwrap();
        let part = ctx.split(rank % 2, 0).unwrap();
        assert_eq!(part.all_gather_bytes(&[rank as u8]).unwrap().concat(), [&[0, 2][..], &[1]][rank % 2]);
    };
    thread::scope(|scope| (0..SIZE).for_each(|rank| drop(scope.spawn(move || run_rank(rank)))));
}

#[test]
fn an_all_gather_that_never_returns_times_out() {
    let (_release, stuck) = mpsc::channel::<Vec<Vec<u8>>>();
    let domain = Domain::from_all_gather(0, 2, move |_| Ok(stuck.recv()?));
    let error = join(domain, Duration::from_millis(50)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Setup);
    assert!(error.to_string().contains("timed out"), "{error}");
}

#[test]
fn an_all_gather_that_misbehaves_is_named_as_the_cause() {
    let cases = [
        (Domain::from_all_gather(0, 2, |_| Err("no route".into())), "all-gather failed: no route"),
        (Domain::from_all_gather(0, 2, |_| panic!("on purpose")), "all-gather panicked"),
        (Domain::from_all_gather(0, 2, |own| Ok(vec![own.to_vec()])), "returned 1 parts for 2 ranks"),
        (Domain::from_all_gather(0, 2, |own| Ok(vec![vec![], own.to_vec()])), "rank 0's own bytes"),
        (
            Domain::from_all_gather(0, 2, |own| Ok(vec![own.to_vec(); 2])),
            "place 1 of the all-gather claims rank 0",
        ),
        (
            Domain::from_all_gather(0, 2, |own| Ok(vec![own.to_vec(), vec![255]])),
            "rank 1 sent something else",
        ),
    ];
    for (domain, cause) in cases {
        let error = join(domain, Duration::from_secs(60)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Setup);
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn limits_are_refused_before_anything_is_contacted() {
    let refusals = [
        (Domain::on_host("", 0, 1025), "1 to 1024 ranks"),
        (Domain::in_folder("/x", "", 0, 0), "1 to 1024 ranks"),
        (Domain::on_host("", 2, 2), "no rank 2"),
        (Domain::on_host(&"x".repeat(257), 0, 1), "256 bytes"),
    ];
    for (domain, fault) in refusals {
        assert!(domain.unwrap_err().to_string().contains(fault));
    }
}

#[test]
fn a_context_tells_its_threads() {
    let builder = Context::builder().backend(Backend::Cpu).threads(3);
    assert_eq!(builder.join(Domain::threads(1).unwrap().remove(0)).unwrap().threads(), 3);
}

#[test]
fn a_domain_can_be_joined_inside_catch_unwind() {
    let domain = Domain::threads(1).unwrap().remove(0);
    assert_eq!(std::panic::catch_unwind(|| domain.size()).unwrap(), 1);
    let joined = std::panic::catch_unwind(|| join(Ok(domain), Duration::from_secs(60)).map(|ctx| ctx.size()));
    assert_eq!(joined.unwrap().unwrap(), 1);
}
