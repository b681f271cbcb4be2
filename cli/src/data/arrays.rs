//! Arrays from `.npy` and `.npz` files as input tensors.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use mxpred::DType;
use mxpred::runtime::Tensor;

use super::npy;
use crate::model::Input;

/// The name of each array in an `.npz` file, and the `.npy` file that holds it.
pub fn unpack(path: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let mut archive =
        zip::ZipArchive::new(BufReader::new(File::open(path)?)).context("this is not a whole .npz file")?;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let Some(name) = entry.name()?.strip_suffix(".npy").map(String::from) else { continue };
        let mut file = Vec::new();
        entry.read_to_end(&mut file).with_context(|| format!("array '{name}' is damaged"))?;
        arrays.push((name, file));
    }
    Ok(arrays)
}

/// The array in a `.npy` file, in the input's type. It takes the shape from `--shape`, or gains a missing batch axis.
pub fn load(file: &[u8], input: &Input) -> Result<Tensor> {
    let array = npy::decode(file, input.dtype.unwrap_or(DType::F32))?;
    let shape = array.shape();
    if let Some(given) = input.given_shape() {
        if is_permutation(shape, &given) {
            bail!("the array is {shape:?} and --shape gives {given:?}: its axes are in another order, so transpose it");
        }
        return Ok(array.reshaped(&given)?);
    }
    let batch_of_one = [&[1], shape].concat();
    let lacks_batch = !input.accepts(shape) && input.accepts(&batch_of_one);
    let array = if lacks_batch { array.reshaped(&batch_of_one)? } else { array };
    input.check_given_sizes(array.shape())?;
    Ok(array)
}

/// Whether two shapes have the same sizes in different orders, so that reshaping would scramble the elements.
fn is_permutation(first: &[usize], second: &[usize]) -> bool {
    let [mut first, mut second] =
        [first, second].map(|shape| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>());
    let orders_differ = first != second;
    first.sort_unstable();
    second.sort_unstable();
    orders_differ && first == second
}

/// The likely reason why a model refused an array of this shape, if it looks like an image.
pub fn layout_advice(shape: &[usize], input: &Input) -> Option<String> {
    let is_channels = |size: usize| matches!(size, 1 | 3 | 4);
    let (&[first, second, last] | &[_, first, second, last]) = shape else { return None };
    let batch = if shape.len() == 4 { shape[0] } else { 1 };
    let (layout, transposed) = match (is_channels(first), is_channels(last)) {
        (false, true) => ("height, width, channels", [batch, last, first, second]),
        (true, false) if !input.accepts(shape) => ("channels, height, width", [batch, second, last, first]),
        _ => return None,
    };
    let would_help = input.shape.is_none() || input.accepts(&transposed);
    would_help.then(|| {
        format!(
            "the array for '{}' is {shape:?}, which looks like {layout}: transpose it to {transposed:?}",
            input.name
        )
    })
}
