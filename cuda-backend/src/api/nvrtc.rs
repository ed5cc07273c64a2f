//! NVRTC, the run-time compiler.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use coc_core::{Error, Result};
use cudarc::nvrtc::sys::{self, nvrtcProgram};

use super::library::Library;

function_table! {
    Nvrtc as sys {
        fn nvrtcVersion(*mut c_int, *mut c_int);
        fn nvrtcCreateProgram(
            *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
        );
        fn nvrtcDestroyProgram(*mut nvrtcProgram);
        fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
        fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
        fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
        fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
        fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    }
}

impl Nvrtc {
    pub(crate) fn load(toolkits: &[u32]) -> Result<Self> {
        let names: Vec<_> = toolkits.iter().map(|major| format!("libnvrtc.so.{major}")).collect();
        let nvrtc = Self::resolve(Library::find("NVRTC", &names, "nvrtcVersion")?)?;
        // NVRTC opens its built-ins by bare name, which misses a wheel's folder. If they are not here
        // either, compiling says so.
        let builtins = format!("libnvrtc-builtins.so.{}", nvrtc.version());
        let _ = Library::open(&nvrtc.library.path.with_file_name(builtins));
        Ok(nvrtc)
    }

    pub(crate) fn version(&self) -> String {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it writes two integers, or fails and leaves 0.
        unsafe { (self.nvrtcVersion)(&mut major, &mut minor) };
        format!("{major}.{minor}")
    }

    /// Compiles to machine code for `sm_{architecture}`, since a driver older than NVRTC can refuse its PTX.
    pub(crate) fn compile(&self, source: &str, architecture: u32, options: &[&CStr]) -> Result<Vec<u8>> {
        let text = |text: String| CString::new(text).map_err(|error| Error::backend(error.to_string()));
        let (source, target) = (text(source.into())?, text(format!("--gpu-architecture=sm_{architecture}"))?);
        let (name, none, mut program) = (c"kernels.cu".as_ptr(), ptr::null(), ptr::null_mut());
        // SAFETY: the strings outlive the program, which is live from its creation until it is destroyed.
        let code = unsafe {
            call!(self, nvrtcCreateProgram(&mut program, source.as_ptr(), name, 0, none, none))?;
            let code = self.build(program, &[&[&target, c"--std=c++17"], options].concat());
            (self.nvrtcDestroyProgram)(&mut program);
            code
        };
        let failure = format!("NVRTC {} cannot compile for sm_{architecture}", self.version());
        code.map_err(|error| Error::unavailable(format!("{failure}: {error}")))
    }

    /// # Safety
    /// `program` is live.
    unsafe fn build(&self, program: nvrtcProgram, options: &[&CStr]) -> Result<Vec<u8>> {
        let (options, mut size) = (Vec::from_iter(options.iter().map(|option| option.as_ptr())), 0);
        // SAFETY: the program is live, and the buffer has the size that NVRTC asked for.
        unsafe {
            call!(self, nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr()))
                .map_err(|error| Error::backend(format!("{error}: {}", self.log(program))))?;
            call!(self, nvrtcGetCUBINSize(program, &mut size))?;
            let mut code = vec![0u8; size];
            call!(self, nvrtcGetCUBIN(program, code.as_mut_ptr().cast())).map(|()| code)
        }
    }

    /// # Safety
    /// `program` is live.
    unsafe fn log(&self, program: nvrtcProgram) -> String {
        let mut size = 0;
        // SAFETY: the buffer has the size that NVRTC asked for.
        let log = unsafe {
            (self.nvrtcGetProgramLogSize)(program, &mut size);
            let mut log = vec![0u8; size + 1];
            (self.nvrtcGetProgramLog)(program, log.as_mut_ptr().cast());
            log
        };
        CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().trim().to_owned()
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it takes any status, and gives a static string.
        let name = unsafe { self.library.status_name("nvrtcGetErrorString", status) };
        Err(Error::backend(format!("{function} failed with status {status} ({name})")))
    }
}
