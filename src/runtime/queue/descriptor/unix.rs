//! An eventfd, or else a pair of sockets.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};

pub type Raw = RawFd;

/// Readable exactly while it holds one message. Neither end blocks or survives `exec`.
pub struct Channel {
    reader: File,
    /// Absent where one descriptor serves as both ends.
    writer: Option<File>,
}

impl Channel {
    pub fn raw(&self) -> Raw {
        self.reader.as_raw_fd()
    }

    // Neither call can fail on an open descriptor that holds at most one message.
    pub fn fill(&self) {
        let _ = self.writer.as_ref().unwrap_or(&self.reader).write(&1u64.to_ne_bytes());
    }

    pub fn drain(&self) {
        let _ = (&self.reader).read(&mut [0; size_of::<u64>()]);
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    pub fn open() -> std::io::Result<Self> {
        use std::os::fd::FromRawFd;
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(std::io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and ours alone.
        Ok(Self { reader: unsafe { File::from_raw_fd(fd) }, writer: None })
    }

    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    pub fn open() -> std::io::Result<Self> {
        use std::os::{fd::OwnedFd, unix::net::UnixStream};
        let file = |end: UnixStream| end.set_nonblocking(true).map(|()| File::from(OwnedFd::from(end)));
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self { reader: file(reader)?, writer: Some(file(writer)?) })
    }
}
