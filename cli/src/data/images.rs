//! JPEG and PNG images as input tensors.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::Args;
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader};
use mxpred::DType;
use mxpred::runtime::Tensor;

use crate::model::Wanted;

const IMAGENET_MEAN: [f64; 3] = [123.675, 116.28, 103.53];
const IMAGENET_DEVIATION: [f64; 3] = [58.395, 57.12, 57.375];

#[derive(Args)]
#[command(next_help_heading = "Images")]
pub struct ImageArguments {
    /// Subtracted from each channel's 0 to 255 [default: ImageNet's for colour floats, else 0]
    #[arg(long, value_delimiter = ',', value_name = "R,G,B", allow_negative_numbers = true)]
    mean: Vec<f64>,
    /// Then divides each channel [default: ImageNet's for colour floats, 255 for grey floats, else 1]
    #[arg(long, value_delimiter = ',', value_name = "R,G,B", allow_negative_numbers = true)]
    std: Vec<f64>,
    /// Give the network blue, green, red
    #[arg(long)]
    bgr: bool,
    /// The share of the image to keep around its centre, after cropping it to the input's proportions
    #[arg(long, default_value_t = 1.0, value_parser = share)]
    crop: f64,
}

fn share(text: &str) -> Result<f64> {
    let share = text.parse()?;
    ensure!(share > 0.0 && share <= 1.0, "a share is over 0 and at most 1");
    Ok(share)
}

impl ImageArguments {
    /// The image in the input's shape, channels first or last. Sizes that are open become the image's own.
    pub fn load(&self, path: &Path, input: &Wanted) -> Result<Tensor> {
        let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);

        let is_colour = |size: Option<usize>| matches!(size, Some(1 | 3));
        let (channels, height, width, channels_last) = match *input.shape.as_deref().unwrap_or(&[None; 4]) {
            [None | Some(1), h, w, c] if is_colour(c) && !is_colour(h) => (c, h, w, true),
            [None | Some(1), c, h, w] if c.is_none() || is_colour(c) => (c, h, w, false),
            _ => bail!("input '{}' is not one image of 1 or 3 channels: give --shape 1,3,HEIGHT,WIDTH", input.name),
        };
        let channels = channels.unwrap_or(3);
        let height = height.unwrap_or(image.height() as usize);
        let width = width.unwrap_or(image.width() as usize);
        ensure!(
            [height, width].iter().all(|side| (1..=1 << 14).contains(side)),
            "cannot resize to {height} by {width}"
        );
        let image = self.fit(&image, width as u32, height as u32);
        let pixels = if channels == 3 { image.into_rgb8().into_raw() } else { image.into_luma8().into_raw() };

        let dtype = input.dtype.unwrap_or(DType::F32);
        let (mean, deviation) = match (dtype.is_float(), channels) {
            (true, 3) => (IMAGENET_MEAN, IMAGENET_DEVIATION),
            (true, _) => ([0.0; 3], [255.0; 3]),
            _ => ([0.0; 3], [1.0; 3]),
        };
        let mean = per_channel(&self.mean, mean)?;
        let deviation = per_channel(&self.std, deviation)?;
        let shape = if channels_last { [1, height, width, channels] } else { [1, channels, height, width] };
        let area = height * width;
        Ok(Tensor::from_fn(dtype, &shape, |index| {
            let (pixel, channel) =
                if channels_last { (index / channels, index % channels) } else { (index % area, index / area) };
            let colour = if self.bgr { channels - 1 - channel } else { channel };
            (f64::from(pixels[pixel * channels + colour]) - mean[colour]) / deviation[colour]
        })?)
    }

    fn fit(&self, image: &DynamicImage, width: u32, height: u32) -> DynamicImage {
        let scale = (f64::from(image.width()) / f64::from(width)).min(f64::from(image.height()) / f64::from(height));
        let kept = |side: u32, own: u32| ((f64::from(side) * scale * self.crop).round() as u32).clamp(1, own);
        let columns = kept(width, image.width());
        let rows = kept(height, image.height());
        let middle = image.crop_imm((image.width() - columns) / 2, (image.height() - rows) / 2, columns, rows);
        middle.resize_exact(width, height, FilterType::CatmullRom)
    }
}

fn per_channel(given: &[f64], default: [f64; 3]) -> Result<[f64; 3]> {
    Ok(match *given {
        [] => default,
        [all] => [all; 3],
        [red, green, blue] => [red, green, blue],
        _ => bail!("--mean and --std take one number or three"),
    })
}
