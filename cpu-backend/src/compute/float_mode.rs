//! A thread's floating-point mode: how it rounds, whether it flushes subnormals, and what traps.
//!
//! Other code in the process may set it, as `torch.set_flush_denormal` does. Our results must not
//! depend on that.

/// Runs `work` in the processor's default mode, and then gives the thread its own back.
#[inline]
pub fn in_default_float_mode<T>(work: impl FnOnce() -> T) -> T {
    let own = register::read();
    let _restore = (own & register::MODE != register::DEFAULT).then(|| {
        register::write(register::DEFAULT);
        scopeguard::guard(own, register::write)
    });
    // The compiler knows nothing of the mode, and must not move arithmetic across its changes.
    std::hint::black_box(std::hint::black_box(work)())
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
pub(super) mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// All but the flags that arithmetic raises.
    pub const MODE: Bits = !0x3f;
    pub const DEFAULT: Bits = 0x1f80;

    pub fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: it writes the four bytes of `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: the value is the default, which Rust assumes, or the one that the caller came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
pub(super) mod register {
    use std::arch::asm;

    pub type Bits = u64;
    pub const MODE: Bits = !0;
    pub const DEFAULT: Bits = 0;

    pub fn read() -> Bits {
        let bits;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: the value is the default, which Rust assumes, or the one that the caller came with.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u32;
    pub const MODE: Bits = !0;
    pub const DEFAULT: Bits = 0;

    pub fn read() -> Bits {
        DEFAULT
    }

    pub fn write(_: Bits) {}
}
