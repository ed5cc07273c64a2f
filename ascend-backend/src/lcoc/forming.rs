//! How the ranks of a domain get an lcoc group, or agree to do without.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;
use std::{env, process};

use atb_sys::{ParallelType, Param};
use coc_core::{DType, Error, Link, Result, all_gather, wait};

use super::peers::{LcocMode, PeerInfo, select_mode};
use super::registry::{self, IdleGroups, LcocGroup};
use crate::launcher::OperationCache;
use crate::libraries::Checked;
use crate::npu::{Npu, wait_for};
use crate::view::{View, placeholder};

/// Set to `off`, it makes all ranks take the composed plans.
const SWITCH: &str = "COC_ASCEND_LCOC";
/// Rank 0 listens on this loopback port plus the id, unless `LCAL_COMM_ID` moves it.
const BASE_PORT: u16 = 10_067;
/// ATB 8.1 has no higher id.
const LAST_OLD_ID: u16 = 63;
/// Higher ids would reach the ports that Linux hands to outgoing connections.
const LAST_ID: u16 = 20_000;
/// On an Atlas A2, Setup accepts 16 ranks too, but with tilings that are made for 8.
const MAX_RANKS_ON_A2: usize = 8;
/// How long a rank waits for its first Setup before it asks whether a peer's was refused.
const REFUSAL_WAIT: Duration = Duration::from_secs(5);

/// Collective. With a group, ATB's context is made too, so that asking which shapes lcoc takes cannot fail on one rank.
pub fn join(
    npu: &Arc<Npu>,
    link: &dyn Link,
    wanted: Option<u16>,
) -> Result<(Option<LcocGroup>, OperationCache)> {
    let mut operations = OperationCache::default();
    let (rank, size) = (link.rank(), link.size());
    let mut idle = IdleGroups::take(rank, size, npu.ordinal);
    let all = all_gather(link, &own_info(npu, size, wanted, &idle)?)?;
    let threads = match select_mode(&all, link.on_one_host())? {
        LcocMode::Processes => false,
        LcocMode::Threads if wants_determinism() => {
            tracing::info!("not using lcoc: LCCL_DETERMINISTIC does not work between threads");
            return Ok((None, operations));
        }
        LcocMode::Threads => true,
        LcocMode::Off(reason) => {
            tracing::info!("not using lcoc: {reason}");
            return Ok((None, operations));
        }
    };
    operations.context(npu).checked()?;
    let common = all[0].idle.iter().find(|&nonce| all.iter().all(|peer| peer.idle.contains(nonce)));
    if let Some(index) = idle.0.iter().position(|group| Some(&group.nonce) == common) {
        return Ok((Some(idle.0.swap_remove(index)), operations));
    }
    drop(idle);

    let (domain, nonce) = share_name(link, &all, threads)?;
    let has_two_dim = npu.libraries.atb.has_two_dim();
    let group = LcocGroup { domain, nonce, rank, size, device: npu.ordinal, threads, has_two_dim };
    group.register()?;
    let what = format!("forming the lcoc group {} ({SWITCH}=off does without one)", group.domain);
    let (operations, refusal) = form(npu, link, &group, operations).map_err(|error| error.context(what))?;
    if let Some(refusal) = refusal {
        tracing::warn!("not using lcoc: {refusal}");
        return Ok((None, operations));
    }
    Ok((Some(group), operations))
}

fn wants_determinism() -> bool {
    env::var("LCCL_DETERMINISTIC").is_ok_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
}

fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| Error::setup(format!("the system gave no random number: {error}")))
}

fn own_info(npu: &Npu, size: usize, wanted: Option<u16>, idle: &IdleGroups) -> Result<PeerInfo> {
    // Process ids alone repeat across containers.
    static PROCESS: LazyLock<Result<u64>> = LazyLock::new(random);
    let (atb, visible) = (&npu.libraries.atb, npu.visible_devices);
    let unsupported_reason = match env::var(SWITCH).unwrap_or_default().as_str() {
        "off" => format!("{SWITCH} is off"),
        "" | "on" if !npu.is_a2_or_a3 => format!("the chip is {}, not an Atlas A2 or A3", npu.chip),
        "" | "on" if size > MAX_RANKS_ON_A2 && !npu.is_a3() => {
            format!("the chip is {}, and only an Atlas A3 takes more than {MAX_RANKS_ON_A2} ranks", npu.chip)
        }
        "" | "on" if visible < size => {
            format!("only {visible} devices are visible, but ATB wants to see {size}")
        }
        "" | "on" => String::new(),
        other => return Err(Error::invalid(format!("{SWITCH} must be `on` or `off`, not {other:?}"))),
    };
    let wanted = wanted.map(|id| id.to_string()).unwrap_or_default();
    let suits = |group: &&LcocGroup| wanted.is_empty() || group.domain == wanted;
    // A container may renumber the devices, which only HCCL can find out.
    let devices = std::fs::read_link("/proc/self/ns/mnt").unwrap_or_default();
    Ok(PeerInfo {
        process: format!("{} {}", process::id(), PROCESS.clone()?),
        device: format!("{} in {}", npu.physical_number(), devices.display()),
        fingerprint: format!(
            "{} with ATB {} (2D: {})",
            npu.chip,
            atb.version().checked()?,
            atb.has_two_dim()
        ),
        unsupported_reason,
        used: registry::names(),
        idle: idle.0.iter().filter(suits).map(|group| group.nonce).collect(),
        wanted,
    })
}

