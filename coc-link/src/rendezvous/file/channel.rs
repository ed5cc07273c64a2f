//! Only a thread of its own touches the files, so that a file server which stops answering costs a thread
//! and not the rank.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::Duration;

use coc_core::wait::{Backoff, poll_for};
use coc_core::{Result, interrupt};

use super::handshake::{self, LINGER, file_error};
use super::poller;
use crate::params::{CancelCheck, JoinParams};
use crate::peer_errors;
use crate::remote::link::{Channel, RemoteLink};
use crate::remote::message::ControlMessage;
use crate::spawn::spawn;

/// How long leaving waits for the last messages to be written.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Backoff = Backoff::every(Duration::from_millis(2));

pub struct FileChannel {
    folder: PathBuf,
    outbox: Sender<ControlMessage>,
    arrivals: Receiver<Result<(usize, ControlMessage)>>,
    thread: JoinHandle<()>,
}

impl FileChannel {
    pub fn start(folder: PathBuf, params: &JoinParams, cancel: CancelCheck) -> Result<Self> {
        let (outbox, outgoing) = mpsc::channel();
        let (deliver, arrivals) = mpsc::channel();
        let (report, outcome) = mpsc::channel();
        let is_overdue = Arc::new(AtomicBool::new(false));
        let (path, own, own_is_overdue) = (folder.clone(), params.clone(), is_overdue.clone());
        let thread = spawn("coc-folder", move || {
            let is_cancelled = || matches!(outgoing.try_recv(), Err(TryRecvError::Disconnected));
            let accepted = match handshake::run(&path, &own, &own_is_overdue, &is_cancelled) {
                Ok(accepted) => accepted,
                Err(error) => return drop(report.send(Err(error))),
            };
            let _ = report.send(Ok(()));
            poller::serve(&path, accepted, own.rank, &outgoing, &deliver);
        })?;
        let channel = Self { folder, outbox, arrivals, thread };
        POLL.until(|waited| {
            is_overdue.store(waited >= params.timeout, Ordering::Relaxed);
            match outcome.try_recv() {
                Ok(outcome) => outcome.map(Some),
                Err(TryRecvError::Empty) if waited < params.timeout + 4 * LINGER => {
                    interrupt::check().and_then(|()| cancel()).map(|()| None)
                }
                Err(_) => Err(file_error(&channel.folder, "it did not answer in time")),
            }
        })?;
        Ok(channel)
    }
}

impl Channel for FileChannel {
    fn send(&mut self, message: ControlMessage) -> Result<()> {
        // If the thread has ended, its reason is waiting to be received.
        let _ = self.outbox.send(message);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<(usize, ControlMessage)>> {
        self.arrivals.try_recv().ok().transpose()
    }

    fn split(parent: &RemoteLink<Self>, _: &[(usize, u32)], params: &JoinParams) -> Result<Self> {
        let folder = parent.with_channel(|channel| channel.folder.clone());
        peer_errors::within(parent, |cancel| Self::start(folder, params, cancel))
    }
}

impl Drop for FileChannel {
    fn drop(&mut self) {
        // The thread ends once its sender is gone.
        self.outbox = mpsc::channel().0;
        let _ = poll_for(SHUTDOWN_TIMEOUT, |_| Ok(self.thread.is_finished()));
    }
}
