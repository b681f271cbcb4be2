//! Finds where a symbol's JSON ends, for callers that give neither a length nor a NUL.

use crate::import::limits;

/// How much to read of text that is not a JSON object: enough to say what it is.
const FOREIGN_BYTES: usize = 256;

#[derive(Default)]
pub struct Extent {
    pub len: usize,
    /// The deepest nesting of objects and lists.
    pub depth: usize,
    /// The objects at the depth where a symbol has its nodes.
    pub nodes: usize,
    pub lists: usize,
}

/// Pulls bytes up to the brace that closes the first object, a NUL, or one more than the limit on a symbol's size.
pub fn measure(mut next_byte: impl FnMut() -> u8) -> Extent {
    let mut extent = Extent::default();
    let mut depth = 0;
    let mut in_string = false;
    let mut escaped = false;
    let mut foreign = false;
    while extent.len <= limits::SYMBOL_BYTES && !(foreign && extent.len >= FOREIGN_BYTES) {
        let byte = next_byte();
        if byte == 0 {
            break;
        }
        extent.len += 1;
        match byte {
            _ if foreign => {}
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            _ if in_string => in_string = byte != b'"',
            b'{' => {
                extent.nodes += usize::from(depth == 2);
                depth += 1;
            }
            _ if depth == 0 => foreign = !byte.is_ascii_whitespace() && !"\u{feff}".as_bytes().contains(&byte),
            b'"' => in_string = true,
            b'[' => {
                extent.lists += 1;
                depth += 1;
            }
            b'}' | b']' if depth == 1 => break,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        extent.depth = extent.depth.max(depth);
    }
    extent
}
