//! Starts ranks by running this test binary again, and talks to them.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, fmt, fs, io, thread};

use coc_ops::{Backend, Context, Domain, Result, TensorView, TensorViewMut};
use rustix::process::{Pid, Signal};

/// A domain's timeout that no test could wait for.
pub const NEVER: Duration = Duration::from_secs(24 * 3600);
/// A process that says nothing for this long hangs.
const PATIENCE: Duration = Duration::from_secs(300);

const IS_RANK: &str = "COC_TEST_IS_RANK";
const MARK: &str = "@@ ";

/// The processes of one test.
pub struct Job {
    test: String,
    id: String,
    folder: tempfile::TempDir,
}

/// One that is killed when the test ends.
pub struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Job {
    /// Must come first in a test. In a rank's process it runs `rank_main`, says how it ended, and exits.
    pub fn new<F: FnOnce() -> Result<()>>(rank_main: F) -> Self {
        if env::var_os(IS_RANK).is_some() {
            match rank_main() {
                Ok(()) => say("ok"),
                Err(error) => say(format_args!("{}: {error}", error.kind())),
            }
            process::exit(0);
        }
        let path = std::any::type_name::<F>().strip_suffix("::{{closure}}").expect("a closure in the test");
        let test = path.split_once("::").unwrap().1.to_owned();
        Self { test, id: coc_ops::__private::random_token(), folder: tempfile::tempdir().unwrap() }
    }

    /// An empty folder of this job's.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn assert_folder_is_empty(&self) {
        let left: Vec<_> = fs::read_dir(self.folder()).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(left.is_empty(), "left behind: {left:?}");
    }

    /// A rank's command behind `launcher`, with none of the variables of whatever runs the tests.
    pub fn under(&self, launcher: &[&str]) -> Command {
        let mut words = launcher.iter().map(Into::into).chain([env::current_exe().unwrap()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(["--exact", &self.test, "--nocapture"]).env(IS_RANK, "1");
        let inherited =
            ["RANK", "WORLD_", "LOCAL_", "MASTER_", "OMPI_COMM", "PMI", "SLURM_", "COC_JOB", "COC_REND"];
        for (name, _) in env::vars_os() {
            if inherited.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command
    }

    pub fn command(&self, rank: usize, size: usize) -> Command {
        self.command_under(&[], rank, size)
    }

    pub fn command_under(&self, wrapper: &[&str], rank: usize, size: usize) -> Command {
        let mut command = self.under(wrapper);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string()).env("COC_JOB_ID", &self.id);
        command
    }

    pub fn start(&self, rank: usize, size: usize) -> Process {
        Process::start(&mut self.command(rank, size))
    }

    /// The same, to meet in the job's folder.
    pub fn start_in_folder(&self, rank: usize, size: usize) -> Process {
        Process::start(self.command(rank, size).env("COC_RENDEZVOUS_DIR", self.folder()))
    }

    pub fn start_all(&self, size: usize) -> Vec<Process> {
        (0..size).map(|rank| self.start(rank, size)).collect()
    }
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let die_with_the_test = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(die_with_the_test) };
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        thread::spawn(move || {
            let mut said = output.lines().filter_map(|line| Some(line.ok()?.split_once(MARK)?.1.to_owned()));
            said.try_for_each(|line| sender.send(line))
        });
        Self { child, lines }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The next thing that it says.
    #[track_caller]
    pub fn hear(&self) -> String {
        self.lines.recv_timeout(PATIENCE).expect("it hangs, or ended without a word")
    }

    /// The next thing that it says must contain all of `parts`.
    #[track_caller]
    pub fn expect(&self, parts: &[&str]) {
        let line = self.hear();
        assert!(parts.iter().all(|part| line.contains(part)), "expected {parts:?}, but heard: {line}");
    }

    #[track_caller]
    pub fn expect_ok(&self) {
        assert_eq!(self.hear(), "ok");
    }

    /// Ends its `pause`.
    pub fn resume(&mut self) {
        writeln!(self.child.stdin.as_ref().unwrap()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Waits until it has exited, and returns whether it did so with status 0.
    pub fn succeeds(&mut self) -> bool {
        until(|| self.child.try_wait().unwrap()).success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Waits until `probe` finds something.
#[track_caller]
pub fn until<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Tells the test, in one write.
pub fn say(line: impl fmt::Display) {
    io::stdout().write_all(format!("{MARK}{line}\n").as_bytes()).unwrap();
}

/// Says "paused", and waits for the test to resume this rank.
pub fn pause() {
    say("paused");
    io::stdin().read_line(&mut String::new()).unwrap();
}

/// A number from the environment.
pub fn setting(name: &str) -> Option<usize> {
    env::var(name).ok().map(|value| value.parse().unwrap())
}

pub fn join_domain(domain: Domain, timeout: Duration) -> Result<Context> {
    Context::builder().backend(Backend::Cpu).threads(1).timeout(timeout).join(domain)
}

pub fn join(timeout: Duration) -> Result<Context> {
    join_domain(Domain::from_env()?, timeout)
}

/// An all-reduce of `len` elements that only all ranks' call `number` gives. It panics on a wrong one.
pub fn checked_sum(ctx: &Context, number: usize, len: usize) -> Result<()> {
    let size = ctx.size();
    let (input, mut output) = (vec![(number % 1_000_000 + ctx.rank()) as f32; len], vec![f32::NAN; len]);
    ctx.all_reduce(TensorView::new(&input, &[1, len])?, TensorViewMut::new(&mut output, &[1, len])?)?;
    let expected = (number % 1_000_000 * size + size * (size - 1) / 2) as f32;
    assert_eq!(output.iter().position(|&sum| sum != expected), None, "call {number} is wrong");
    Ok(())
}
