//! The CPU backend. Its calls have ended when they return.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use coc_core::schedule::{BackendCaps, Schedule};
use coc_core::{
    Allocation, Backend, BackendInfo, Device, Direction, Error, Kernel, Link, Matrix, Operands, Owner, Plan,
    PlanConfig, Problem, Result, Settings, Strategy, Stream,
};

use crate::composed::{Host, Transport};
use crate::fused::{TILE_BYTES, Tiling};
use crate::memory::HostMemory;
use crate::{Compute, SharedLink};

/// The ranks' cores do the copying, so nothing is gained by overlap; chunks only bound the workspace.
const PROFILE: BackendCaps = BackendCaps {
    native_world: false,
    native_groups: false,
    always_exact: true,
    side_stream: false,
    overlap: None,
    max_chunk_bytes: Some(4 << 20),
};

/// What this host's processor offers.
pub fn info() -> Result<BackendInfo> {
    Compute::new(1)?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let description = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = description.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let mut info = BackendInfo::default();
    info.devices.push(format!(
        "{} with {cores} cores, {} kernels",
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        Compute::instruction_set()
    ));
    Ok(info)
}

/// The backend for this rank of `link`.
pub fn open(link: Arc<dyn Link>, settings: &Settings) -> Result<Box<dyn Backend>> {
    let shared = (link.clone() as Arc<dyn Any + Send + Sync>).downcast::<SharedLink>().ok();
    let transport = match &shared {
        Some(shared) => shared.clone(),
        None => between_hosts(link.clone())?,
    };
    let state = State { compute: Compute::new(settings.threads)?, workspace: HostMemory::new(0)? };
    Ok(Box::new(Cpu(Arc::new(Rank {
        link,
        transport,
        shared,
        profile: PROFILE,
        settings: settings.clone(),
        state: Mutex::new(state),
    }))))
}

#[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
fn between_hosts(link: Arc<dyn Any + Send + Sync>) -> Result<Arc<dyn Transport>> {
    #[cfg(feature = "mpi")]
    if let Ok(link) = link.downcast() {
        return Ok(Arc::new(crate::mpi::MpiTransport::new(link)));
    }
    Err(Error::unsupported(
        "the CPU backend reaches ranks on other hosts only through MPI: build with `--features mpi`, and \
         start the ranks with mpirun or srun, without COC_RENDEZVOUS_DIR",
    ))
}

struct Cpu(Arc<Rank>);

/// What the backend and its plans share.
struct Rank {
    link: Arc<dyn Link>,
    transport: Arc<dyn Transport>,
    /// Present where the fused plans can run.
    shared: Option<Arc<SharedLink>>,
    profile: BackendCaps,
    settings: Settings,
    state: Mutex<State>,
}

struct State {
    compute: Compute,
    workspace: HostMemory,
}

struct CpuPlan {
    rank: Arc<Rank>,
    steps: Steps,
}

enum Steps {
    Fused(Tiling, Arc<SharedLink>),
    Composed(Schedule),
}

impl Rank {
    /// A panic in the caller's kernel leaves nothing here half-changed.
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tiling(&self, problem: &Problem, choice: Option<PlanConfig>) -> Option<(Tiling, Arc<SharedLink>)> {
        let choice = choice.unwrap_or(Strategy::Fused.into());
        let shared = self.shared.as_ref().filter(|_| choice.strategy == Strategy::Fused)?;
        Some((Tiling::new(problem, shared.slot_bytes(), choice.algorithm)?, shared.clone()))
    }

    /// It never shrinks, so every plan made so far still fits.
    fn grow_workspace(&self, bytes: usize) -> Result<()> {
        let workspace = &mut self.state().workspace;
        if workspace.len() < bytes {
            *workspace = HostMemory::new(bytes)?;
        }
        Ok(())
    }
}

impl Backend for Cpu {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn allocate(&self, bytes: usize) -> Result<Owner> {
        Ok(Arc::new(HostMemory::new(bytes)?))
    }

    unsafe fn transfer(
        &self,
        from: Matrix,
        to: Matrix,
        _: Direction,
        _: Option<&Owner>,
        _: Option<Stream>,
    ) -> Result<()> {
        // SAFETY: both are valid host matrices of one shape.
        unsafe { self.launch(&Kernel::Copy { from, to }, &[], None) }
    }

    unsafe fn launch(&self, kernel: &Kernel, _: &[Option<&Owner>], _: Option<Stream>) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe { self.0.state().compute.run(kernel) };
        Ok(())
    }

    fn plan(&self, problem: &Problem, choice: Option<PlanConfig>) -> Result<Box<dyn Plan>> {
        let rank = self.0.clone();
        let steps = rank
            .tiling(problem, choice)
            .map(|(tiling, link)| Steps::Fused(tiling, link))
            .unwrap_or_else(|| {
                Steps::Composed(Schedule::new(problem, &rank.profile, choice.map(|choice| choice.strategy)))
            });
        if let Steps::Composed(schedule) = &steps {
            rank.grow_workspace(schedule.workspace_bytes())?;
        }
        Ok(Box::new(CpuPlan { rank, steps }))
    }

    fn choices(&self, problem: &Problem) -> Vec<PlanConfig> {
        let mut fused: Vec<_> = (0..TILE_BYTES.len() as u32)
            .map(|algorithm| PlanConfig { strategy: Strategy::Fused, algorithm })
            .collect();
        fused.retain(|&choice| self.0.tiling(problem, Some(choice)).is_some());
        // Small problems are one tile at any size.
        fused.dedup_by_key(|&mut choice| self.0.tiling(problem, Some(choice)).map(|(tiling, _)| tiling));
        fused
            .into_iter()
            .chain(self.0.profile.strategies(problem).into_iter().map(PlanConfig::from))
            .collect()
    }

    fn reserve(&self, problem: &Problem, choice: Option<PlanConfig>) -> Result<()> {
        let schedules = self.0.profile.largest_schedules(problem, choice.map(|choice| choice.strategy));
        self.0.grow_workspace(schedules.iter().map(Schedule::workspace_bytes).max().unwrap_or(0))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn status(&self) -> Result<()> {
        self.0.link.failure().map_or(Ok(()), Err)
    }

    fn abort(&self) {}

    fn split(&self, link: Arc<dyn Link>) -> Result<Box<dyn Backend>> {
        open(link, &self.0.settings)
    }
}

impl Plan for CpuPlan {
    unsafe fn enqueue(&self, operands: &mut Operands, _: Option<Stream>) -> Result<()> {
        let State { compute, workspace } = &mut *self.rank.state();
        match &self.steps {
            // SAFETY: the caller vouches for the operands, and has compared the ranks' calls.
            Steps::Fused(tiling, link) => unsafe { tiling.run(link, compute, operands) },
            Steps::Composed(schedule) => {
                let mut host = Host::new(compute, &*self.rank.transport);
                // SAFETY: as above; the workspace was grown for this plan, and its lock is held.
                unsafe { schedule.run(&mut host, operands, workspace.ptr())? };
                host.settle()
            }
        }
    }
}

impl fmt::Display for CpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.steps {
            Steps::Fused(tiling, _) => tiling.fmt(f),
            Steps::Composed(schedule) => schedule.fmt(f),
        }
    }
}
