//! This process and its ancestors. They tell which launcher is the innermost, and which ranks belong
//! together when they have no job id.

use std::fs;
use std::path::Path;

use crate::identity::{digest, this_machine};

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ksh", "zsh"];

/// A process, as /proc shows it.
#[derive(Default)]
pub struct Process {
    /// Its process id.
    pub id: u32,
    /// The variables that it was started with. Another user's process shows none.
    pub variables: Vec<(String, String)>,
    name: String,
    parent: u32,
    group: u32,
    session: u32,
}

/// This process, its parent, and so on. It is empty where there is no /proc.
pub fn lineage() -> Vec<Process> {
    let parent = |child: &Process| Process::read(&child.parent.to_string());
    std::iter::successors(Process::read("self"), parent).collect()
}

fn words(process: impl std::fmt::Display, file: &str) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{process}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()
}

/// Whether a shell's arguments are `-c` and a command that puts nothing in the background.
fn runs_one_at_a_time(arguments: &[String]) -> bool {
    let [_, flag, command] = arguments else { return false };
    flag == "-c"
        && !["&&", ">&", "&>"]
            .iter()
            .fold(command.clone(), |rest, other| rest.replace(other, ""))
            .contains('&')
}

impl Process {
    fn read(id: &str) -> Option<Self> {
        let stat = words(id, "stat").pop()?;
        let (id, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let mut numbers = rest.split(' ').skip(1).map(|number| number.parse().ok());
        let (parent, group, session) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let pair = |entry: &String| entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
        let variables = words(id, "environ").iter().filter_map(pair).collect();
        Some(Self { id: id.parse().ok()?, variables, name: name.to_owned(), parent, group, session })
    }

    /// The value that `name` had when it was started.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.iter().find(|(other, _)| other == name).map(|(_, value)| &**value)
    }

    /// Whether it is there only to run `rank`, as `timeout` or a rank's own script is. A process that gave
    /// the rank its number is not, unless it can start no other rank meanwhile.
    fn is_wrapper_of(&self, rank: &Self) -> bool {
        if SHELLS.contains(&&*self.name) && runs_one_at_a_time(&words(self.id, "cmdline")) {
            return true;
        }
        let mut numbers = rank.variables.iter().filter(|(name, _)| name.ends_with("RANK"));
        let is_script = rank.variable("RANK").is_some() && SHELLS.contains(&&*self.name);
        numbers.all(|number| self.variables.contains(number))
            && (is_script || self.runs(&words(rank.id, "cmdline")))
    }

    /// Whether its arguments end in `command`.
    fn runs(&self, command: &[String]) -> bool {
        let (own, Some((program, arguments))) = (words(self.id, "cmdline"), command.split_first()) else {
            return false;
        };
        match own.strip_suffix(arguments) {
            Some([_, .., last]) => Path::new(last).file_name() == Path::new(program).file_name(),
            _ => false,
        }
    }

    /// Whether `child`'s real parent has ended. A parent's own child is in its session or leads a new one.
    fn has_adopted(&self, child: &Self) -> bool {
        // A container's first process is an init, unless it is the launcher, which runs the ranks' own program.
        let is_init = self.name == "systemd" || (self.id == 1 && self.name != child.name);
        self.session != child.session && (child.session != child.id || is_init)
    }
}

/// Ranks with no job id belong to rank 0's job if one process started them and it, or if they started it
/// or descend from it.
pub struct Kin {
    /// Where process ids mean the same.
    space: String,
    /// The process that started this one. An orphan's process group stands in for it.
    starter: u32,
    own: u32,
    lineage: Vec<Process>,
}

impl Kin {
    /// What an error says to ranks that did not meet.
    pub const ADVICE: &str = "Ranks with no job id meet only if one process started them all; otherwise set \
                              COC_JOB_ID to the same value on all ranks of the job";

    fn of_this_process() -> Self {
        let lineage = lineage();
        let wrappers =
            lineage.iter().skip(1).take_while(|process| process.is_wrapper_of(&lineage[0])).count();
        let starter = match lineage.get(wrappers..).unwrap_or_default() {
            [child, parent, ..] if !parent.has_adopted(child) => parent.id,
            [orphan, ..] => orphan.group,
            [] => std::process::id(),
        };
        let ids = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        let space = digest(&format!("{} {}", this_machine(), ids.display()));
        Self { space, starter, own: std::process::id(), lineage }
    }

    /// This process's, if `name`, which is from [`name_in_job`], has no job id.
    pub fn unless_in_job(name: &str) -> Option<Self> {
        name.starts_with('\0').then(Self::of_this_process)
    }

    fn scope(&self, starter: u32) -> String {
        format!("{}/{starter}", self.space)
    }

    /// What may stand for rank 0's job id, this process's own first. Each comes with whether any rank 0 will
    /// do there, or only an ancestor.
    pub fn scopes(&self) -> Vec<(String, bool)> {
        let mut starters = vec![self.starter];
        for id in self.lineage.iter().flat_map(|process| [process.id, process.group]) {
            starters.extend((!starters.contains(&id)).then_some(id));
        }
        starters.into_iter().map(|id| (self.scope(id), id == self.starter || id == self.own)).collect()
    }

    /// Whether `process` is this one or an ancestor.
    pub fn descends_from(&self, process: u32) -> bool {
        self.lineage.iter().any(|ancestor| ancestor.id == process)
    }

    /// What a rank tells the others, for `first_stranger`.
    pub fn describe(&self) -> String {
        let starters = [self.starter, self.own].map(|id| self.scope(id));
        let ancestors = self.lineage.iter().map(|process| format!("{}={}", self.space, process.id));
        Vec::from_iter(starters.into_iter().chain(ancestors)).join(" ")
    }

    /// The first rank that does not belong with rank 0, from all ranks' descriptions.
    pub fn first_stranger(all: &[Vec<u8>]) -> Option<usize> {
        let words = |rank: usize| all[rank].split(|&byte| byte == b' ');
        let (starter, process) = (words(0).next(), words(0).nth(2));
        (1..all.len()).find(|&rank| !words(rank).any(|word| [starter, process].contains(&Some(word))))
    }
}

/// A domain's name within `job`, which is empty if the ranks have no job id.
pub fn name_in_job(job: &str, name: &str) -> String {
    format!("{job}\0{name}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_parent_from_another_session_has_adopted_its_child() {
        let process =
            |id, session| Process { id, session, name: format!("program {id}"), ..Process::default() };
        let (child, leader) = (process(30, 10), process(30, 30));
        assert!(!process(20, 10).has_adopted(&child) && !process(20, 10).has_adopted(&leader));
        assert!(process(5, 5).has_adopted(&child) && process(1, 1).has_adopted(&leader));
        assert!(!Process { name: leader.name.clone(), ..process(1, 1) }.has_adopted(&leader));
    }

    #[test]
    fn a_shell_that_runs_commands_in_the_background_may_start_several_ranks() {
        let is_wrapper = |command: &str| runs_one_at_a_time(&["sh", "-c", command].map(String::from));
        assert!(is_wrapper("cd job && RANK=1 worker 2>&1 | tee log") && !is_wrapper("worker 0 & worker 1"));
    }
}
