//! The CPU backend. Its calls have ended when they return.

use std::fmt;
use std::sync::Arc;

use coc_core::quant::{HostWeight, Packed};
use coc_core::schedule::{BackendCaps, CountedCalls, PeerSums, Schedule};
use coc_core::{
    Allocation, Backend, BackendInfo, Device, Direction, Error, Kernel, Link, Matrix, Operands, Owner, Plan,
    PlanConfig, Problem, Result, Settings, Strategy, Stream, Transport,
};
use parking_lot::Mutex;

use crate::Compute;
use crate::composed::CpuPrimitives;
use crate::fused::{TILE_BYTES, Tiling};
use crate::memory::HostMemory;

/// The ranks' cores do the copying, so nothing is gained by overlap; chunks only bound the workspace.
const CAPS: BackendCaps = BackendCaps {
    native_world: false,
    native_groups: false,
    native_uneven: false,
    window_bytes: None,
    always_exact: true,
    peer_sums: PeerSums::None,
    side_stream: false,
    max_chunk_bytes: Some(4 << 20),
};

/// What this host's processor offers.
pub fn info() -> Result<BackendInfo> {
    Compute::new(1)?;
    let mut info = BackendInfo::default();
    info.devices.push(describe(std::thread::available_parallelism().map_or(1, usize::from)));
    Ok(info)
}

/// The processor in words, for a thread that may use these `cores`.
pub fn describe(cores: usize) -> String {
    let description = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = description.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, name)| name);
    format!("{model} with {cores} cores, {} kernels", Compute::instruction_set())
}

/// The backend for this rank of `link`.
pub fn open(link: Arc<dyn Link>, settings: &Settings) -> Result<Box<dyn Backend>> {
    let Some(transport) = link.clone().transport() else {
        return Err(Error::unsupported(
            "the CPU backend reaches ranks on other hosts only through MPI: build with `--features mpi`, and \
             start the ranks with mpirun or srun, without COC_RENDEZVOUS_DIR",
        ));
    };
    let (compute, counted) = (Compute::new(settings.threads)?, CountedCalls::new(CAPS, link.size()));
    let state = CpuState { compute, transport, workspace: HostMemory::new(0)?, counted };
    Ok(Box::new(Cpu(Arc::new(CpuShared { link, settings: settings.clone(), state: Mutex::new(state) }))))
}

struct Cpu(Arc<CpuShared>);

/// What the backend and its plans share.
struct CpuShared {
    link: Arc<dyn Link>,
    settings: Settings,
    state: Mutex<CpuState>,
}

struct CpuState {
    compute: Compute,
    transport: Box<dyn Transport>,
    workspace: HostMemory,
    counted: CountedCalls,
}

struct CpuPlan {
    shared: Arc<CpuShared>,
    steps: CpuSteps,
}

enum CpuSteps {
    Fused(Tiling),
    Composed(Schedule),
}

impl CpuShared {
    /// The fused plan, if `config` asks for one and the problem has one.
    fn tiling(&self, problem: &Problem, config: PlanConfig) -> Option<Tiling> {
        let stages = self.link.clone().stages().filter(|_| config.strategy == Strategy::Fused)?;
        Tiling::new(problem, stages, config.algorithm)
    }

