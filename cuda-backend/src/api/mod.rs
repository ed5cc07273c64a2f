//! NVIDIA's four libraries as tables of functions, loaded at run time.
//!
//! Types, constants and signatures are cudarc's. Its own loader is not used: that one panics on a missing
//! library or symbol, cannot be given a path, and returns statuses as enums, for which a newer library's
//! code is undefined behaviour.

/// Declares a table. Each function returns an `int` unless it says otherwise, and `as MODULE` has the
/// compiler compare its parameters with those of cudarc's function in that module. The functions under
/// `unchecked` are those that cudarc declares for only some releases of CUDA.
macro_rules! function_table {
    (
        $(#[$attribute:meta])*
        $table:ident as $bindings:path { $(fn $name:ident($($parameter:ty),*) $(-> $output:ty)?;)* }
        $(unchecked { $($unchecked:tt)* })?
    ) => {
        function_table! {
            $(#[$attribute])* $table { $(fn $name($($parameter),*) $(-> $output)?;)* $($($unchecked)*)? }
        }
        const _: fn() = || {
            use $bindings as bindings;
            $(let _: unsafe fn($($parameter),*) -> _ = bindings::$name;)*
        };
    };
    ($(#[$attribute:meta])* $table:ident { $(fn $name:ident($($parameter:ty),*) $(-> $output:ty)?;)* }) => {
        $(#[$attribute])*
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            pub(crate) library: $crate::api::Library,
            $(pub(crate) $name: unsafe extern "C" fn($($parameter),*) -> function_table!(@output $($output)?),)*
        }

        impl $table {
            /// Resolves every function now, so that none can be missing later.
            fn resolve(library: $crate::api::Library) -> coc_core::Result<Self> {
                // SAFETY: each field has the signature of the function that it is named after.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* library }) }
            }
        }
    };
    (@output) => { std::ffi::c_int };
    (@output $output:ty) => { $output };
}

/// Calls a function of a table, and turns its status into a `Result` that names it.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $table.check(stringify!($name), ($table.$name)($($argument),*))
    };
}
pub(crate) use call;

mod blas;
mod driver;
mod library;
pub(crate) mod nccl;
mod nvrtc;

pub(crate) use blas::{Blas, HeuristicResult};
pub(crate) use driver::Driver;
pub(crate) use library::Library;
pub(crate) use nccl::Nccl;
pub(crate) use nvrtc::Nvrtc;
