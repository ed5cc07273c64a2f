//! The choice of instruction set, made at run time.

use coc_core::{Error, Result};

use super::simd::{self, Routine, Simd};

const VARIABLE: &str = "COC_CPU_ISA";

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Isa(Set);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// Evaluates `$body` with `$simd` as the vector type of `$isa`.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => {
                type $simd = simd::avx512::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => {
                type $simd = simd::avx2::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            Set::Neon => {
                type $simd = simd::neon::Neon;
                $body
            }
            Set::Portable => {
                type $simd = simd::portable::Portable;
                $body
            }
        }
    };
}

impl Isa {
    /// This processor's instruction sets, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            (Set::Avx512, simd::avx512::is_available()),
            #[cfg(target_arch = "x86_64")]
            (Set::Avx2, simd::avx2::is_available()),
            #[cfg(target_arch = "aarch64")]
            (Set::Neon, true),
            (Set::Portable, true),
        ];
        sets.into_iter().filter_map(|(set, present)| present.then_some(Self(set)))
    }

    pub fn fastest() -> Self {
        Self::available().next().unwrap_or(Self(Set::Portable))
    }

    /// The one that `COC_CPU_ISA` names, or else the fastest.
    pub fn from_env() -> Result<Self> {
        Self::from_setting(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    fn from_setting(setting: &str) -> Result<Self> {
        let name = setting.trim();
        let found = Self::available().find(|isa| name.is_empty() || isa.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            let known = Self::available().map(Self::name).collect::<Vec<_>>().join(", ");
            Error::invalid(format!("{VARIABLE} is {setting:?}: on this processor, expected one of {known}"))
        })
    }

    pub fn name(self) -> &'static str {
        with_simd!(self, S => S::NAME)
    }

    pub fn lanes(self) -> usize {
        with_simd!(self, S => S::LANES)
    }

    pub fn has_many_registers(self) -> bool {
        with_simd!(self, S => S::MANY_REGISTERS)
    }

    #[cfg(target_arch = "aarch64")]
    pub fn is_portable(self) -> bool {
        with_simd!(self, S => S::IS_PORTABLE)
    }

    /// Whether this is AVX-512 on a processor of Intel's.
    pub fn is_intel_avx512(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.0 == Set::Avx512 {
            return simd::avx512::is_intel();
        }
        false
    }

    /// Whether this is AVX-512 with its bf16 dot product, except on Intel, where it was not measured.
    #[cfg(target_arch = "x86_64")]
    pub fn has_fast_bf16_dot(self) -> bool {
        self.0 == Set::Avx512 && is_x86_feature_detected!("avx512bf16") && !simd::avx512::is_intel()
    }

    /// # Safety
    /// The routine's addresses are valid as its fields say.
    #[inline]
    pub unsafe fn run(self, routine: &mut impl Routine) {
        // SAFETY: an `Isa` exists only for instructions that the processor has.
        unsafe { with_simd!(self, S => S::enter(routine)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_picks_a_set_or_is_refused_with_the_choices() {
        assert_eq!(Isa::from_setting("").unwrap(), Isa::fastest());
        for isa in Isa::available() {
            assert_eq!(Isa::from_setting(&isa.name().to_uppercase()).unwrap(), isa);
        }
        for bad in ["sse9", if cfg!(target_arch = "aarch64") { "avx2" } else { "neon" }] {
            let message = Isa::from_setting(bad).unwrap_err().to_string();
            assert!([VARIABLE, bad, "portable"].iter().all(|part| message.contains(part)), "{message}");
        }
    }
}
