//! Finding and opening a shared library.

use std::env;
use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};

use coc_core::{Error, Result};
use libloading::os::unix::{self, RTLD_LAZY, RTLD_LOCAL};

/// Folders that are searched before all others, with colons between them.
const PATH_VARIABLE: &str = "COC_CUDA_LIBRARY_PATH";

/// The folders under a Python environment's `nvidia` package that hold libraries.
const WHEEL_FOLDERS: [&str; 4] = ["cu13/lib", "cublas/lib", "cuda_nvrtc/lib", "nccl/lib"];

/// An open library. It is never unloaded, since NVIDIA's libraries keep threads running.
pub(crate) struct Library {
    handle: unix::Library,
    pub(crate) path: PathBuf,
}

impl Library {
    /// Opens the first of `names` that is found. `symbol` is any of its symbols, and reveals its path.
    pub(crate) fn find(title: &str, names: &[impl AsRef<Path>], symbol: &str) -> Result<Self> {
        let within = |folders: Vec<PathBuf>| {
            let paths = names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
            paths.collect::<Vec<_>>()
        };
        let configured = within(folders_in(PATH_VARIABLE));
        if let Some(path) = configured.iter().find(|path| path.exists()) {
            // Quietly taking another library would hide the fault in the one that was asked for.
            return Self::open(path).map_err(|why| Error::unavailable(format!("cannot load {title}: {why}")));
        }
        let mut tried: Vec<_> =
            configured.iter().map(|path| format!("{}: no such file", path.display())).collect();
        // A bare name gives the copy that the process already holds, such as PyTorch's, else the system's.
        let bare = names.iter().map(|name| name.as_ref().to_owned());
        let installed = std::iter::once_with(|| within(installation_folders())).flatten();
        for path in bare.chain(installed.filter(|path| path.exists())) {
            match Self::open(&path) {
                Ok(library) => {
                    // SAFETY: only the symbol's address is used.
                    let address = unsafe { library.function(symbol) }?;
                    return Ok(Self { path: file_holding(address).unwrap_or(path), ..library });
                }
                Err(why) => tried.push(why),
            }
        }
        Err(Error::unavailable(format!(
            "cannot load {title}; tried {}. Add its folder to {PATH_VARIABLE}",
            tried.join("; ")
        )))
    }

    pub(crate) fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the initialisers of NVIDIA's libraries have no preconditions.
        match unsafe { unix::Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NODELETE) } {
            Ok(handle) => Ok(Self { handle, path: path.to_owned() }),
            Err(error) => {
                Err(error.source().map_or(format!("{}: {error}", path.display()), ToString::to_string))
            }
        }
    }

    /// # Safety
    /// `F` is a pointer of the symbol's type.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: `F` is the symbol's type, and the pointer stays valid because the library is never unloaded.
        unsafe { self.handle.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
            let path = self.path.display();
            Error::unavailable(format!("{path} has no function {name}: it is too old, or another library"))
        })
    }

    /// # Safety
    /// `lookup`, if the library has it, takes any status and gives a static string or null.
    pub(super) unsafe fn status_name(&self, lookup: &str, status: c_int) -> String {
        type Lookup = unsafe extern "C" fn(c_int) -> *const c_char;
        // SAFETY: the function has this type. It gets an integer, since cudarc's enum may lack the status.
        unsafe { text_of(self.function::<Lookup>(lookup).map_or(std::ptr::null(), |lookup| lookup(status))) }
    }

    /// Whether it is one of the project's test libraries.
    pub(crate) fn is_stand_in(&self) -> bool {
        // SAFETY: the address is not used.
        unsafe { self.function::<*const c_void>("coc_stand_in_count") }.is_ok()
    }
}

/// # Safety
/// `text` is null or a C string.
pub(super) unsafe fn text_of(text: *const c_char) -> String {
    // SAFETY: it is not null, so it is a C string.
    if text.is_null() { "unknown".into() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
}

fn folders_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|folder| !folder.as_os_str().is_empty()).collect()
}

fn file_holding(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` holds only pointers, and `dladdr` accepts any address and gives a C string.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then(|| text_of(info.dli_fname).into())
    }
}

/// Where pip's wheels and CUDA toolkits keep their libraries.
fn installation_folders() -> Vec<PathBuf> {
    let mut prefixes = [folders_in("VIRTUAL_ENV"), folders_in("CONDA_PREFIX")].concat();
    let python =
        folders_in("PATH").into_iter().find(|folder| folder.is_absolute() && folder.join("python3").exists());
    prefixes.extend(python.and_then(|bin| Some(bin.parent()?.to_owned())));
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    prefixes.push("/usr/local".into());

    // As a Python extension, this code lies in a package beside NVIDIA's.
    let own_file = file_holding(installation_folders as *const c_void).unwrap_or_default();
    let mut sites: Vec<_> =
        own_file.ancestors().filter(|folder| folder.ends_with("site-packages")).map(Path::to_owned).collect();
    for entry in prefixes.iter().filter_map(|prefix| prefix.join("lib").read_dir().ok()).flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with("python3") {
            sites.extend(["site-packages", "dist-packages"].map(|name| entry.path().join(name)));
        }
    }
    let wheels = sites.iter().flat_map(|site| WHEEL_FOLDERS.map(|folder| site.join("nvidia").join(folder)));
    let toolkits =
        [folders_in("CUDA_HOME"), folders_in("CUDA_PATH"), vec!["/usr/local/cuda".into()]].concat();
    wheels.chain(toolkits.iter().map(|toolkit| toolkit.join("lib64"))).collect()
}
