//! The `coc` command.

// A new dtype or activation must be a compile error wherever it has to be handled.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod args;
mod bench;
mod check;
mod info;
mod keywords;
mod quantize;
mod ranks;
mod report;
mod run;
mod shape;
mod sweep;
mod tune;
mod workload;

use std::process::ExitCode;

use clap::Parser;

use args::{Cli, Command};
use report::Status;

fn main() -> ExitCode {
    #[cfg(unix)]
    set_signal_actions();
    let cli = Cli::parse();
    let level =
        std::env::var("COC_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(tracing::Level::WARN);
    let logger = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).without_time();
    // By default the logger reports a failed write on the same stderr, and panics when that fails too.
    logger.log_internal_errors(false).init();

    let status = match &cli.command {
        Command::Bench(args) => bench::main(&cli.common, args),
        Command::Run(args) => run::main(&cli.common, args),
        Command::Check(args) => check::main(&cli.common, args),
        Command::Tune(sweep) => tune::main(&cli.common, sweep),
        Command::Info => info::main(&cli.common),
    };
    let status = status.unwrap_or_else(|error| {
        report::note(format_args!("error: {error:#}"));
        Status::of_error(&error)
    });
    ExitCode::from(status as u8)
}

/// Restores SIGCHLD, since the ranks' exit statuses would be lost if a parent had left it ignored. Ignores
/// SIGXFSZ, so that a write past `ulimit -f` is an error that we can report.
#[cfg(unix)]
fn set_signal_actions() {
    // SAFETY: neither call installs a handler.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}
