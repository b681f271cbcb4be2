//! Read-only access to a whole file without copying it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use crate::Result;
use crate::graph::{Memory, Storage};

/// Bytes of one model or weights file.
pub const MAX_FILE_BYTES: u64 = 1 << 36;

struct MappedFile(memmap2::Mmap);

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Memory for MappedFile {
    fn is_file(&self) -> bool {
        true
    }

    #[cfg(unix)]
    fn set_aside(&self, bytes: &[u8]) {
        /// Linux maps a whole folio of the page cache at once.
        const MOST_BYTES_A_FAULT: usize = 2 << 20;
        /// Fewer bytes are read sooner than a folio is mapped again.
        const LEAST_WIDENED_BYTES: usize = 64 << 10;

        let start = bytes.as_ptr().addr().wrapping_sub(self.0.as_ptr().addr());
        if bytes.is_empty() || start >= self.0.len() || bytes.len() > self.0.len() - start {
            return;
        }
        // Reading these bytes has also brought back neighbours that were set aside before.
        let unit = if bytes.len() >= LEAST_WIDENED_BYTES { MOST_BYTES_A_FAULT } else { 1 };
        let end = (start + bytes.len()).next_multiple_of(unit).min(self.0.len());
        let start = start - start % unit;
        // SAFETY: the range is within the mapping, which is never written, so the file brings back the same bytes.
        let _ = unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) };
    }
}

/// The file's bytes: mapped if it is a regular file, else (a pipe, say) read to its end.
pub fn open(path: &Path) -> Result<Storage> {
    let failure = |cause: io::Error| error!(Io, "cannot read {}: {cause}", path.display());
    let check_len = |len: u64| {
        let most = MAX_FILE_BYTES;
        ensure!(len <= most, LimitExceeded, "{} is larger than the limit of {most} bytes", path.display());
        Ok(())
    };
    let file = File::open(path).map_err(failure)?;
    let metadata = file.metadata().map_err(failure)?;
    check_len(metadata.len())?;
    if metadata.is_file() && metadata.len() > 0 {
        // SAFETY: the mapping is read-only, and the functions that take paths document that the file must not be
        // changed or cut while a predictor uses it.
        return Ok(Arc::new(MappedFile(unsafe { memmap2::Mmap::map(&file) }.map_err(failure)?)));
    }
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(failure)?;
    check_len(bytes.len() as u64)?;
    Ok(Arc::new(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_set_aside_keep_their_values() {
        let path = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/LICENSE"));
        let file = open(path).unwrap();
        let expected = std::fs::read(path).unwrap();
        let bytes = (*file).as_ref();
        for part in [&bytes[5..9000], &bytes[bytes.len()..], &expected] {
            file.set_aside(part);
            assert!(bytes == expected);
        }
    }
}
