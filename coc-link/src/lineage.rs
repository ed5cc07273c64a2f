//! This process and its ancestors. They tell which launcher is the innermost, and which ranks belong
//! together when they have no job id.

use std::fs;
use std::path::Path;

use coc_core::{Error, Link, Result};
use serde::{Deserialize, Serialize};

use crate::identity::{digest, namespace, this_machine};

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
    /// the rank its number counts as a launcher instead, unless it is a shell that runs one command at a time.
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

/// What stands in for a job id. Ranks that have none belong to rank 0's job if one process started them and
/// it, or if they started it or descend from it.
#[derive(Serialize, Deserialize)]
pub struct ImplicitJob {
    /// The machine and the namespace within which process ids mean the same.
    space: String,
    /// The process that started this one. An orphan's process group stands in for it.
    starter: u32,
    own: u32,
    /// The id and the process group of this process, of its parent, and so on.
    lineage: Vec<[u32; 2]>,
}

impl ImplicitJob {
    /// What an error says to ranks that did not find each other.
    pub const ADVICE: &str = "Ranks with no job id meet only if one process started them all; otherwise set \
                              COC_JOB_ID to the same value on all ranks of the job";

    pub fn of_this_process() -> Self {
        let lineage = lineage();
        let wrappers =
            lineage.iter().skip(1).take_while(|process| process.is_wrapper_of(&lineage[0])).count();
        let starter = match lineage.get(wrappers..).unwrap_or_default() {
            [child, parent, ..] if !parent.has_adopted(child) => parent.id,
            [orphan, ..] => orphan.group,
            [] => std::process::id(),
        };
        let lineage = lineage.iter().map(|process| [process.id, process.group]).collect();
        Self {
            space: digest(&(this_machine(), namespace("self/ns/pid"))),
            starter,
            own: std::process::id(),
            lineage,
        }
    }

    /// The job ids that rank 0 may have taken, this process's own first. Each comes with whether any rank 0
    /// with that id will do, or only one that is an ancestor.
    pub fn candidate_ids(&self) -> Vec<(String, bool)> {
        let mut starters = vec![self.starter];
        for &id in self.lineage.as_flattened() {
            starters.extend((!starters.contains(&id)).then_some(id));
        }
        starters
            .into_iter()
            .map(|id| (digest(&(&self.space, id)), id == self.starter || id == self.own))
            .collect()
    }

    /// Whether `process` is this one or an ancestor.
    pub fn descends_from(&self, process: u32) -> bool {
        self.lineage.iter().any(|&[id, _]| id == process)
    }

    /// Collective: fails if a rank does not belong to rank 0's job.
    pub fn check_members(&self, link: &dyn Link) -> Result<()> {
        let all = coc_core::all_gather(link, self)?;
        let root = &all[0];
        let belongs = |other: &Self| {
            let is_descendant = root.lineage.first().is_some_and(|&[id, _]| other.descends_from(id));
            other.space == root.space && ([other.starter, other.own].contains(&root.starter) || is_descendant)
        };
        let Some(rank) = all.iter().position(|other| !belongs(other)) else { return Ok(()) };
        Err(Error::setup(format!("rank 0 and rank {rank} may belong to different jobs. {}", Self::ADVICE))
            .with_rank_at_fault(rank))
    }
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
