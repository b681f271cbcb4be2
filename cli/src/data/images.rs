//! JPEG and PNG images as input tensors.

use std::io::Cursor;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use image::codecs::png::PngDecoder;
use image::imageops::FilterType;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, Rgb, RgbImage};
use mxpred::DType;
use mxpred::runtime::Tensor;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::model::Input;

/// A 16-bit sample divided by this is on the 8-bit scale of 0 to 255.
const SCALE_OF_16_BITS: f64 = 257.0;
/// Red, green and blue in a grey, in thousandths: Rec. 601, as in Pillow and OpenCV.
const GREY_WEIGHTS: [f64; 3] = [299.0, 587.0, 114.0];
/// A small file can declare an image that fills all memory.
const MAX_PIXELS: u64 = 1 << 28;
const MAX_RESIZED_SIDE: usize = 1 << 14;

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
    /// The colour behind transparent pixels [default: 255, white]
    #[arg(long, value_delimiter = ',', value_name = "R,G,B")]
    background: Vec<f64>,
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
    pub fn load(&self, file: &[u8], input: &Input) -> Result<Tensor> {
        let image = decode(file)?;
        let has_16_bits = image.color().bytes_per_pixel() > image.color().channel_count();
        let image = flatten(image, per_channel(&self.background, [255.0; 3])?, has_16_bits);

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
            [height, width].iter().all(|side| (1..=MAX_RESIZED_SIDE).contains(side)),
            "cannot resize to {height} by {width}"
        );
        let pixels = self.crop_and_resize(&image, width as u32, height as u32).into_rgb16().into_raw();

        let dtype = input.dtype.unwrap_or(DType::F32);
        let level = |pixel: usize, colour: usize| {
            let sample = |colour: usize| f64::from(pixels[3 * pixel + colour]) / SCALE_OF_16_BITS;
            let grey = || (0..3).map(|colour| GREY_WEIGHTS[colour] * sample(colour)).sum::<f64>() / 1000.0;
            let level = if channels == 3 { sample(colour) } else { grey() };
            if has_16_bits && dtype.is_float() { level } else { level.round() }
        };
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
            (level(pixel, colour) - mean[colour]) / deviation[colour]
        })?)
    }

    fn crop_and_resize(&self, image: &DynamicImage, width: u32, height: u32) -> DynamicImage {
        let scale = (f64::from(image.width()) / f64::from(width)).min(f64::from(image.height()) / f64::from(height));
        let kept = |side: u32, own: u32| ((f64::from(side) * scale * self.crop).round() as u32).clamp(1, own);
        let columns = kept(width, image.width());
        let rows = kept(height, image.height());
        let middle = image.crop_imm((image.width() - columns) / 2, (image.height() - rows) / 2, columns, rows);
        middle.resize_exact(width, height, FilterType::CatmullRom)
    }
}

/// The image, turned upright.
fn decode(file: &[u8]) -> Result<DynamicImage> {
    let (mut image, orientation) = match image::guess_format(file) {
        Ok(ImageFormat::Jpeg) => decode_jpeg(file)?,
        Ok(ImageFormat::Png) => decode_png(file)?,
        Ok(other) => bail!("this is {}: convert it to JPEG or PNG", other.to_mime_type()),
        Err(_) => bail!("this is not a JPEG or PNG image, nor is it named .npy or .npz"),
    };
    image.apply_orientation(orientation);
    Ok(image)
}

fn decode_png(file: &[u8]) -> Result<(DynamicImage, Orientation)> {
    let mut decoder = PngDecoder::new(Cursor::new(file))?;
    let (width, height) = decoder.dimensions();
    check_size(width, height)?;
    let orientation = decoder.orientation()?;
    Ok((DynamicImage::from_decoder(decoder)?, orientation))
}

/// Not through the `image` crate, which fills the rest of a truncated file with grey.
fn decode_jpeg(file: &[u8]) -> Result<(DynamicImage, Orientation)> {
    let options = DecoderOptions::default().set_strict_mode(false).set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(file), options);
    // This makes an early end an error. Strict mode would too, but it also refuses harmless quirks of real cameras.
    decoder.set_incremental_mode(true);
    let explain = |error: zune_jpeg::errors::DecodeErrors| match error.is_recoverable_eof() {
        true => anyhow!("the JPEG file is cut short"),
        false => anyhow!("the JPEG file cannot be decoded: {error}"),
    };
    decoder.decode_headers().map_err(explain)?;
    let info = decoder.info().expect("the headers are decoded");
    check_size(info.width.into(), info.height.into())?;
    let mut image = RgbImage::new(info.width.into(), info.height.into());
    decoder.decode_into(&mut image).map_err(explain)?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok((image.into(), orientation.unwrap_or(Orientation::NoTransforms)))
}

fn check_size(width: u32, height: u32) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    ensure!(pixels <= MAX_PIXELS, "the image is {width} by {height}, over the limit of {MAX_PIXELS} pixels");
    Ok(())
}

/// Lays the image over the background. The colours that transparent pixels store are arbitrary.
fn flatten(image: DynamicImage, background: [f64; 3], has_16_bits: bool) -> DynamicImage {
    if !image.has_alpha() {
        return image;
    }
    let layer = image.into_rgba16();
    let flat = DynamicImage::ImageRgb16(image::ImageBuffer::from_fn(layer.width(), layer.height(), |x, y| {
        let pixel = layer[(x, y)].0.map(f64::from);
        let opacity = pixel[3] / f64::from(u16::MAX);
        let blend = |colour: usize| opacity * pixel[colour] + (1.0 - opacity) * background[colour] * SCALE_OF_16_BITS;
        Rgb([0, 1, 2].map(|colour| blend(colour).round() as u16))
    }));
    if has_16_bits { flat } else { flat.into_rgb8().into() }
}

fn per_channel(given: &[f64], default: [f64; 3]) -> Result<[f64; 3]> {
    Ok(match *given {
        [] => default,
        [all] => [all; 3],
        [red, green, blue] => [red, green, blue],
        _ => bail!("--mean, --std and --background take one number or three"),
    })
}
