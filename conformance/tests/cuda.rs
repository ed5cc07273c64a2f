//! The peer kernel's checks on the CUDA stand-ins, with threads as ranks:
//! `scripts/simulate cuda cargo test -p coc-conformance --features cuda --test cuda`.
//!
//! With `COC_TEST_RANKS` they run on that many, in every dtype and both modes.

use std::{env, thread};

use coc_conformance::suite::{Outcome, Suite};
use coc_ops::{Backend, Context, ContextBuilder, Domain, Reduction};

fn assert_checks_pass(builder: ContextBuilder, size: usize, reduction: Reduction) {
    let builder = builder.backend(Backend::Cuda).checked(true);
    let (size, modes, dtype) = match env::var("COC_TEST_RANKS") {
        Ok(size) => (size.parse().unwrap(), Reduction::ALL, ""),
        Err(_) => (size, &[reduction][..], "bf16"),
    };
    let rank_main = |domain, reduction| {
        let suite = Suite::new(builder.clone().reduction(reduction).join(domain).unwrap(), builder.clone());
        let mut checks = suite.checks();
        checks.retain(|check| check.name.starts_with("peer") && check.name.ends_with(dtype));
        assert!(!checks.is_empty());
        for check in checks {
            assert_eq!(suite.run(&check, 0).unwrap(), Outcome::Passed, "{reduction}, {}", check.name);
        }
    };
    for &reduction in modes {
        thread::scope(|scope| {
            for domain in Domain::threads(size).unwrap() {
                scope.spawn(move || rank_main(domain, reduction));
            }
        });
    }
}

#[test]
fn threads_on_devices_of_their_own() {
    assert_checks_pass(Context::builder(), 2, Reduction::Fast);
}

#[test]
fn threads_on_one_device() {
    assert_checks_pass(Context::builder().device(15), 3, Reduction::Exact);
}
