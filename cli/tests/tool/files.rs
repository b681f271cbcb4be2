//! Files as people really save them give the clean file's result, or a message that names the cause.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use image::{ImageBuffer, Luma, Rgb, RgbImage, RgbaImage};
use zip::write::SimpleFileOptions;

use super::{digits, mxpred, npy, scratch, write_model, write_npy};

/// A folder with `copy.json`, whose output is its input.
fn with_copying_model(name: &str) -> PathBuf {
    let folder = scratch(name);
    write_model(&folder, "copy", "identity", &["data"]);
    folder
}

/// The floats of the first output for the file that the arguments start with.
fn output(folder: &Path, model: &str, arguments: &str) -> Vec<f32> {
    let outcome = mxpred(folder, &format!("run {model} {arguments} --out out --json"));
    assert_eq!(outcome.status, 0, "{}", outcome.stderr);
    let file = fs::read(folder.join(outcome.lines()[0]["outputs"][0]["file"].as_str().unwrap())).unwrap();
    npyz::NpyFile::new(&file[..]).unwrap().into_vec().unwrap()
}

fn pixels(folder: &Path, arguments: &str) -> Vec<f32> {
    output(folder, "copy.json", &format!("{arguments} --mean 0 --std 1"))
}

pub fn assert_refused(folder: &Path, arguments: &str, words: &str) {
    let outcome = mxpred(folder, arguments);
    assert!(outcome.status == 1 && outcome.stderr.contains(words), "{arguments}: {}", outcome.stderr);
}

fn photograph(folder: &Path, name: &str) -> Vec<u8> {
    let image = RgbImage::from_fn(64, 64, |x, y| Rgb([x * y, 7 * x, 5 * y].map(|level| level as u8)));
    image.save(folder.join(name)).unwrap();
    fs::read(folder.join(name)).unwrap()
}

#[test]
fn images_that_are_cut_short_are_refused_and_trailers_ignored() {
    let folder = with_copying_model("cut");
    let jpeg = photograph(&folder, "whole.jpg");
    for len in [100, jpeg.len() / 2, jpeg.len() - 20] {
        fs::write(folder.join("cut.jpg"), &jpeg[..len]).unwrap();
        assert_refused(&folder, "run copy.json cut.jpg --out out", "cut short");
    }
    let png = photograph(&folder, "whole.png");
    fs::write(folder.join("cut.png"), &png[..png.len() / 2]).unwrap();
    assert_refused(&folder, "run copy.json cut.png --out out", "end of file");

    fs::write(folder.join("motion.jpg"), [&jpeg[..], b"a phone's video"].concat()).unwrap();
    assert_eq!(pixels(&folder, "motion.jpg"), pixels(&folder, "whole.jpg"));
}

#[test]
fn a_folder_gives_every_jpeg_and_names_what_it_skips() {
    let folder = with_copying_model("extensions");
    let jpeg = photograph(&folder, "whole.jpg");
    fs::create_dir(folder.join("in")).unwrap();
    for name in ["a.jfif", "b.JPE", "c.webp", "Thumbs.db"] {
        fs::write(folder.join("in").join(name), &jpeg).unwrap();
    }
    let outcome = mxpred(&folder, "run copy.json in --out out --json");
    assert_eq!((outcome.status, outcome.lines().len()), (0, 2));
    assert!(outcome.stderr.contains("c.webp") && !outcome.stderr.contains("Thumbs"), "{}", outcome.stderr);
}

#[test]
fn grey_is_rec_601() {
    let folder = with_copying_model("grey");
    RgbImage::from_raw(3, 1, vec![255, 0, 0, 0, 255, 0, 0, 0, 255]).unwrap().save(folder.join("a.png")).unwrap();
    assert_eq!(pixels(&folder, "a.png --shape 1,1,1,3"), [76.0, 150.0, 29.0]);
}

#[test]
fn sixteen_bits_keep_their_low_byte() {
    let folder = with_copying_model("deep");
    let samples = vec![1u16, 0x8001, 0xffff];
    ImageBuffer::<Luma<u16>, _>::from_raw(3, 1, samples.clone()).unwrap().save(folder.join("a.png")).unwrap();
    let expected: Vec<f32> = samples.iter().map(|&sample| (f64::from(sample) / 257.0) as f32).collect();
    assert_eq!(pixels(&folder, "a.png --shape 1,1,1,3"), expected);
    assert_eq!(pixels(&folder, "a.png"), expected.repeat(3));
}

