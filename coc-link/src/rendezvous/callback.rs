//! The caller's all-gather as a channel. It runs on a thread of its own, so that one which never
//! returns costs a thread and not the rank.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, Sender};

use coc_core::{Error, ErrorKind, Result};

use crate::params::JoinParams;
use crate::remote::link::Channel;
use crate::remote::message::ControlMessage;
use crate::spawn::spawn;

/// Takes this rank's bytes and returns every rank's, in rank order.
pub type AllGather =
    Box<dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> + Send>;

pub struct CallbackChannel {
    rounds: Sender<Vec<u8>>,
    arrivals: Receiver<Result<(usize, ControlMessage)>>,
}

impl CallbackChannel {
    pub fn start(&JoinParams { rank, size, .. }: &JoinParams, mut all_gather: AllGather) -> Result<Self> {
        let (rounds, requests) = mpsc::channel::<Vec<u8>>();
        let (deliver, arrivals) = mpsc::channel();
        let serve = move || {
            for own in requests {
                // Sending fails only if the link has given up, and no longer listens.
                let all = match call(&mut all_gather, &own, rank, size) {
                    Ok(all) => all,
                    Err(error) => return drop(deliver.send(Err(error))),
                };
                for (sender, bytes) in all.into_iter().enumerate().filter(|&(sender, _)| sender != rank) {
                    let _ = deliver.send(Ok((sender, ControlMessage::Round(bytes))));
                }
            }
        };
        spawn("coc-all-gather", serve)?;
        Ok(Self { rounds, arrivals })
    }
}

fn call(all_gather: &mut AllGather, own: &[u8], rank: usize, size: usize) -> Result<Vec<Vec<u8>>> {
    let fault = match panic::catch_unwind(AssertUnwindSafe(|| all_gather(own))) {
        Ok(Ok(all)) if all.len() != size => format!("returned {} parts for {size} ranks", all.len()),
        Ok(Ok(all)) if all[rank] != own => format!("did not return rank {rank}'s own bytes as part {rank}"),
        Ok(Ok(all)) => return Ok(all),
        Ok(Err(error)) => format!("failed: {error}"),
        Err(_) => "panicked".to_owned(),
    };
    Err(Error::new(ErrorKind::PeerFailed, format!("the caller's all-gather {fault}")))
}

impl Channel for CallbackChannel {
    /// An all-gather that peers do not expect could pair with one of the caller's own.
    const ONLY_ROUNDS: bool = true;

    fn send(&mut self, message: ControlMessage) -> Result<()> {
        if let ControlMessage::Round(bytes) = message {
            // If the thread has ended, its reason is waiting to be received.
            let _ = self.rounds.send(bytes);
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<(usize, ControlMessage)>> {
        self.arrivals.try_recv().ok().transpose()
    }
}
