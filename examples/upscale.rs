//! Triples the size of every picture that it is given, with one session for all sizes.
//!
//!     cargo run --release --example upscale -- assets/upscaler.onnx OUTPUT_FOLDER PICTURE...

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use ferrule_api::image::{self, Normalization};
use ferrule_api::{Model, inputs};

fn main() -> Result<()> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [model, folder, pictures @ ..] = &arguments[..] else { bail!("usage: upscale MODEL OUTPUT_FOLDER PICTURE...") };
    std::fs::create_dir_all(folder)?;

    let session = Model::load(model)?.session("auto")?;
    println!("running on {}", session.backends()[0].device().name);
    // Pixels become floats from 0 to 1, and back.
    let normalization = Normalization::default();
    for picture in pictures {
        let target = folder.join(picture.file_name().context("a picture must be a file")?).with_extension("png");
        ensure!(!target.exists(), "{} exists already", target.display());
        let inputs = inputs::from_file(session.signature(), "", picture, &normalization)?;
        let started = Instant::now();
        let outputs = session.run(inputs)?;
        println!("{}: {} in {:.1?}", target.display(), outputs[0].shape(), started.elapsed());
        image::write(&target, &outputs[0], &normalization)?;
    }
    Ok(())
}