#[test]
fn transparent_pixels_show_the_background() {
    let folder = with_copying_model("alpha");
    let image = RgbaImage::from_raw(3, 1, vec![9, 9, 9, 0, 55, 55, 55, 51, 9, 9, 9, 255]).unwrap();
    image.save(folder.join("a.png")).unwrap();
    assert_eq!(pixels(&folder, "a.png"), [255.0, 215.0, 9.0].repeat(3));
    assert_eq!(pixels(&folder, "a.png --background 0"), [0.0, 11.0, 9.0].repeat(3));
}

#[test]
fn labels_are_utf_8_and_one_for_each_class() {
    let folder = scratch("labels");
    let (digit, pixels) = digits().remove(0);
    write_npy(&folder.join("x.npy"), "|u1", "(1, 64)", &pixels);
    let clean: String = (0..10).map(|digit| format!("n° {digit}\n")).collect();
    let command = "run DIGITS x.npy --labels labels.txt --json";

    fs::write(folder.join("labels.txt"), format!("\u{feff}{}\r\n", clean.replace('\n', " \r\n"))).unwrap();
    assert_eq!(mxpred(&folder, command).lines()[0]["top"][0][0]["label"], format!("n° {digit}"));

    let utf_16 = |text: &str| text.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<u8>>();
    let refused = [
        (format!("background\n{clean}").into_bytes(), "11 lines, but the model has 10 classes"),
        (b"zero\none\n".to_vec(), "2 lines"),
        (utf_16(&format!("\u{feff}{clean}")), "UTF-8"),
        (utf_16(&clean.replace('°', "")), "UTF-8"),
    ];
    for (bytes, words) in refused {
        fs::write(folder.join("labels.txt"), bytes).unwrap();
        assert_refused(&folder, command, words);
    }
}

#[test]
fn an_array_with_its_channels_last_is_told_so() {
    let folder = scratch("layout");
    write_npy(&folder.join("x.npy"), "|u1", "(8, 8, 3)", &[0; 192]);
    assert_refused(&folder, "run DIGITS x.npy", "height, width, channels: transpose it to [1, 3, 8, 8]");
    write_model(&folder, "copy", "identity", &["data"]);
    assert_refused(&folder, "run copy.json x.npy --shape 1,3,8,8 --out out", "transpose");
}

pub fn write_npz(path: &Path, arrays: &[(&str, Vec<u8>)]) {
    let mut archive = zip::ZipWriter::new(fs::File::create(path).unwrap());
    for (name, file) in arrays {
        archive.start_file(format!("{name}.npy"), SimpleFileOptions::default()).unwrap();
        archive.write_all(file).unwrap();
    }
    archive.finish().unwrap();
}

#[test]
fn an_npz_file_names_its_inputs() {
    let folder = scratch("npz");
    write_model(&folder, "minus", "elemwise_sub", &["a", "b"]);
    let array = |value: u8| npy("|u1", "(1,)", &[value]);
    write_npz(&folder.join("named.npz"), &[("b", array(1)), ("answer", array(0)), ("a", array(5))]);
    write_npz(&folder.join("unnamed.npz"), &[("arr_0", array(7)), ("arr_1", array(2))]);
    write_npz(&folder.join("one.npz"), &[("x", array(9))]);
    write_npz(&folder.join("other.npz"), &[("x", array(9)), ("y", array(9))]);
    for (arguments, difference) in [("named.npz", 4.0), ("unnamed.npz", 5.0), ("one.npz b=named.npz", 8.0)] {
        assert_eq!(output(&folder, "minus.json", arguments), [difference], "{arguments}");
    }
    assert!(mxpred(&folder, "run minus.json named.npz").stderr.contains("name no input: answer"));
    assert_refused(&folder, "run minus.json other.npz", "(x, y) are not named as the inputs (a, b)");
    assert_refused(&folder, "run minus.json named.npz b=one.npz", "b is given twice");
}
