//! HCCL, the collective library.

use std::ffi::c_void;

use crate::acl::{Acl, Stream};
use crate::library::{GetText, Library, functions};
use crate::{Api, Result};

/// An `HcclComm`.
pub type Comm = *mut c_void;
/// What one rank makes and sends to the others, so that they can form a communicator.
pub type RootInfo = [u8; 4108];

/// HCCL's number for i8. It differs from ACL's, as the others do.
pub const INT8: i32 = 0;
/// HCCL's number for i16.
pub const INT16: i32 = 1;
/// HCCL's number for i32.
pub const INT32: i32 = 2;
/// HCCL's number for i64.
pub const INT64: i32 = 5;
/// HCCL's number for f16.
pub const FP16: i32 = 3;
/// HCCL's number for f32.
pub const FP32: i32 = 4;
/// HCCL's number for bf16.
pub const BFP16: i32 = 11;
/// The reduction that adds.
pub const SUM: i32 = 0;
/// The direction of a [`SendRecvItem`] that sends.
pub const SEND: i32 = 0;
/// The direction of a [`SendRecvItem`] that receives.
pub const RECV: i32 = 1;
/// The status of a function that this chip lacks.
pub const NOT_SUPPORTED: i32 = 5;

/// One transfer of a batch. A batch holds at most one to and one from each peer.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SendRecvItem {
    /// [`SEND`] or [`RECV`].
    pub direction: i32,
    /// Device memory.
    pub buffer: *mut c_void,
    /// The number of elements.
    pub count: u64,
    /// Their type, by HCCL's numbers.
    pub dtype: i32,
    /// The other rank.
    pub peer: u32,
}

/// `libhccl.so`.
pub struct Hccl {
    library: Library,
    functions: Functions,
    recent_error: GetText,
}

functions!(Hccl -> Api::Hccl {
    fn HcclGetRootInfo(info: *mut RootInfo);
    fn HcclCommInitRootInfo(ranks: u32, info: *const RootInfo, rank: u32, comm: *mut Comm);
    fn HcclCommDestroy(comm: Comm);
    fn HcclAllReduce(from: *mut c_void, to: *mut c_void, count: u64, dtype: i32, op: i32, comm: Comm, stream: Stream);
    fn HcclAllGather(from: *mut c_void, to: *mut c_void, sent: u64, dtype: i32, comm: Comm, stream: Stream);
    fn HcclReduceScatter(from: *mut c_void, to: *mut c_void, kept: u64, dtype: i32, op: i32, comm: Comm, stream: Stream);
    fn HcclBatchSendRecv(items: *mut SendRecvItem, count: u32, comm: Comm, stream: Stream);
});

impl Hccl {
    /// Opens `$ASCEND_HOME_PATH/lib64/libhccl.so`.
    pub fn load(acl: &Acl) -> Result<Self> {
        let library = Library::under("ASCEND_HOME_PATH", "lib64/libhccl.so")?;
        Ok(Self { functions: Functions::load(&library)?, library, recent_error: acl.recent_error })
    }
}
