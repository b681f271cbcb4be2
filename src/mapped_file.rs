//! Read-only access to a whole file without copying it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use crate::Result;
use crate::graph::{Storage, limits};

/// The file's bytes: mapped if it is a regular file, else (a pipe, say) read to its end.
pub fn open(path: &Path) -> Result<Storage> {
    let failure = |cause: io::Error| error!(Io, "cannot read {}: {cause}", path.display());
    let check_len = |len: u64| {
        let most = limits::FILE_BYTES;
        ensure!(len <= most, LimitExceeded, "{} is larger than the limit of {most} bytes", path.display());
        Ok(())
    };
    let file = File::open(path).map_err(failure)?;
    let metadata = file.metadata().map_err(failure)?;
    check_len(metadata.len())?;
    if metadata.is_file() && metadata.len() > 0 {
        // SAFETY: the mapping is read-only, and the functions that take paths document that the file must not be
        // changed or cut while a predictor uses it.
        return Ok(Arc::new(unsafe { memmap2::Mmap::map(&file) }.map_err(failure)?));
    }
    let mut bytes = Vec::new();
    file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes).map_err(failure)?;
    check_len(bytes.len() as u64)?;
    Ok(Arc::new(bytes))
}
