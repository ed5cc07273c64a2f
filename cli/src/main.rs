//! The `coc` command.

mod args;
mod bench;
mod check;
mod info;
mod ranks;
mod report;
mod run;
mod tune;

use std::process::ExitCode;

use clap::Parser;
use coc_ops::ErrorKind;

use args::{Cli, Command};

/// The exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Right = 0,
    Failed = 1,
    BadInput = 2,
    Unsupported = 3,
}

fn main() -> ExitCode {
    #[cfg(unix)]
    set_signal_actions();
    let cli = Cli::parse();
    let level =
        std::env::var("COC_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(tracing::Level::WARN);
    let logger = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).without_time();
    // It would report a failed write on the same stderr, and panic when that failed too.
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
        match error.downcast_ref::<coc_ops::Error>().map(coc_ops::Error::kind) {
            Some(ErrorKind::InvalidArgument) => Status::BadInput,
            Some(ErrorKind::Unsupported) => Status::Unsupported,
            _ => Status::Failed,
        }
    });
    ExitCode::from(status as u8)
}

/// With SIGCHLD left ignored by a parent, the ranks' exit statuses would be lost. With SIGXFSZ ignored, a
/// write past `ulimit -f` is an error that we can name.
#[cfg(unix)]
fn set_signal_actions() {
    // SAFETY: neither call installs a handler.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}

/// An error in what the user gave.
fn bad_input(message: impl Into<String>) -> anyhow::Error {
    coc_ops::Error::new(ErrorKind::InvalidArgument, message).into()
}
