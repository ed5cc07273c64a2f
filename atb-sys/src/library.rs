//! Finds and opens Huawei's libraries, by the run-time environment alone.

use std::path::{Path, PathBuf};
use std::{env, error::Error as _};

use crate::{Error, Result};

/// An open library. It is never closed: these libraries keep threads and registries of their own.
pub(crate) struct Library {
    handle: &'static libloading::Library,
    pub(crate) path: PathBuf,
}

impl Library {
    /// Opens `file` under the folder that `variable` names.
    ///
    /// The loader's search path is no substitute: ATB reads both variables itself, and without
    /// `ATB_HOME_PATH` it silently stops checking dtypes.
    pub(crate) fn under(variable: &str, file: &str) -> Result<Self> {
        match env::var_os(variable).filter(|home| !home.is_empty()) {
            Some(home) => Self::open(&Path::new(&home).join(file)),
            None => Err(Error::Load {
                path: format!("${variable}/{file}").into(),
                reason: format!("{variable} is not set; source the set_env.sh of CANN and of ATB"),
            }),
        }
    }

    fn open(path: &Path) -> Result<Self> {
        // SAFETY: the environment names this file as the vendor's library, whose initialisers are sound.
        match unsafe { libloading::Library::new(path) } {
            Ok(handle) => Ok(Self { handle: Box::leak(Box::new(handle)), path: path.into() }),
            Err(error) => Err(Error::Load {
                path: path.into(),
                reason: error.source().map_or_else(|| error.to_string(), ToString::to_string),
            }),
        }
    }

    /// The address of `name`.
    ///
    /// # Safety
    /// `T` is a pointer of the symbol's type.
    pub(crate) unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        unsafe { self.handle.get::<T>(name) }.map(|symbol| *symbol).map_err(|_| Error::Load {
            path: self.path.clone(),
            reason: format!("it lacks the symbol {name}"),
        })
    }
}

/// Declares a table of C functions that return a status, and a method for each that checks it.
/// The `optional` ones may be absent, which is an error only when they are called.
macro_rules! functions {
    ($owner:ident {
        $(fn $name:ident($($arg:ident: $type:ty),*);)*
        $(optional fn $optional:ident($($optional_arg:ident: $optional_type:ty),*);)*
    }) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($type),*) -> i32,)*
            $($optional: $crate::Result<unsafe extern "C" fn($($optional_type),*) -> i32>,)*
        }

        impl Functions {
            fn load(library: &$crate::library::Library) -> $crate::Result<Self> {
                // SAFETY: the declared types are the vendor's.
                unsafe {
                    Ok(Self {
                        $($name: library.symbol(stringify!($name))?,)*
                        $($optional: library.symbol(stringify!($optional)),)*
                    })
                }
            }
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $owner {
            $(
                #[doc = concat!("Calls `", stringify!($name), "` and checks its status.")]
                ///
                /// # Safety
                /// The arguments meet the conditions of Huawei's manual.
                pub unsafe fn $name(&self, $($arg: $type),*) -> $crate::Result<()> {
                    // SAFETY: passed on to the caller.
                    self.check(stringify!($name), unsafe { (self.functions.$name)($($arg),*) })
                }
            )*
            $(
                #[doc = concat!("Calls `", stringify!($optional), "`; [`Error::Load`] in releases that lack it.")]
                ///
                /// # Safety
                /// The arguments meet the conditions of Huawei's manual.
                pub unsafe fn $optional(&self, $($optional_arg: $optional_type),*) -> $crate::Result<()> {
                    let function = self.functions.$optional.clone()?;
                    // SAFETY: passed on to the caller.
                    self.check(stringify!($optional), unsafe { function($($optional_arg),*) })
                }
            )*
        }
    };
}

pub(crate) use functions;
