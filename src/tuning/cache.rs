//! The tuning cache's file: `{"version": 1, "machines": {machine: {call: plan}}}`.
//!
//! Writers merge under a lock and replace the file whole, so readers need no lock.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use coc_core::wait::poll_for;
use coc_core::{Error, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// It is in the file's name too, so that releases with different formats never overwrite each other.
const VERSION: u64 = 1;
/// Room for about 100,000 entries.
const MAX_BYTES: u64 = 16 << 20;
const MAX_LOCK_WAIT: Duration = Duration::from_secs(5);

/// For each machine, the plan for each call. Plans stay JSON here, so that a rewrite keeps those it cannot read.
type Machines = BTreeMap<String, BTreeMap<String, Value>>;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    machines: Machines,
}

#[derive(Clone)]
pub(super) struct Cache {
    folder: PathBuf,
}

impl Cache {
    /// The cache in the `given` folder, or else in the default one, if there is any.
    pub fn find(given: Option<PathBuf>) -> Option<Self> {
        let folder = |name: &str| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let user_cache = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let default = || folder("COC_CACHE_DIR").or_else(|| Some(user_cache()?.join("coc-ops")));
        given.or_else(default).map(|folder| Self { folder })
    }

    pub fn file(&self) -> PathBuf {
        self.folder.join(format!("tuning-v{VERSION}.json"))
    }

    /// The entries by machine. A missing file has none; so has a damaged one, with a warning.
    pub fn read(&self) -> Machines {
        self.try_read().unwrap_or_else(|error| {
            tracing::warn!("ignoring the tuning cache {}: {error}", self.file().display());
            Machines::new()
        })
    }

    /// Damage is `InvalidData`.
    fn try_read(&self) -> io::Result<Machines> {
        let damaged =
            |reason: String| io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged: {reason}"));
        let about = match fs::metadata(self.file()) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(Machines::new());
            }
            about => about?,
        };
        if !about.is_file() || about.len() > MAX_BYTES {
            return Err(io::Error::other(format!("it is not a regular file of at most {MAX_BYTES} bytes")));
        }
        let bytes = fs::read(self.file())?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        match serde_json::from_slice(text) {
            Ok(Contents { version: VERSION, machines }) => Ok(machines),
            Err(error) if !error.is_data() => Err(damaged(error.to_string())),
            Ok(_) | Err(_) => Err(damaged(format!("it does not hold version {VERSION} of the format"))),
        }
    }

    /// Adds or replaces one entry, and keeps all others. It waits at most `timeout` for the lock.
    pub fn insert(&self, machine: &str, call: &str, plan: Value, timeout: Duration) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let _lock = self.lock(timeout.min(MAX_LOCK_WAIT))?;
        // A file that merely cannot be read now may still hold entries, and is left alone.
        let mut machines = match self.try_read() {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Machines::new(),
            machines => machines?,
        };
        machines.entry(machine.to_owned()).or_default().insert(call.to_owned(), plan);
        let text = serde_json::to_string_pretty(&Contents { version: VERSION, machines })? + "\n";
        if text.len() as u64 > MAX_BYTES {
            return Err(io::Error::other(format!(
                "it is full at {MAX_BYTES} bytes; delete it to start again"
            )));
        }
        // The lock makes one name enough, and the next writer replaces what a killed one left.
        let draft = self.file().with_extension("new");
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&draft, self.file())
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    fn lock(&self, timeout: Duration) -> io::Result<File> {
        let lock = File::options().create(true).append(true).open(self.file().with_extension("lock"))?;
        let is_locked = |_| match lock.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(Error::new(ErrorKind::Io, error.to_string())),
        };
        match poll_for(timeout, is_locked).map_err(io::Error::other)? {
            true => Ok(lock),
            false => Err(io::Error::other(format!("another process held its lock for {timeout:?}"))),
        }
    }
}
