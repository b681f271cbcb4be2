//! The descriptor that tells an event loop of finished runs, or on Windows the event.

#[cfg(unix)]
#[path = "descriptor/unix.rs"]
mod channel;
#[cfg(windows)]
#[path = "descriptor/windows.rs"]
mod channel;

use channel::Channel;
pub(in crate::runtime) use channel::Raw;

/// Whether a run has finished since the caller last asked, mirrored in a descriptor once one is wanted.
#[derive(Default)]
pub(super) struct News {
    raised: bool,
    channel: Option<Channel>,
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

    pub fn descriptor(&mut self) -> crate::Result<Raw> {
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
        Ok(channel.raw())
    }
}