    /// The workspace never shrinks, so every plan made so far still fits.
    fn grow_workspace(&self, bytes: usize) -> Result<()> {
        let workspace = &mut self.state.lock().workspace;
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

    fn pack(&self, weight: &HostWeight) -> Result<Packed> {
        crate::pack(weight)
    }

    unsafe fn transfer(
        &self,
        from: Matrix,
        to: Matrix,
        _: Direction,
        _: Option<&Owner>,
        _: Option<Stream>,
    ) -> Result<()> {
        // SAFETY: `transfer` requires two valid matrices of one shape, and on the CPU both are host memory.
        unsafe { self.launch(&Kernel::Copy { from, to }, &[], None) }
    }

    unsafe fn launch(&self, kernel: &Kernel, _: &[Option<&Owner>], _: Option<Stream>) -> Result<()> {
        // SAFETY: `launch` requires operands that are valid and keep the rules of the kernel, which ends here.
        unsafe { self.0.state.lock().compute.run(kernel) }
    }

    fn plan(&self, problem: &Problem, config: Option<PlanConfig>) -> Result<Box<dyn Plan>> {
        let shared = self.0.clone();
        if let Some(tiling) = shared.tiling(problem, config.unwrap_or(Strategy::Fused.into())) {
            return Ok(Box::new(CpuPlan { shared, steps: CpuSteps::Fused(tiling) }));
        }
        let schedule = Schedule::new(problem, &CAPS, config.map(|config| config.strategy));
        shared.grow_workspace(schedule.workspace_bytes())?;
        Ok(Box::new(CpuPlan { shared, steps: CpuSteps::Composed(schedule) }))
    }

    unsafe fn enqueue_counted(
        &self,
        problem: &Problem,
        config: Option<PlanConfig>,
        operands: &mut Operands,
        _: Option<Stream>,
    ) -> Result<()> {
        if let Some(tiling) = self.0.tiling(problem, config.unwrap_or(Strategy::Fused.into())) {
            let CpuState { compute, transport, .. } = &mut *self.0.state.lock();
            // SAFETY: the operands are valid for the problem. The ranks' calls were compared, so all run this tiling.
            return unsafe { tiling.run(&mut CpuPrimitives::new(compute, &mut **transport), operands) };
        }
        let strategy = config.map(|config| config.strategy);
        let bytes = self.0.state.lock().counted.workspace_bytes(problem, strategy, operands.counts);
        self.0.grow_workspace(bytes)?;
        let CpuState { compute, transport, workspace, counted } = &mut *self.0.state.lock();
        let mut primitives = CpuPrimitives::new(compute, &mut **transport);
        // SAFETY: the operands are valid for the problem. The workspace was grown for it, and its lock is held.
        unsafe { counted.run(problem, strategy, &mut primitives, operands, workspace.ptr())? };
        primitives.synchronize()
    }

    fn choices(&self, problem: &Problem) -> Vec<PlanConfig> {
        let config = |algorithm| PlanConfig { strategy: Strategy::Fused, algorithm };
        let mut fused = Vec::from_iter((0..TILE_BYTES.len() as u32).map(config));
        fused.retain(|&config| self.0.tiling(problem, config).is_some());
        // Small problems are one tile at any size.
        fused.dedup_by_key(|&mut config| self.0.tiling(problem, config).map(|tiling| tiling.cuts()));
        fused.into_iter().chain(CAPS.strategies(problem).into_iter().map(PlanConfig::from)).collect()
    }

    fn reserve(&self, problem: &Problem, config: Option<PlanConfig>) -> Result<()> {
        let schedules = CAPS.largest_schedules(problem, config.map(|config| config.strategy));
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
    fn strategy(&self) -> Strategy {
        match &self.steps {
            CpuSteps::Fused(_) => Strategy::Fused,
            CpuSteps::Composed(schedule) => schedule.strategy(),
        }
    }

    unsafe fn enqueue(&self, operands: &mut Operands, _: Option<Stream>) -> Result<()> {
        let CpuState { compute, transport, workspace, .. } = &mut *self.shared.state.lock();
        let mut primitives = CpuPrimitives::new(compute, &mut **transport);
        match &self.steps {
            // SAFETY: `enqueue` requires valid operands of this plan's problem. The ranks' calls were compared,
            // so all run this tiling.
            CpuSteps::Fused(tiling) => unsafe { tiling.run(&mut primitives, operands) },
            CpuSteps::Composed(schedule) => {
                // SAFETY: `enqueue` requires valid operands of this plan's problem. The workspace was grown for
                // this plan, and its lock is held.
                unsafe { schedule.run(&mut primitives, operands, workspace.ptr())? };
                primitives.synchronize()
            }
        }
    }
}

impl fmt::Display for CpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.steps {
            CpuSteps::Fused(tiling) => tiling.fmt(f),
            CpuSteps::Composed(schedule) => schedule.fmt(f),
        }
    }
}
