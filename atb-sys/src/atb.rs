//! libatb and its contexts.

use std::ffi::{CStr, c_void};
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use crate::acl::Stream;
use crate::library::Library;
use crate::{Api, Error, Result, ffi};

/// `atb::Utils::GetAtbVersion` by C++ ABI: it returns a `std::string`, so its symbol tells them apart.
const VERSION_SYMBOLS: [&str; 2] =
    ["_ZN3atb5Utils13GetAtbVersionEv", "_ZN3atb5Utils13GetAtbVersionB5cxx11Ev"];

/// Calls a function of the shim and checks its status. It must be used in an `unsafe` block.
macro_rules! shim {
    ($atb:expr, $call:literal, $function:ident($($arg:expr),*)) => {
        $atb.check($call, $atb.shim().$function.map(|function| function($($arg),*)))
    };
}

pub(crate) use shim;

/// `libatb.so`, with the shim that matches its C++ ABI. Clones are cheap.
#[derive(Clone)]
pub struct Atb(Arc<Loaded>);

struct Loaded {
    library: Library,
    shim: &'static ffi::coc_atb_shim,
    entries: Entries,
}

/// The addresses of libatb's free functions. The rest is reached through virtual tables.
pub(crate) struct Entries {
    version: *mut c_void,
    create_context: *mut c_void,
    destroy_context: *mut c_void,
    pub(crate) create_linear_parallel: *mut c_void,
    pub(crate) create_linear: *mut c_void,
    pub(crate) create_elewise: *mut c_void,
    pub(crate) create_activation: *mut c_void,
    pub(crate) create_softmax: *mut c_void,
    pub(crate) destroy_operation: *mut c_void,
}

// SAFETY: they are addresses of functions in a library that is never closed.
unsafe impl Send for Entries {}
// SAFETY: the addresses are only read.
unsafe impl Sync for Entries {}

impl Atb {
    /// Opens `$ATB_HOME_PATH/lib/libatb.so`, of either C++ ABI.
    pub fn load() -> Result<Self> {
        let library = Library::under("ATB_HOME_PATH", "lib/libatb.so")?;
        let unusable = |reason: String| Error::Load { path: library.path.clone(), reason };
        // SAFETY: any symbol can be read as an untyped address.
        let entry = |name: &str| unsafe { library.symbol::<*mut c_void>(name) };
        let create = |param: &str| {
            entry(&format!(
                "_ZN3atb15CreateOperationINS_5infer{}{param}EEEiRKT_PPNS_9OperationE",
                param.len()
            ))
        };
        let (abi, version) = match VERSION_SYMBOLS.map(entry) {
            [Ok(version), Err(_)] => (0, version),
            [Err(_), Ok(version)] => (1, version),
            _ => {
                let [old, new] = VERSION_SYMBOLS;
                return Err(unusable(format!(
                    "its C++ ABI is unknown: it must export either {old} (cxx_abi_0) or {new} (cxx_abi_1)"
                )));
            }
        };
        let shim = shim_for(abi).map_err(unusable)?;
        let entries = Entries {
            version,
            create_context: entry("_ZN3atb13CreateContextEPPNS_7ContextE")?,
            destroy_context: entry("_ZN3atb14DestroyContextEPNS_7ContextE")?,
            create_linear_parallel: create("LinearParallelParam")?,
            create_linear: create("LinearParam")?,
            create_elewise: create("ElewiseParam")?,
            create_activation: create("ActivationParam")?,
            create_softmax: create("SoftmaxParam")?,
            destroy_operation: entry("_ZN3atb16DestroyOperationEPNS_9OperationE")?,
        };
        Ok(Self(Arc::new(Loaded { library, shim, entries })))
    }

    /// The file that was opened.
    pub fn path(&self) -> &Path {
        &self.0.library.path
    }

    /// The library's C++ ABI, 0 or 1.
    pub fn cxx_abi(&self) -> i32 {
        self.shim().cxx_abi
    }

    /// Whether the headers of this build have `twoDimTPInfo`.
    pub fn has_two_dim(&self) -> bool {
        self.shim().has_two_dim
    }

    /// Whether the headers of this build have `moeInfo`.
    pub fn has_moe(&self) -> bool {
        self.shim().has_moe
    }

