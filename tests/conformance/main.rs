//! The conformance suite and case files on the CPU backend, with threads as ranks.

mod case_files;

use coc_conformance::suite::{Outcome, Suite};
use coc_ops::Context;
use coc_ops::mock::MockDomains;

fn passes(size: usize, threads: usize, filter: &str) {
    let ranks = MockDomains::new(size).configure(|builder| builder.threads(threads));
    let counts = ranks.run(|ctx| {
        let (suite, mut passed) = (Suite::new(ctx, Context::builder()), 0);
        for check in suite.checks().iter().filter(|check| check.name.contains(filter)) {
            match suite.run(check, 0).unwrap() {
                Outcome::Passed => passed += 1,
                Outcome::Skipped(_) if size == 1 => {}
                outcome => panic!("{}: {outcome:?}", check.name),
            }
        }
        passed
    });
    assert!(counts.unwrap()[0] >= 3);
}

macro_rules! at_sizes {
    ($($name:ident: $size:literal,)+) => {
        $(#[test]
        fn $name() {
            passes($size, 1, "");
        })+
    };
}

at_sizes! {
    one_rank: 1,
    two_ranks: 2,
    three_ranks: 3,
    four_ranks: 4,
    five_ranks: 5,
    six_ranks: 6,
    seven_ranks: 7,
    eight_ranks: 8,
}

#[test]
fn sixteen_ranks_in_two_dimensions() {
    passes(16, 1, "all_gather_matmul_reduce_scatter");
}

#[test]
fn two_ranks_of_three_threads() {
    passes(2, 3, "");
}
