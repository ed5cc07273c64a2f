//! The calling thread's cores and memory policy. Threads that it starts later inherit both.

#[cfg(not(target_os = "linux"))]
pub use elsewhere::*;
#[cfg(target_os = "linux")]
pub use linux::*;

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::{c_int, c_ulong};
    use std::{io, ptr};

    pub use coc_cpu_backend::affinity::{cores_of_thread as cores, set_cores_of_thread as set_cores};

    const BITS: usize = c_ulong::BITS as usize;

    /// Whether it has another than the default, as under `numactl --membind`.
    pub fn has_memory_policy() -> bool {
        let (mut mode, null): (c_int, _) = (libc::MPOL_DEFAULT, ptr::null_mut::<c_ulong>());
        // SAFETY: the call writes only `mode`. If it is forbidden, that keeps the default.
        unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, null, 0_usize, null, 0_usize) };
        mode != libc::MPOL_DEFAULT
    }

    /// Takes new pages from `nodes` in turn. When those are full, other nodes serve: `MPOL_BIND` would have the
    /// process killed instead.
    pub fn prefer_memory_of(nodes: &[usize]) -> io::Result<()> {
        let Some(last) = nodes.iter().max() else { return Ok(()) };
        let mut mask: Vec<c_ulong> = vec![0; last / BITS + 1];
        nodes.iter().for_each(|node| mask[node / BITS] |= 1 << (node % BITS));
        let mode = if nodes.len() == 1 { libc::MPOL_PREFERRED } else { libc::MPOL_INTERLEAVE };
        // SAFETY: the call only reads the mask, and one bit less of it than it is told.
        match unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), mask.len() * BITS + 1) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod elsewhere {
    use std::io::{ErrorKind, Result};

    pub fn cores() -> Vec<usize> {
        Vec::new()
    }

    pub fn set_cores(_: &[usize]) -> Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn has_memory_policy() -> bool {
        false
    }

    pub fn prefer_memory_of(_: &[usize]) -> Result<()> {
        Err(ErrorKind::Unsupported.into())
    }
}
