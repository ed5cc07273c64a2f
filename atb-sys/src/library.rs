//! Finds and opens Huawei's libraries, by the run-time environment alone.

use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::{env, error::Error as _};

use crate::{Api, Error, Result};

pub(crate) type GetText = unsafe extern "C" fn() -> *const c_char;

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
        let Some(home) = env::var_os(variable).filter(|home| !home.is_empty()) else {
            let reason = format!("{variable} is not set; source the set_env.sh of CANN and of ATB");
            return Err(Error::Load { path: format!("${variable}/{file}").into(), reason });
        };
        let path = Path::new(&home).join(file);
        // SAFETY: the environment names this file as the vendor's library, whose initialisers are sound.
        match unsafe { libloading::Library::new(&path) } {
            Ok(handle) => Ok(Self { handle: Box::leak(Box::new(handle)), path }),
            Err(error) => Err(Error::Load {
                path,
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

/// Turns a status into a result. The runtime keeps one message a thread for all of CANN's libraries.
pub(crate) fn check(api: Api, call: &'static str, code: i32, recent_error: GetText) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::Status { api, call, code, detail: read_text(recent_error) }),
    }
}

pub(crate) fn read_text(get: GetText) -> String {
    // SAFETY: the result is null, or a C string that lasts until this thread's next ACL call.
    let text = unsafe { NonNull::new(get().cast_mut()).map(|text| CStr::from_ptr(text.as_ptr())) };
    text.unwrap_or_default().to_string_lossy().trim().into()
}

/// Declares a table of C functions that return a status of `$api`, and a method for each that checks it.
/// The `optional` ones may be absent, which is an error only when they are called.
macro_rules! functions {
    ($owner:ident -> $api:path {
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
            /// The file that holds its functions.
            pub fn path(&self) -> &std::path::Path {
                &self.library.path
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), "` and checks its status.")]
                ///
                /// # Safety
                /// The arguments meet the conditions of Huawei's manual.
                pub unsafe fn $name(&self, $($arg: $type),*) -> $crate::Result<()> {
                    // SAFETY: the function has this type, and the caller's arguments meet its conditions.
                    let code = unsafe { (self.functions.$name)($($arg),*) };
                    $crate::library::check($api, stringify!($name), code, self.recent_error)
                }
            )*
            $(
                #[doc = concat!("Calls `", stringify!($optional), "`; [`crate::Error::Load`] in releases that lack it.")]
                ///
                /// # Safety
                /// The arguments meet the conditions of Huawei's manual.
                pub unsafe fn $optional(&self, $($optional_arg: $optional_type),*) -> $crate::Result<()> {
                    // SAFETY: the function has this type, and the caller's arguments meet its conditions.
                    let code = unsafe { self.functions.$optional.clone()?($($optional_arg),*) };
                    $crate::library::check($api, stringify!($optional), code, self.recent_error)
                }
            )*
        }
    };
}

pub(crate) use functions;
