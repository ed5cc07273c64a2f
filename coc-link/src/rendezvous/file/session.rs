//! The private folder of one domain. It is held open, so that whoever may write beside it cannot
//! put another in its place.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{self, AtFlags, Mode, OFlags};

use crate::close_on_fork::CloseOnFork;

/// A file that this process keeps locked.
pub type LockedFile = CloseOnFork<File>;

/// How often a removal starts over, since a rank that arrives meanwhile puts a file in its way.
const REMOVAL_ATTEMPTS: usize = 16;

pub struct Session {
    path: PathBuf,
    folder: File,
}

impl Session {
    pub fn create(path: &Path) -> io::Result<Self> {
        std::fs::DirBuilder::new().mode(0o700).create(path)?;
        Self::open(path)
    }

    /// Fails unless the folder is this user's, and closed to all others.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = File::from(fs::open(path, flags, Mode::empty())?);
        let metadata = folder.metadata()?;
        if metadata.uid() != crate::identity::user() || metadata.mode() & 0o077 != 0 {
            return Err(io::Error::other("its file system does not keep a folder private to this user"));
        }
        Ok(Self { path: path.to_owned(), folder })
    }

    /// Listing also makes an NFS client drop what it has cached about the folder.
    pub fn list(&self) -> io::Result<BTreeSet<String>> {
        let names = fs::Dir::read_from(&self.folder)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        names.filter(|name| !matches!(name.as_deref(), Ok("." | ".."))).collect()
    }

    fn open_file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
        Ok(fs::openat(&self.folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_file(name, OFlags::RDONLY)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The file appears whole. `prepare` gets it just before.
    fn publish(&self, name: &str, bytes: &[u8], prepare: impl FnOnce(&File)) -> io::Result<LockedFile> {
        let draft = format!("draft.{}", crate::identity::random_token());
        let file = LockedFile::adopt(self.open_file(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
        (&*file).write_all(bytes)?;
        prepare(&file);
        // NFS writes a file out before it renames it.
        fs::renameat(&self.folder, &draft, &self.folder, name)?;
        Ok(file)
    }

    pub fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.publish(name, bytes, |_| {}).map(drop)
    }

    /// Writes a file that stays locked while the result lives, if the file system has locks.
    pub fn write_locked(&self, name: &str, bytes: &[u8]) -> io::Result<LockedFile> {
        self.publish(name, bytes, |file| drop(file.try_lock()))
    }

    /// Whether a lock on the file shows here. Some file systems show only this host's, or none.
    pub fn is_locked(&self, name: &str) -> Option<bool> {
        match self.open_file(name, OFlags::RDONLY).ok()?.try_lock_shared() {
            Ok(()) => Some(false),
            Err(TryLockError::WouldBlock) => Some(true),
            Err(TryLockError::Error(_)) => None,
        }
    }

    /// When it last changed, by the file server's clock.
    pub fn changed(&self) -> io::Result<SystemTime> {
        self.folder.metadata()?.modified()
    }

    /// What cannot be removed now is swept up by a later rendezvous.
    pub fn remove(&self, name: &str) {
        let _ = fs::unlinkat(&self.folder, name, AtFlags::empty());
    }

    pub fn remove_all(&self) {
        for _ in 0..REMOVAL_ATTEMPTS {
            self.list().unwrap_or_default().iter().for_each(|name| self.remove(name));
            match std::fs::remove_dir(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
                _ => return,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_arrives_during_the_removal_does_not_keep_the_folder() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("killed");
        for _ in 0..20 {
            let session = Session::create(&path).unwrap();
            (0..100).for_each(|file| session.write(&format!("{file:02}"), &[]).unwrap());
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    while session.list().is_ok_and(|names| names.len() == 100) {}
                    let _ = session.write("claim", &[]);
                });
                session.remove_all();
            });
            assert!(!path.exists());
        }
    }
}
