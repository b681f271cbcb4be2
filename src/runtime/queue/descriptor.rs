//! The descriptor that tells an event loop of finished runs.

use std::fs::File;
use std::io::{Read, Write};

/// Whether a run has finished since the caller last asked, mirrored in a descriptor once one is wanted.
#[derive(Default)]
pub(super) struct News {
    raised: bool,
    channel: Option<Channel>,
}

/// Readable exactly while it holds one message. Neither end blocks or survives `exec`.
struct Channel {
    reader: File,
    /// Absent where one descriptor serves as both ends.
    writer: Option<File>,
}

impl Channel {
    // Neither call can fail on an open descriptor that holds at most one message.
    fn fill(&self) {
        let _ = self.writer.as_ref().unwrap_or(&self.reader).write(&1u64.to_ne_bytes());
    }

    fn drain(&self) {
        let _ = (&self.reader).read(&mut [0; size_of::<u64>()]);
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn open() -> std::io::Result<Self> {
        use std::os::fd::FromRawFd;
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(std::io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and ours alone.
        Ok(Self { reader: unsafe { File::from_raw_fd(fd) }, writer: None })
    }

    #[cfg(all(unix, not(any(target_os = "linux", target_os = "android"))))]
    fn open() -> std::io::Result<Self> {
        use std::os::{fd::OwnedFd, unix::net::UnixStream};
        let file = |end: UnixStream| end.set_nonblocking(true).map(|()| File::from(OwnedFd::from(end)));
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self { reader: file(reader)?, writer: Some(file(writer)?) })
    }
}

impl News {
    pub fn is_watched(&self) -> bool {
        self.channel.is_some()
    }

    pub fn raise(&mut self) {
        if !std::mem::replace(&mut self.raised, true) {
            self.channel.iter().for_each(Channel::fill);
        }
    }

    pub fn clear(&mut self) {
        if std::mem::take(&mut self.raised) {
            self.channel.iter().for_each(Channel::drain);
        }
    }

    #[cfg(unix)]
    pub fn descriptor(&mut self) -> crate::Result<std::os::fd::RawFd> {
        use std::os::fd::AsRawFd;
        let channel = match &mut self.channel {
            Some(channel) => channel,
            none => {
                let channel = Channel::open().map_err(|cause| error!(Io, "cannot open a descriptor: {cause}"))?;
                if self.raised {
                    channel.fill();
                }
                none.insert(channel)
            }
        };
        Ok(channel.reader.as_raw_fd())
    }
}