    /// The library's version, in its own words.
    pub fn version(&self) -> Result<String> {
        let mut text = [0; 128];
        // SAFETY: the entry matches the shim's ABI, and the shim ends the text within the buffer.
        unsafe {
            shim!(self, "GetAtbVersion", version(self.entries().version, text.as_mut_ptr(), text.len()))?;
            Ok(CStr::from_ptr(text.as_ptr()).to_string_lossy().into())
        }
    }

    pub(crate) fn shim(&self) -> &'static ffi::coc_atb_shim {
        self.0.shim
    }

    pub(crate) fn entries(&self) -> &Entries {
        &self.0.entries
    }

    pub(crate) fn check(&self, call: &'static str, status: Option<i32>) -> Result<()> {
        let message = || {
            // SAFETY: the shim returns a C string that belongs to this thread.
            let text = self.shim().last_message.map(|get| unsafe { CStr::from_ptr(get()) });
            text.unwrap_or_default().to_string_lossy().into()
        };
        match status {
            Some(0) => Ok(()),
            Some(ffi::COC_ATB_EXCEPTION) => Err(Error::Exception { call, what: message() }),
            Some(ffi::COC_ATB_NOT_IN_HEADERS) => Err(Error::NotInHeaders(message())),
            Some(code) => Err(Error::Status { api: Api::Atb, call, code, detail: String::new() }),
            None => Err(Error::Refused(format!("the shim has no function for {call}"))),
        }
    }
}

#[cfg(feature = "shim")]
fn shim_for(abi: i32) -> Result<&'static ffi::coc_atb_shim, String> {
    // SAFETY: each returns the address of a constant.
    let shims = unsafe { [&*ffi::coc_atb_shim_abi0(), &*ffi::coc_atb_shim_abi1()] };
    // Some compilers, such as Red Hat's for CentOS 7, ignore the request for the newer ABI.
    shims.into_iter().find(|shim| shim.cxx_abi == abi).ok_or_else(|| {
        let other = 1 - abi;
        format!(
            "it is the cxx_abi_{abi} build, but the compiler of this program offers only cxx_abi_{other}; \
             source ATB's set_env.sh with --cxx_abi={other}"
        )
    })
}

#[cfg(not(feature = "shim"))]
fn shim_for(_abi: i32) -> Result<&'static ffi::coc_atb_shim, String> {
    Err("atb-sys was built without its `shim` feature".into())
}

/// An `atb::Context`. It holds 96 MiB of device memory, so keep one for each rank.
///
/// It is destroyed once it and its operations are all dropped.
pub struct Context(pub(crate) Arc<ContextHandle>);

pub(crate) struct ContextHandle {
    pub(crate) atb: Atb,
    pub(crate) raw: *mut ffi::coc_atb_context,
}

// SAFETY: ATB lets any one thread use a context, and each use takes `&mut Context`.
unsafe impl Send for ContextHandle {}
// SAFETY: a shared handle only keeps the context alive; using it takes `&mut Context`.
unsafe impl Sync for ContextHandle {}

impl Context {
    /// Creates a context on this thread's current device.
    pub fn new(atb: &Atb) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the entry is `CreateContext`.
        unsafe { shim!(atb, "CreateContext", create_context(atb.entries().create_context, &mut raw))? };
        Ok(Self(Arc::new(ContextHandle { atb: atb.clone(), raw })))
    }

    /// Chooses the stream that operations run on. ATB cannot use the default (null) stream.
    ///
    /// # Safety
    /// `stream` belongs to the context's device, and lives as long as operations run on it.
    pub unsafe fn set_stream(&mut self, stream: Stream) -> Result<()> {
        if stream.is_null() {
            return Err(Error::Refused("ATB cannot run on the default (null) stream".into()));
        }
        // SAFETY: the context is live and borrowed exclusively; the caller vouches for the stream.
        unsafe { shim!(self.0.atb, "Context::SetExecuteStream", set_stream(self.0.raw, stream)) }
    }
}

impl Drop for ContextHandle {
    fn drop(&mut self) {
        let atb = &self.atb;
        // SAFETY: its operations are gone, and `Ready::execute` demands that their work is done.
        let _ =
            unsafe { shim!(atb, "DestroyContext", destroy_context(atb.entries().destroy_context, self.raw)) };
    }
}
