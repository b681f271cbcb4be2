//! NumPy's `.npy` format.

use anyhow::{Context, Result, bail, ensure};
use mxpred::DType;
use mxpred::graph::{Layout, Scalar};
use mxpred::runtime::Tensor;
use npyz::{Endianness, NpyHeader, Order, TypeChar, TypeStr, WriteOptions, WriterBuilder};

const MAGIC: &[u8] = b"\x93NUMPY";
/// The magic, the version and the header's length take up to this many bytes, any of which may be a line feed.
const PREAMBLE_BYTES: usize = 12;

/// The array in `file`, converted to `dtype`. A value that an integer type cannot hold is an error.
pub fn decode(file: &[u8], dtype: DType) -> Result<Tensor> {
    let (header, data) = split_header(file)?;
    let npyz::DType::Plain(element) = header.dtype() else { bail!("the array holds records, not numbers") };
    let is_number = match element.type_char() {
        TypeChar::Bool | TypeChar::Int | TypeChar::Uint => true,
        TypeChar::Float => element.size_field() <= 8,
        _ => false,
    };
    ensure!(is_number, "the element type '{element}' is not supported");
    let size = element.size_field() as usize;
    let shape = header.shape().iter().map(|&size| usize::try_from(size)).collect::<Result<Vec<_>, _>>()?;
    let expected = Tensor::byte_count(DType::U8, &shape)?.saturating_mul(size);
    let actual = data.len();
    ensure!(expected == actual, "'{element}' of shape {shape:?} needs {expected} bytes, and the file has {actual}");

    let value = |index: usize| scalar(&element, &data[index * size..][..size]);
    let is_integer = !dtype.is_float() && dtype != DType::Bool;
    if is_integer && let Some(index) = (0..actual / size).find(|&index| !fits_integer_type(value(index), dtype)) {
        bail!("the input is {dtype}, which cannot hold the array's value {}", value(index).as_f64());
    }
    if header.order() == Order::C {
        return Ok(Tensor::from_fn(dtype, &shape, value)?);
    }
    let stored_shape: Vec<usize> = shape.iter().rev().copied().collect();
    let reversed_axes: Vec<usize> = (0..shape.len()).rev().collect();
    Ok(Tensor::from_fn(dtype, &stored_shape, value)?.select(&Layout::dense(&stored_shape).permuted(&reversed_axes))?)
}

/// The header, which is one line, and the elements after it.
fn split_header(file: &[u8]) -> Result<(NpyHeader, &[u8])> {
    ensure!(file.starts_with(MAGIC), "this is not a .npy file");
    let line_feed = (PREAMBLE_BYTES..file.len()).find(|&at| file[at] == b'\n');
    let (header, data) = file.split_at(line_feed.context("the .npy header is cut short")? + 1);
    let mut header = header.to_vec();
    let text = &mut header[PREAMBLE_BYTES..];
    // The parser's time doubles with each level of nesting.
    ensure!(text.iter().filter(|byte| b"([{".contains(byte)).count() <= 2, "the array holds records, not numbers");
    // Python 2 wrote sizes as `3L`.
    for at in 1..text.len() {
        if text[at] == b'L' && text[at - 1].is_ascii_digit() {
            text[at] = b' ';
        }
    }
    Ok((NpyHeader::from_reader(&header[..]).context("the .npy header is damaged")?, data))
}

/// One element, from its up to eight bytes.
fn scalar(element: &TypeStr, bytes: &[u8]) -> Scalar {
    let size = bytes.len();
    let mut little_endian = [0; 8];
    little_endian[..size].copy_from_slice(bytes);
    if element.endianness() == Endianness::Big {
        little_endian[..size].reverse();
    }
    let bits = u64::from_le_bytes(little_endian);
    let unused_bits = 64 - 8 * size;
    match (element.type_char(), size) {
        (TypeChar::Float, 2) => Scalar::read(DType::F16, &little_endian, 0),
        (TypeChar::Float, 4) => Scalar::Float(f32::from_bits(bits as u32).into()),
        (TypeChar::Float, _) => Scalar::Float(f64::from_bits(bits)),
        (TypeChar::Int, _) => Scalar::Int((bits as i64) << unused_bits >> unused_bits),
        (TypeChar::Bool, _) => Scalar::Int((bits != 0).into()),
        _ => i64::try_from(bits).map_or(Scalar::Float(bits as f64), Scalar::Int),
    }
}

