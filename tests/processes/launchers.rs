//! Ranks with the variables that launchers set. `tests/clusters` has the launchers themselves.

use std::time::Duration;

use coc_ops::Domain;

use crate::job::{Job, NEVER, Process, checked_sum, join, say};

/// `variables` is a list of `NAME=value`, in which `#` stands for the rank.
fn start(job: &Job, launcher: &[&str], variables: &str, rank: usize) -> Process {
    let variables =
        variables.replace('#', &rank.to_string()).replace("JOB_NUMBER", &job.folder().display().to_string());
    Process::start(
        job.under(launcher).envs(variables.split_whitespace().flat_map(|pair| pair.split_once('='))),
    )
}

#[test]
fn jobs_of_every_launcher_run_side_by_side() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        checked_sum(&ctx, 1, 4)?;
        say(format_args!("{} of {}", ctx.rank(), ctx.size()));
        Ok(())
    });
    let srun = "SLURM_PROCID=# SLURM_LOCALID=# SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=JOB_NUMBER \
                SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=2 SLURM_NTASKS_PER_NODE=4(x2) ENVIRONMENT=BATCH";
    let torchrun = "RANK=# LOCAL_RANK=# WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=JOB_NUMBER";
    let jobs = [
        format!("{srun} SLURM_STEP_ID=0"),
        format!("{srun} SLURM_STEP_ID=1"),
        format!("{srun} SLURM_STEP_ID=2 PMI_RANK=# PMI_SIZE=2"),
        format!("{torchrun} MASTER_PORT=29500"),
        // Under srun, torchrun's workers all inherit the variables of its one task.
        format!("{torchrun} MASTER_PORT=29501 SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_LOCALID=0 SLURM_STEP_ID=0"),
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=JOB_NUMBER.1 SLURM_PROCID=0".to_owned(),
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=JOB_NUMBER.2".to_owned(),
        "PMI_RANK=# PMI_SIZE=2 PMI_FD=6 MPI_LOCALRANKID=# MPI_LOCALNRANKS=2".to_owned(),
    ];
    // A shell stays between the launcher and each rank, as a user's script does.
    let script = ["sh", "-c", "\"$@\"; exit", "sh"];
    let ranks = [0, 1].map(|rank| jobs.each_ref().map(|variables| start(&job, &script, variables, rank)));
    for (rank, processes) in ranks.iter().enumerate() {
        processes.iter().for_each(|process| assert_eq!(process.hear(), format!("{rank} of 2")));
    }
}

#[test]
fn a_batch_script_is_one_rank() {
    let job = Job::new(|| {
        assert!(Domain::from_launcher()?.is_none());
        checked_sum(&join(Duration::from_secs(60))?, 1, 4)
    });
    start(&job, &[], "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=1 ENVIRONMENT=BATCH", 0).expect_ok();
}

#[test]
fn several_hosts_without_a_way_to_meet_fail_at_once() {
    let job = Job::new(|| join(NEVER).map(drop));
    start(&job, &[], "RANK=# WORLD_SIZE=16 LOCAL_RANK=1 LOCAL_WORLD_SIZE=8", 9).expect(&[
        "setup:",
        "only 8 of the 16 ranks are on this host",
        "COC_RENDEZVOUS_DIR",
    ]);
}

#[test]
fn half_of_a_launchers_variables_is_refused() {
    let job = Job::new(|| join(NEVER).map(drop));
    start(&job, &[], "WORLD_SIZE=2", 0).expect(&["invalid_argument:", "WORLD_SIZE is set, but RANK is not"]);
}

#[test]
fn an_inherited_rank_gives_way_to_mpiruns_but_one_that_its_task_sets_does_not() {
    let job = Job::new(|| {
        let domain = Domain::from_env()?;
        say(format_args!("{} of {}", domain.rank(), domain.size()));
        Ok(())
    });
    let (inherited, task) =
        ("RANK=0 WORLD_SIZE=8 LOCAL_RANK=0", "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3");
    let run = |variables: &str, script: &str| start(&job, &["sh", "-c", script, "sh"], variables, 0).hear();
    assert_eq!(run(inherited, &format!("{task} \"$@\"; exit")), "2 of 3");
    assert_eq!(run(&format!("{inherited} {task}"), "RANK=1 WORLD_SIZE=2 \"$@\"; exit"), "1 of 2");
}
