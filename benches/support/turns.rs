//! Times calls on the CPU, with a thread for each rank.
//!
//! The calls that are compared take turns, so that all meet the same noise. Each takes the next of many weights, as a
//! model's layers do, so that no cache holds it.

use std::time::Instant;

use clap::Parser;
use coc_ops::{Backend, Context, Domain, Result};
use serde_json::Value;

pub const K: usize = 2048;
pub const N: usize = 4096;
/// A rank's weights of each kind. Far more than any cache holds.
pub const WEIGHT_BYTES: usize = 384 << 20;

#[derive(Clone, Copy, Parser)]
struct Args {
    #[arg(long, default_value_t = 2)]
    world_size: usize,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// `cargo bench` passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

/// Runs `cases` on every rank, with the number of rounds, and prints each of rank 0's as a line of JSON.
pub fn print_cases(cases: fn(&Context, usize) -> Result<Vec<Value>>) -> Result<()> {
    let args = Args::parse();
    let run_rank = |domain| {
        cases(&Context::builder().backend(Backend::Cpu).threads(1).join(domain)?, args.rounds.into())
    };
    let cases = std::thread::scope(|scope| {
        let domains = Domain::threads(args.world_size)?.into_iter();
        let ranks = Vec::from_iter(domains.map(|domain| scope.spawn(move || run_rank(domain))));
        ranks.into_iter().map(|rank| rank.join().expect("a rank panicked")).collect::<Result<Vec<_>>>()
    })?;
    cases[0].iter().for_each(|case| println!("{case}"));
    Ok(())
}

/// For each turn, the slowest rank's seconds for each call.
pub struct Turns(Vec<Vec<f64>>);

impl Turns {
    /// In each turn, gives `call` each number below `calls`.
    pub fn time(
        ctx: &Context,
        calls: usize,
        turns: usize,
        mut call: impl FnMut(usize) -> Result<()>,
    ) -> Result<Self> {
        let (mut order, mut rng) = (Vec::from_iter(0..calls), fastrand::Rng::with_seed(0));
        let mut all = vec![vec![0.0; calls]; 1 + turns];
        for turn in &mut all {
            // No call always follows the same other one. All ranks draw the same order.
            rng.shuffle(&mut order);
            for &index in &order {
                ctx.barrier()?;
                let started = Instant::now();
                call(index)?;
                let seconds = ctx.all_gather_values(&started.elapsed().as_secs_f64())?;
                turn[index] = seconds.into_iter().fold(0.0, f64::max);
            }
        }
        // The first turn made the plans.
        Ok(Self(all.split_off(1)))
    }

    pub fn seconds(&self, call: usize) -> f64 {
        median(self.0.iter().map(|turn| turn[call]))
    }

    /// The time of `call` over that of `twin`.
    pub fn ratio(&self, call: usize, twin: usize) -> f64 {
        median(self.0.iter().map(|turn| turn[call] / turn[twin]))
    }
}

pub fn random<T>(ctx: &Context, len: usize, round: fn(f32) -> T) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(ctx.rank() as u64 + len as u64);
    (0..len).map(|_| round(0.25 * (rng.f32() - 0.5))).collect()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