fn fits_integer_type(value: Scalar, dtype: DType) -> bool {
    let converted = value.cast(dtype).as_i64();
    match value {
        Scalar::Int(value) => value == converted,
        Scalar::Float(value) => value.fract() == 0.0 && value as i128 == converted.into(),
    }
}

pub fn encode(tensor: &Tensor) -> Result<Vec<u8>> {
    let kind = match tensor.dtype() {
        DType::Bool => 'b',
        DType::U8 => 'u',
        dtype if dtype.is_float() => 'f',
        _ => 'i',
    };
    let element = npyz::DType::Plain(format!("<{kind}{}", tensor.dtype().size()).parse()?);
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let mut file =
        WriteOptions::new_header_only().dtype(element).shape(&shape).writer(Vec::new()).write_header_only()?;
    file.extend_from_slice(tensor.bytes());
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(element: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
        let header = format!("{{'descr': {element}, 'fortran_order': {fortran_order}, 'shape': {shape}, }}\n");
        [MAGIC, &[1, 0, header.len() as u8, 0], header.as_bytes(), data].concat()
    }

    #[test]
    fn every_type_and_rank_comes_back() {
        for (dtype, shape) in DType::ALL.into_iter().zip([&[][..], &[5], &[2, 3], &[0, 4]].into_iter().cycle()) {
            let tensor = Tensor::from_fn(dtype, shape, |index| index as i64 - 2).unwrap();
            let back = decode(&encode(&tensor).unwrap(), dtype).unwrap();
            assert_eq!((back.shape(), back.bytes()), (shape, tensor.bytes()));
        }
    }

    #[test]
    fn integers_of_every_width_keep_their_values() {
        let cases =
            [("'<i2'", 2, -2.0), ("'<u2'", 2, 65534.0), ("'<u4'", 4, 4294967294.0), ("'<u8'", 8, 2f64.powi(64))];
        for (element, size, expected) in cases {
            let tensor = decode(&file(element, "False", "()", &(-2i64).to_le_bytes()[..size]), DType::F64).unwrap();
            assert_eq!(tensor.elements::<f64>(), [expected], "{element}");
        }
    }

    #[test]
    fn big_endian_and_column_major_files_are_rearranged() {
        let data: Vec<u8> = [1, 4, 2, 5, 3, 6].into_iter().flat_map(i32::to_be_bytes).collect();
        let tensor = decode(&file("'>i4'", "True", "(2L, 3L)", &data), DType::I32).unwrap();
        assert_eq!((tensor.shape(), tensor.elements::<i32>()), (&[2, 3][..], &[1, 2, 3, 4, 5, 6][..]));
    }

    #[test]
    fn what_cannot_be_read_or_converted_is_named() {
        let cases = [
            (file("'<c8'", "False", "()", &[]), DType::F32, "'<c8' is not supported"),
            (file("[('a', '<f4')]", "False", "()", &[0; 4]), DType::F32, "records"),
            (file("'<f4'", "False", "(9999999999,)", &[0; 4]), DType::F32, "the file has 4"),
            (file("'<f4'", "False", "()", &0.5f32.to_le_bytes()), DType::I64, "value 0.5"),
            (file("'<i2'", "False", "()", &300i16.to_le_bytes()), DType::U8, "value 300"),
            (file("'<u8'", "False", "()", &(1u64 << 63).to_le_bytes()), DType::I64, "cannot hold"),
        ];
        for (file, dtype, words) in cases {
            let message = decode(&file, dtype).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
        let whole = file("'|u1'", "False", "(2,)", &[1, 2]);
        assert!((0..whole.len()).all(|len| decode(&whole[..len], DType::U8).is_err()));
    }
}
