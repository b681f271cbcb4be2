//! NumPy's `.npy` format, for the element types that the library has.

use anyhow::{Context, Result, ensure};
use mxpred::DType;
use mxpred::graph::Layout;
use mxpred::runtime::Tensor;

const MAGIC: &[u8] = b"\x93NUMPY";

fn type_code(dtype: DType) -> String {
    let kind = match dtype {
        DType::Bool => 'b',
        DType::U8 => 'u',
        _ if dtype.is_float() => 'f',
        _ => 'i',
    };
    format!("{kind}{}", dtype.size())
}

pub fn decode(bytes: &[u8]) -> Result<Tensor> {
    let cut = "the .npy header is cut short";
    let (length, rest) = match bytes.strip_prefix(MAGIC).context("this is not a .npy file")? {
        [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return None.context("the .npy header is cut short, or of a version after 3"),
    };
    let (header, data) = rest.split_at_checked(length as usize).context(cut)?;
    let header = String::from_utf8_lossy(header).replace('"', "'").replace(char::is_whitespace, "");
    let field = |key: &str| Some(header.split_once(&format!("'{key}':"))?.1);
    let between = |key: &str, open: char, close: char| {
        let text = field(key).and_then(|text| text.strip_prefix(open)?.split_once(close));
        text.map(|(inside, _)| inside).with_context(|| format!("the .npy header has no plain '{key}'"))
    };

    let description = between("descr", '\'', '\'')?;
    let code = description.trim_start_matches(['<', '>', '|', '=']);
    let dtype = DType::ALL.into_iter().find(|&dtype| type_code(dtype) == code);
    let dtype = dtype.with_context(|| format!("the element type '{description}' is not supported"))?;
    let sizes = between("shape", '(', ')')?.split(',').filter(|size| !size.is_empty());
    let size = |text: &str| text.trim_end_matches('L').parse().with_context(|| format!("'{text}' is not a size"));
    let shape = sizes.map(size).collect::<Result<Vec<usize>>>()?;

    let expected = Tensor::byte_count(dtype, &shape)?;
    let actual = data.len();
    ensure!(expected == actual, "{dtype} of shape {shape:?} needs {expected} bytes, and the file has {actual}");
    let tensor = Tensor::build(dtype, &shape, |elements| {
        elements.copy_from_slice(data);
        if description.starts_with('>') {
            elements.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok(())
    })?;
    if !field("fortran_order").is_some_and(|text| text.starts_with("True")) {
        return Ok(tensor);
    }
    let reversed: Vec<usize> = (0..shape.len()).rev().collect();
    let stored: Vec<usize> = shape.iter().rev().copied().collect();
    Ok(tensor.select(&Layout::dense(&stored).permuted(&reversed))?)
}

pub fn encode(tensor: &Tensor) -> Vec<u8> {
    let sizes: String = tensor.shape().iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '<{}', 'fortran_order': False, 'shape': ({sizes})}}", type_code(tensor.dtype()));
    // The data starts on a multiple of 64 bytes.
    let preamble = MAGIC.len() + 4;
    let length = (preamble + header.len() + 1).next_multiple_of(64) - preamble;
    let header = format!("{header:<0$}\n", length - 1);
    [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), header.as_bytes(), tensor.bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(header: &str, data: &[u8]) -> Vec<u8> {
        [MAGIC, &[1, 0, header.len() as u8, 0], header.as_bytes(), data].concat()
    }

    #[test]
    fn every_type_and_rank_comes_back() {
        for (dtype, shape) in DType::ALL.into_iter().zip([&[][..], &[5], &[2, 3], &[0, 4]].into_iter().cycle()) {
            let tensor = Tensor::from_fn(dtype, shape, |index| index as i64).unwrap();
            let back = decode(&encode(&tensor)).unwrap();
            assert_eq!((back.dtype(), back.shape(), back.bytes()), (dtype, shape, tensor.bytes()));
        }
    }

    #[test]
    fn big_endian_and_column_major_files_are_rearranged() {
        let data: Vec<u8> = [1, 4, 2, 5, 3, 6].into_iter().flat_map(i32::to_be_bytes).collect();
        let tensor = decode(&file("{'descr': '>i4', 'fortran_order': True, 'shape': (2L, 3L), }", &data)).unwrap();
        assert_eq!((tensor.shape(), tensor.elements::<i32>()), (&[2, 3][..], &[1, 2, 3, 4, 5, 6][..]));
    }

    #[test]
    fn damage_is_named() {
        let message = |bytes: &[u8]| decode(bytes).unwrap_err().to_string();
        assert!(message(&file("{'descr': '<c8', 'shape': ()}", &[])).contains("'<c8' is not supported"));
        assert!(message(&file("{'descr': '<f4', 'shape': (9999999999,)}", &[0; 4])).contains("the file has 4"));
        let whole = file("{'descr': '|u1', 'shape': (2,)}", &[1, 2]);
        assert!((0..whole.len()).all(|len| decode(&whole[..len]).is_err()));
    }
}
