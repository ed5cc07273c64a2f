//! A timeline on the device's own clock.

use std::sync::Arc;

use super::handles::OwnedEvent;
use super::shared::DeviceShared;
use super::vendor::Vendor;
use crate::{Error, Result, Stream, Timeline};

pub(super) struct DeviceTimeline<V: Vendor> {
    /// Made beforehand, so that no lap includes their making.
    events: Vec<OwnedEvent<V::Runtime>>,
    marked: usize,
    shared: Arc<DeviceShared<V>>,
}

impl<V: Vendor> DeviceTimeline<V> {
    pub fn new(shared: &Arc<DeviceShared<V>>, marks: usize) -> Result<Self> {
        let events =
            shared.with_current(|| (0..marks).map(|_| OwnedEvent::timed(&shared.pool.runtime)).collect())?;
        Ok(Self { events, marked: 0, shared: shared.clone() })
    }
}

impl<V: Vendor> Timeline for DeviceTimeline<V> {
    unsafe fn mark(&mut self, stream: Option<Stream>) -> Result<()> {
        let event = self.events.get(self.marked).ok_or_else(|| Error::backend("the timeline is full"))?;
        // SAFETY: the caller keeps the stream valid until the work has ended.
        unsafe { self.shared.call(&[], &[], stream, |scope| event.record(scope.stream()))? };
        self.marked += 1;
        Ok(())
    }

    fn laps(&self) -> Result<Vec<f64>> {
        let limit = self.shared.link.timeout() / 2;
        let laps =
            self.events[..self.marked].windows(2).map(|marks| marks[1].seconds_since(&marks[0], limit));
        self.shared.with_current(|| laps.collect())
    }
}
