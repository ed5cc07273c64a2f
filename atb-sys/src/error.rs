//! Errors, with the meaning of each vendor status.

use std::fmt;
use std::path::PathBuf;

/// The result of a call into Huawei's libraries.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The interface that a status belongs to. Each numbers its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Api {
    /// `atb::Status`
    Atb,
    /// `aclError` and `aclnnStatus`
    Acl,
    /// `HcclResult`
    Hccl,
}

/// Why a library could not be loaded, or a call failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// A library is absent or unusable.
    Load {
        /// Where it was looked for.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A function returned a status other than 0.
    Status {
        /// Whose status it is.
        api: Api,
        /// The function.
        call: &'static str,
        /// The status.
        code: i32,
        /// The library's own message, if it left one.
        detail: String,
    },
    /// The shim caught a C++ exception.
    Exception {
        /// The function.
        call: &'static str,
        /// What the exception said.
        what: String,
    },
    /// The headers of this build lack the named field.
    NotInHeaders(String),
    /// The arguments were refused before they reached the library, which would not have noticed.
    Refused(String),
}

impl Error {
    /// The vendor's status, if a function of `api` returned one.
    pub fn code(&self, api: Api) -> Option<i32> {
        match self {
            Self::Status { api: own, code, .. } if *own == api => Some(*code),
            _ => None,
        }
    }

    /// Whether host or device memory ran out.
    pub fn is_out_of_memory(&self) -> bool {
        self.code(Api::Atb) == Some(26) || self.code(Api::Acl) == Some(207_001)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load { path, reason } => write!(f, "cannot use {}: {reason}", path.display()),
            Self::Status { api, call, code, detail } => {
                write!(f, "{call} returned {code} ({})", api.explain(*code))?;
                if !detail.is_empty() {
                    write!(f, ": {detail}")?;
                }
                if *api == Api::Atb {
                    f.write_str("; ATB logs its reasons in ~/ascend/log/atb")?;
                }
                Ok(())
            }
            Self::Exception { call, what } => write!(f, "{call} threw a C++ exception: {what}"),
            Self::NotInHeaders(field) => {
                write!(f, "this program was built with ATB headers that lack {field}")
            }
            Self::Refused(reason) => f.write_str(reason),
        }
    }
}

impl std::error::Error for Error {}

impl Api {
    /// What a status means.
    pub fn explain(self, code: i32) -> &'static str {
        let meaning = match self {
            Self::Atb => usize::try_from(code).ok().and_then(|code| ATB_STATUSES.get(code).copied()),
            Self::Acl => explain_acl(code),
            Self::Hccl => usize::try_from(code).ok().and_then(|code| HCCL_RESULTS.get(code).copied()),
        };
        meaning.unwrap_or("a status that this crate does not know")
    }
}

const ATB_STATUSES: [&str; 30] = [
    "no error",
    "invalid parameter",
    "invalid graph",
    "internal error",
    "run-time failure: from Setup, no tiling fits this shape",
    "wrong number of tensors",
    "invalid dtype",
    "invalid format",
    "extents that do not fit together",
    "invalid tensor size, such as an extent of 0",
    "the operation has no runner",
    "a graph's shape inference failed",
    "a CANN call failed",
    "unsupported dtype or format",
    "invalid tensor address",
    "invalid tensor count",
    "invalid number of dimensions",
    "the kernel refuses this size, chip or rank count",
    "a graph node's reshape failed",
    "invalid graph node chunk",
    "invalid context",
    "invalid stream",
    "invalid workspace size",
    "invalid workspace address",
    "invalid operation",
    "HCCL failed",
    "out of device memory",
    "out of host memory, or an exception inside ATB",
    "the group of ranks could not be formed: see commDomain and its port",
    "a copy of host memory failed",
];

const HCCL_RESULTS: [&str; 22] = [
    "success",
    "bad argument",
    "null pointer",
    "memory fault",
    "internal error",
    "not supported",
    "resource not found",
    "resource unavailable",
    "a system call failed",
    "timeout",
    "a file could not be opened",
    "TCP connection failed",
    "RoCE connection failed",
    "TCP transfer failed",
    "RoCE transfer failed",
    "a runtime call failed",
    "a driver call failed",
    "a profiling call failed",
    "a CCE call failed",
    "network failure",
    "try again",
    "a peer failed",
];

fn explain_acl(code: i32) -> Option<&'static str> {
    Some(match code {
        0 => "success",
        100_000 | 107_000 | 161_002 => "bad argument",
        100_001 => "ACL is not initialised",
        100_002 => "ACL is already initialised",
        107_001 => "bad device id",
        107_002 => "no device is current on this thread",
        107_003 => "the stream belongs to another device or context",
        107_022 => "the device's work was aborted",
        107_023 => "the stream was aborted",
        107_025 => "a stream that joined the capture was not joined back",
        107_027 => "the stream is being captured",
        107_037 => "the graph is still running",
        161_001 => "null pointer",
        207_000 => "this chip lacks the function",
        207_001 => "out of device memory",
        207_004 => "no device",
        507_014 | 507_034 => "a core timed out",
        507_015 => "a core faulted",
        507_046 => "the stream did not finish in time",
        _ => return None,
    })
}
