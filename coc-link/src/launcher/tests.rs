use std::collections::HashMap;

use coc_core::Result;

use super::{Bootstrap, Environment, Launch};
use crate::lineage::Process;

fn pairs(variables: &str) -> impl Iterator<Item = (String, String)> {
    variables
        .split_whitespace()
        .flat_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
}

fn with_variables<T>(variables: &str, read: impl FnOnce(Environment) -> T) -> T {
    with_ancestors(&[variables], read)
}

/// `lineage` has the variables of the process, of its parent, and so on.
fn with_ancestors<T>(lineage: &[&str], read: impl FnOnce(Environment) -> T) -> T {
    let own: HashMap<_, _> = pairs(lineage[0]).collect();
    let process = |variables: &&str| {
        let mut process = Process::default();
        process.variables.extend(pairs(variables));
        process
    };
    read(Environment {
        variable: &|name| own.get(name).map(Into::into),
        lineage: &|| lineage.iter().map(process).collect(),
    })
}

fn launch(variables: &str) -> Result<Option<Launch>> {
    with_variables(variables, |environment| environment.launch())
}

#[test]
fn all_values_come_from_the_innermost_launcher() {
    let slurm = "SLURM_PROCID=4 SLURM_NTASKS=5 SLURM_LOCALID=4 SLURM_STEP_ID=0";
    let mpich = format!("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=2 {slurm}");
    let open_mpi =
        format!("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=1 {mpich}");
    let torchrun = format!("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 {open_mpi}");
    let expected = [
        (slurm, 4, 5, Some(4)),
        (&mpich, 2, 4, Some(2)),
        (&open_mpi, 1, 3, Some(1)),
        (&torchrun, 0, 2, Some(0)),
    ];
    for (variables, rank, size, local_rank) in expected {
        let launched = Launch { rank, size, local_rank, local_size: None, bootstrap: Bootstrap::Host };
        assert_eq!(launch(variables).unwrap(), Some(launched));
    }
}

#[test]
fn slurm_lists_the_tasks_of_each_node() {
    let step = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=11 SLURM_STEP_ID=3 SLURM_TASKS_PER_NODE=8(x4) SLURM_JOB_ID=1 COC_RENDEZVOUS_DIR=/x";
    for (list, node, tasks) in [
        ("3(x3),2", 2, Some(3)),
        ("3(x3),2", 3, Some(2)),
        ("2,9", 1, Some(9)),
        ("2", 1, None),
        ("?", 0, None),
    ] {
        let variables =
            format!("{step} SLURM_STEP_TASKS_PER_NODE={list} SLURM_NODEID={node} PMI_RANK=0 PMI_SIZE=11");
        match launch(&variables) {
            Ok(launch) => assert_eq!(launch.unwrap().local_size, Some(tasks.unwrap())),
            Err(error) => assert!(tasks.is_none() && error.to_string().contains("SLURM_STEP_TASKS_PER_NODE")),
        }
    }
}

#[test]
fn a_batch_script_and_an_interactive_shell_are_not_launched() {
    for variables in ["ENVIRONMENT=BATCH", "SLURM_STEP_ID=4294967290", "SLURM_STEP_ID=-6", "SLURM_PROCID="] {
        assert_eq!(launch(&format!("SLURM_PROCID=0 SLURM_NTASKS=8 {variables}")).unwrap(), None);
    }
}

#[test]
fn several_hosts_meet_in_the_folder_or_else_by_mpi() {
    let mpirun =
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=1";
    let bootstrap = |variables: &str| launch(variables).map(|launch| launch.unwrap().bootstrap);
    assert_eq!(
        bootstrap(&format!("{mpirun} COC_RENDEZVOUS_DIR=/x")).unwrap(),
        Bootstrap::Folder("/x".into())
    );
    let srun = "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)";
    for variables in [mpirun, &format!("{srun} PMIX_RANK=0")] {
        assert_eq!(
            bootstrap(variables).ok(),
            cfg!(feature = "mpi").then_some(Bootstrap::Mpi { forced: false })
        );
    }
    assert!(bootstrap(srun).unwrap_err().to_string().contains("only 2 of the 4 ranks are on this host"));
}

#[test]
fn a_job_on_one_host_keeps_out_of_the_folder() {
    let launched = launch("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 COC_RENDEZVOUS_DIR=/x").unwrap();
    assert_eq!(launched.unwrap().bootstrap, Bootstrap::Host);
}

