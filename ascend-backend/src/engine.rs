//! A stream and graphs outside the backend, with which checks play the part of an engine.

use std::ptr;

use atb_sys::{Api, acl};
use coc_core::device::Runtime;
use coc_core::{Device, Error, Result, Stream};

use crate::libraries::Checked;
use crate::npu::Npu;

/// A stream that is not the backend's, in the device's default context.
pub struct EngineStream {
    npu: Npu,
    stream: Stream,
}

/// Captured work, ready to be replayed on its stream.
pub struct Graph<'a> {
    stream: &'a EngineStream,
    model: acl::Model,
}

impl EngineStream {
    /// A new stream on `device`.
    pub fn new(device: Device) -> Result<Self> {
        let Device::Ascend(ordinal) = device else {
            return Err(Error::invalid(format!("{device} is not an Ascend device")));
        };
        let (npu, mut stream) = (Npu::open(Some(ordinal), 0, false)?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        npu.with_current(|| unsafe { npu.acl().aclrtCreateStream(&mut stream) }.checked())?;
        Ok(Self { npu, stream: Stream::from_raw(stream) })
    }

    /// Its handle, valid until this is dropped.
    pub fn handle(&self) -> Stream {
        self.stream
    }

    /// Waits for it with no deadline.
    pub fn synchronize(&self) -> Result<()> {
        let Self { npu, stream } = self;
        // SAFETY: the stream is live.
        let wait = || unsafe { npu.acl().aclrtSynchronizeStreamWithTimeout(stream.as_raw(), -1) }.checked();
        npu.with_current(wait)
    }

    /// Captures what `work` queues on this stream, in ACL's strictest mode.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph<'_>> {
        let (npu, stream, mut model) = (&self.npu, self.stream.as_raw(), ptr::null_mut());
        // SAFETY: the stream is live.
        let begin = || Ok(unsafe { npu.acl().aclmdlRICaptureBegin(stream, acl::CAPTURE_GLOBAL) });
        match npu.with_current(begin)? {
            Err(error) if error.code(Api::Acl).is_none_or(|code| code == acl::NOT_SUPPORTED) => {
                return Err(Error::unsupported(format!("no graph capture: {error}")));
            }
            begun => begun.checked()?,
        }
        let worked = work();
        // SAFETY: the stream is live, and the pointer is to a local.
        let ended =
            npu.with_current(|| unsafe { npu.acl().aclmdlRICaptureEnd(stream, &mut model) }.checked());
        worked.and(ended.map(|()| Graph { stream: self, model }))
    }
}

impl Drop for EngineStream {
    fn drop(&mut self) {
        // SAFETY: this owns the stream.
        let _ = self.npu.with_current(|| unsafe { self.npu.destroy_stream(self.stream) });
    }
}

impl Graph<'_> {
    /// Queues a replay.
    ///
    /// # Safety
    ///
    /// All that the captured work uses must be valid until the replay has ended.
    pub unsafe fn launch(&self) -> Result<()> {
        let EngineStream { npu, stream } = self.stream;
        // SAFETY: the model and its stream are live, and the caller keeps what the model uses.
        npu.with_current(|| unsafe { npu.acl().aclmdlRIExecuteAsync(self.model, stream.as_raw()) }.checked())
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        let npu = &self.stream.npu;
        // SAFETY: this owns it, and ACL waits for a replay in flight, or else keeps the model.
        let _ = npu.with_current(|| unsafe { npu.acl().aclmdlRIDestroy(self.model) }.checked());
    }
}
