//! An engine's own stream and graphs, of either vendor.

use coc_ops::{Device, Error, Result, Stream};

pub(super) trait Capture {
    fn handle(&self) -> Stream;
    /// Waits for the stream with no deadline.
    fn synchronize(&self) -> Result<()>;
    /// Captures what `work` queues on the stream, in the vendor's strictest mode.
    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Replay + '_>>;
}

pub(super) trait Replay {
    /// Queues a replay on the stream that was captured.
    ///
    /// # Safety
    ///
    /// All that the captured work uses must be valid until the replay has ended.
    unsafe fn launch(&self) -> Result<()>;
}

pub(super) fn engine_stream(device: Device) -> Result<Box<dyn Capture>> {
    match device {
        #[cfg(feature = "ascend")]
        Device::Ascend(_) => Ok(Box::new(coc_ops::__private::AscendStream::new(device)?)),
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => Ok(Box::new(coc_ops::__private::EngineStream::new(device)?)),
        _ => Err(Error::unsupported(format!("this build of the suite has no graphs on {device}"))),
    }
}

#[cfg(any(feature = "ascend", feature = "cuda"))]
macro_rules! forward {
    ($stream:ident, $graph:ident) => {
        impl Capture for coc_ops::__private::$stream {
            fn handle(&self) -> Stream {
                self.handle()
            }

            fn synchronize(&self) -> Result<()> {
                self.synchronize()
            }

            fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Replay + '_>> {
                Ok(Box::new(self.capture(work)?))
            }
        }

        impl Replay for coc_ops::__private::$graph<'_> {
            unsafe fn launch(&self) -> Result<()> {
                // SAFETY: the conditions are the same.
                unsafe { self.launch() }
            }
        }
    };
}

#[cfg(feature = "ascend")]
forward!(AscendStream, AscendGraph);
#[cfg(feature = "cuda")]
forward!(EngineStream, Graph);
