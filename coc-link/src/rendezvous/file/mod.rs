//! A shared folder as a channel. Only a thread of its own touches the files, so that a file server
//! which stops answering costs a thread and not the rank.
//!
//! | File | Job |
//! |---|---|
//! | `session` | a domain's private folder |
//! | `meeting` | how ranks agree on one |
//! | `courier` | letters as files in it |

mod handshake;
mod poller;
mod session;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::time::Duration;
use std::{io, mem};

use coc_core::{Error, ErrorKind, Result, Stopwatch, interrupt};

use crate::join::spawn;
use crate::params::{CancelCheck, JoinParams};
use crate::remote::channel::{Channel, ControlMessage};
use poller::FilePoller;

/// How long leaving waits for the last letters to be written.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct FolderChannel {
    folder: PathBuf,
    letters: Sender<ControlMessage>,
    arrivals: Receiver<Result<(usize, ControlMessage)>>,
    /// Gives the outcome of the meeting, and is closed when the thread ends.
    progress: Receiver<Result<()>>,
}

impl FolderChannel {
    pub fn start(folder: PathBuf, ticket: &JoinParams, lookout: CancelCheck) -> Result<Self> {
        let (letters, outgoing) = mpsc::channel();
        let (deliver, arrivals) = mpsc::channel();
        let (report, progress) = mpsc::channel();
        let is_overdue = Arc::new(AtomicBool::new(false));
        let (path, own, own_is_overdue) = (folder.clone(), ticket.clone(), is_overdue.clone());
        spawn("coc-folder", move || {
            let is_called_off = || matches!(outgoing.try_recv(), Err(TryRecvError::Disconnected));
            let seated = match handshake::meet(&path, &own, &own_is_overdue, &is_called_off) {
                Ok(seated) => seated,
                Err(error) => return drop(report.send(Err(error))),
            };
            let _ = report.send(Ok(()));
            let mut courier = FilePoller::new(seated, own.rank, deliver.clone());
            if let Err(error) = courier.serve(&outgoing) {
                let _ = deliver.send(Err(Error::new(ErrorKind::Io, file_error(&path, &error).to_string())));
            }
            courier.leave();
        })?;
        let channel = Self { folder, letters, arrivals, progress };
        let mut waited = Stopwatch::start();
        loop {
            is_overdue.store(waited.elapsed() >= ticket.timeout, Ordering::Relaxed);
            match channel.progress.recv_timeout(interrupt::INTERVAL) {
                Ok(outcome) => return outcome.map(|()| channel),
                Err(RecvTimeoutError::Timeout)
                    if waited.elapsed() < ticket.timeout + 4 * handshake::LINGER =>
                {
                    interrupt::check().and_then(|()| lookout())?;
                }
                Err(_) => {
                    return Err(file_error(&channel.folder, &io::Error::other("it did not answer in time")));
                }
            }
        }
    }
}

fn file_error(folder: &Path, error: &io::Error) -> Error {
    Error::setup(format!("the shared folder {} cannot be used: {error}", folder.display()))
}

impl Channel for FolderChannel {
    fn send(&mut self, letter: ControlMessage) -> Result<()> {
        // If the thread has ended, its reason is waiting to be received.
        let _ = self.letters.send(letter);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<(usize, ControlMessage)>> {
        self.arrivals.try_recv().ok().transpose()
    }

    fn split(
        &self,
        _: &[(usize, u32)],
        ticket: JoinParams,
    ) -> impl FnOnce(CancelCheck) -> Result<Self> + use<> {
        let folder = self.folder.clone();
        move |lookout| Self::start(folder, &ticket, lookout)
    }
}

impl Drop for FolderChannel {
    fn drop(&mut self) {
        drop(mem::replace(&mut self.letters, mpsc::channel().0));
        let mut waited = Stopwatch::start();
        let has_ended =
            || matches!(self.progress.recv_timeout(interrupt::INTERVAL), Err(RecvTimeoutError::Disconnected));
        while !has_ended() && waited.elapsed() < SHUTDOWN_TIMEOUT {}
    }
}