/// Collective: rank 0 names the new group. Returns the name and the group's nonce.
fn share_name(link: &dyn Link, all: &[PeerInfo], threads: bool) -> Result<(String, u64)> {
    let is_used = |name: &String| all.iter().any(|peer| peer.used.contains(name));
    let wanted = &all[0].wanted;
    if is_used(wanted) {
        return Err(registry::in_use(wanted));
    }
    let proposal = if link.rank() == 0 { propose(wanted, threads, is_used) } else { Ok(Default::default()) };
    all_gather(link, &proposal)?.swap_remove(0)
}

fn propose(wanted: &str, threads: bool, is_used: impl Fn(&String) -> bool) -> Result<(String, u64)> {
    let nonce = random()?;
    let name = match (wanted.parse().ok(), threads) {
        (None, true) => format!("coc-ops-{nonce}"),
        (Some(_), true) => wanted.into(),
        (Some(id), false) => claim(id).map(|()| wanted.into()).map_err(Error::setup)?,
        // The old ids are tried from the top, since other users of ATB count from 0.
        (None, false) => (1..=LAST_OLD_ID)
            .rev()
            .chain(LAST_OLD_ID + 1..=LAST_ID)
            .find(|&id| !is_used(&id.to_string()) && claim(id).is_ok())
            .ok_or_else(|| Error::setup("no lcoc domain id has a free loopback port"))?
            .to_string(),
    };
    Ok((name, nonce))
}

/// Takes an id for the life of this process, if its port is free.
fn claim(id: u16) -> Result<(), String> {
    let base = env::var("LCAL_COMM_ID").ok().and_then(|address| address.rsplit_once(':')?.1.parse().ok());
    let port = base.unwrap_or(BASE_PORT).checked_add(id);
    let port = port.ok_or(format!("lcoc domain {id} has a port above 65535"))?;
    let taken = |error| format!("lcoc domain {id} needs the loopback port {port}, which is taken: {error}");
    let lock = lock_port(port).map_err(taken)?;
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(taken)?;
    std::mem::forget(lock);
    Ok(())
}

/// lcoc binds its port only later, and trusts whoever connects. Until then two jobs could find it free
/// and mix their ranks, so they first take a name that, like the port, belongs to the network namespace.
#[cfg(target_os = "linux")]
fn lock_port(port: u16) -> std::io::Result<std::os::unix::net::UnixDatagram> {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("coc-ops-lcoc-port-{port}"))?)
}

#[cfg(not(target_os = "linux"))]
fn lock_port(_port: u16) -> std::io::Result<Box<()>> {
    Err(std::io::ErrorKind::Unsupported.into())
}

/// Collective: makes the domain's first Setup, which waits for all ranks without a limit of its own.
/// Returns what ATB refused it with on any rank, if it has ended on all.
fn form(
    npu: &Arc<Npu>,
    link: &dyn Link,
    group: &LcocGroup,
    mut operations: OperationCache,
) -> Result<(OperationCache, Option<String>)> {
    let (param, rank) = (Param::LinearParallel(group.param(ParallelType::LINEAR_ALL_REDUCE)), group.rank);
    let own = Arc::new(OnceLock::new());
    let refusal = own.clone();
    let setup = npu.start(move |npu| {
        let tensor = View::from(placeholder(0, DType::F16, (256, 256), true)).for_atb()?;
        // SAFETY: `start` makes the device current.
        if let Err(error) = unsafe { operations.setup(npu, &param, &[tensor, tensor], &[tensor]) } {
            refusal.get_or_init(|| format!("on rank {rank}, {error}"));
        }
        Ok(operations)
    })?;
    let share = || all_gather(link, &own.get().cloned()).map(|all| all.into_iter().flatten().next());
    let explain = |error: Error, shared: Option<&String>| match own.get().or(shared) {
        Some(refusal) if !error.to_string().contains(refusal) => error.context(refusal),
        _ => error,
    };
    // A refusal on one rank holds the others in Setup until the timeout closes the link, so it is shared first.
    let limit = (link.timeout() / 4).min(REFUSAL_WAIT);
    wait::poll_for(limit, |_| Ok(setup.is_finished() || link.known_failure().is_some()))?;
    let early = share().map_err(|error| explain(error, None))?;
    let ended = wait_for(setup, link).and_then(|operations| Ok((operations, share()?)));
    ended.map_err(|error| explain(error, early.as_ref()))
}