#[test]
fn rank_counts_only_if_it_was_set_within_the_outer_launcher() {
    let size = |lineage: &[&str]| with_ancestors(lineage, |it| it.launch()).unwrap().unwrap().size;
    for outer in [
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=#",
        "PMI_RANK=0 PMI_SIZE=#",
        "SLURM_PROCID=0 SLURM_NTASKS=#",
    ] {
        let (four, one) = (outer.replace('#', "4"), outer.replace('#', "1"));
        // The launcher's own variables may not show, as on another host.
        for inherited in ["RANK=0", "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", "RANK=1 WORLD_SIZE=2", "WORLD_SIZE=2"]
        {
            assert_eq!(size(&[&format!("{inherited} {four}"), ""]), 4, "{inherited}");
        }
        let container = "RANK=0 WORLD_SIZE=8 LOCAL_RANK=0";
        let (task, only_task) = (format!("{container} {four}"), format!("{container} {one}"));
        assert_eq!(size(&[&task, &task, container]), 4);
        assert_eq!(size(&[&only_task, container]), 1);
        assert_eq!(size(&[&only_task, &only_task, container]), 8);
        for own in ["RANK=0 WORLD_SIZE=1", "RANK=0 WORLD_SIZE=8 LOCAL_RANK=0 LOCAL_WORLD_SIZE=8"] {
            assert_ne!(size(&[&format!("{own} {four}"), &task, container]), 4, "{own}");
        }
    }
}

#[test]
fn hydras_port_mode_gives_the_rank() {
    let launched = launch("PMI_ID=1 PMI_PORT=host:1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2").unwrap();
    assert_eq!(
        launched,
        Some(Launch {
            rank: 1,
            size: 2,
            local_rank: Some(1),
            local_size: Some(2),
            bootstrap: Bootstrap::Host
        })
    );
}

#[test]
fn variables_that_allow_one_rank_are_honoured() {
    for variables in ["WORLD_SIZE=1 LOCAL_RANK=0", "SLURM_NTASKS=8", "COC_FORCE_MPI=False"] {
        assert_eq!(launch(variables).unwrap(), None);
    }
}

#[test]
fn a_group_takes_the_launchers_place_on_the_host() {
    let place =
        with_variables("RANK=3 WORLD_SIZE=4 LOCAL_RANK=3 LOCAL_WORLD_SIZE=4", |it| it.place_on_host());
    assert_eq!(place.unwrap(), (Some(3), 4));
}

#[test]
fn bad_variables_are_named() {
    for (variables, fault) in [
        ("RANK=0", "RANK is set, but WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "WORLD_SIZE is set, but RANK is not"),
        ("WORLD_SIZE=2 SLURM_PROCID=0 SLURM_NTASKS=1", "WORLD_SIZE is set, but RANK is not"),
        ("LOCAL_RANK=1", "LOCAL_RANK is set, but RANK is not"),
        ("OMPI_COMM_WORLD_SIZE=2", "but OMPI_COMM_WORLD_RANK is not"),
        ("PMI_SIZE=2", "but PMI_RANK is not"),
        ("PMI_ID=1 PMI_PORT=host:1 MPI_LOCALNRANKS=2", "PMI_ID is set, but PMI_SIZE is not"),
        ("SLURM_STEP_NUM_TASKS=2", "but SLURM_PROCID is not"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_ID=x", "SLURM_STEP_ID must be a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2 and WORLD_SIZE is 2"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=0", "LOCAL_WORLD_SIZE must be at least 1"),
        ("COC_FORCE_MPI=maybe", "COC_FORCE_MPI must be 1 or 0"),
        ("COC_FORCE_MPI=1", "COC_FORCE_MPI is set, but"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=a COC_RENDEZVOUS_DIR=/x", "set COC_JOB_ID"),
        ("RANK=-1 WORLD_SIZE=2", "RANK must be a whole number, not \"-1\""),
        ("RANK=0 WORLD_SIZE=2 COC_FORCE_MPI=1", "COC_FORCE_MPI is set, but"),
        ("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=1 COC_RENDEZVOUS_DIR=/x", "set COC_JOB_ID"),
    ] {
        let error = launch(variables).unwrap_err();
        assert!(error.to_string().contains(fault), "{error}");
    }
}

#[test]
fn the_users_job_id_comes_before_the_launchers() {
    let job_id = |variables: &str| with_variables(variables, |environment| environment.job_id());
    assert_eq!(job_id("RANK=0 MASTER_PORT=29500 SLURM_PROCID=0 SLURM_JOB_ID=7"), "29500");
    assert_eq!(job_id("RANK=0 MASTER_PORT=29500 COC_JOB_ID=mine"), "mine");
}
