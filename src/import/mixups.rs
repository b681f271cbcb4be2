//! Recognises what people pass by mistake in place of a model file.

const SIGNATURES: [(&[u8], &str); 13] = [
    (b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (b"/annex/objects/", "a git-annex pointer; fetch the real file with `git annex get`"),
    (b"<", "an HTML or XML page; the download probably failed, or saved the page about the file"),
    (b"\x12\x01", "a .params file; the symbol and the weights are probably swapped"),
    (b"{", "JSON text; the symbol and the weights are probably swapped"),
    (b"PK\x03\x04", "a zip archive, such as .npz, .mar or a PyTorch checkpoint; unpack or convert it first"),
    (b"\x1f\x8b", "gzip data; unpack it first"),
    (b"\x93NUMPY", "a NumPy .npy file"),
    (b"\x89HDF", "an HDF5 file"),
    (b"\x80\x02", "a Python pickle"),
    (b"\xff\xfe", "UTF-16 text; save it as UTF-8"),
    (b"\xfe\xff", "UTF-16 text; save it as UTF-8"),
    (b"\x08", "an ONNX model, which is passed as the weights with a null symbol"),
];

/// Text without its byte order mark and leading white space.
pub fn trim_text(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii_start()
}

/// What the bytes look like, with advice. They are known not to be what the caller meant to pass.
pub fn describe(bytes: &[u8]) -> Option<String> {
    let text = trim_text(bytes);
    if text.is_empty() {
        return Some("empty".into());
    }
    if let Some((_, kind)) = SIGNATURES.iter().find(|(signature, _)| text.starts_with(signature)) {
        return Some((*kind).into());
    }
    let line = std::str::from_utf8(text.get(..=1024).map_or(text, |_| &[])).ok()?.trim_end_matches(['\0', '\r', '\n']);
    let is_path = line.contains(['.', '/', '\\']) && !line.contains(|c: char| c.is_control() || "\"[{".contains(c));
    is_path.then(|| format!("a file path ({line:?}); pass the contents of the file"))
}
