//! Elements that lie misaligned in a mapped file, as most of an ONNX file's do.
//!
//! They are copied only when something reads them as elements. Weights that are packed straight from the file never are.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use super::{Bytes, Memory, Storage};
use crate::Result;
use crate::lock::lock;

pub(super) struct Realigned {
    file: Storage,
    range: Range<usize>,
    /// Had from the start, so that copying cannot fail. It takes no memory until then.
    room: Mutex<Option<Bytes>>,
    copy: OnceLock<Bytes>,
}

impl Realigned {
    pub fn new(file: Storage, range: Range<usize>) -> Result<Self> {
        let room = Mutex::new(Some(Bytes::zeroed(range.len())?));
        Ok(Self { file, range, room, copy: OnceLock::new() })
    }

    fn in_file(&self) -> &[u8] {
        &(*self.file).as_ref()[self.range.clone()]
    }
}

impl AsRef<[u8]> for Realigned {
    fn as_ref(&self) -> &[u8] {
        self.copy.get_or_init(|| {
            let mut copy = lock(&self.room).take().expect("it is taken once");
            copy.copy_from_slice(self.in_file());
            self.file.set_aside(self.in_file());
            copy
        })
    }
}

impl Memory for Realigned {
    fn unaligned(&self) -> &[u8] {
        match self.copy.get() {
            Some(copy) => copy,
            None => self.in_file(),
        }
    }

    fn set_aside(&self, bytes: &[u8]) {
        self.file.set_aside(bytes);
    }
}
