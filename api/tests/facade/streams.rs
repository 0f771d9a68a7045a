//! Decoding with a KV cache that stays in a stream.

use std::num::NonZeroUsize;

use ferrule_api::graph::{Builder, shape};
use ferrule_api::inputs::{self, Inputs};
use ferrule_api::runtime::Data;
use ferrule_api::{DType, Options, Outputs, Session, Stream, Tensor, backends, measure};

/// Appends `position_ids` to two caches. Like a decoder, it needs a mask as long as the result.
fn decoder() -> Session {
    let g = Builder::new();
    let new = g.input("position_ids", DType::I64, shape![1, 1]).unwrap();
    let mask = g.input("mask", DType::I64, shape![1, g.symbol("total")]).unwrap();
    let length = g.symbol("past");
    for layer in 0..2 {
        let past = g.input(&format!("past.{layer}"), DType::I64, shape![1, length.clone()]).unwrap();
        g.output(&format!("present.{layer}"), (g.concat(&[past, new], 1).unwrap() * mask).unwrap()).unwrap();
    }
    Session::new(g.finish(), backends("reference", None).unwrap(), Options::default()).unwrap()
}

fn row(values: &[i64]) -> Tensor {
    Tensor::new([1, values.len()], values.to_vec()).unwrap()
}

fn step(position: i64, total: usize) -> Inputs {
    vec![("position_ids".into(), row(&[position])), ("mask".into(), row(&vec![1; total]))]
}

#[test]
fn a_cache_grows_survives_an_error_and_is_reset() {
    let session = decoder();
    let mut stream = Stream::new(&session, &[("present.*", "past.*")]).unwrap();
    let cache = |outputs: ferrule_api::Result<Outputs<Data>>| outputs.unwrap()["present.1"].to_host().unwrap();
    let first = inputs::with_initial_state(&stream, step(7, 1)).unwrap();
    assert_eq!(cache(stream.run(first)), row(&[7]));
    assert!(stream.run(step(8, 5)).is_err());
    assert_eq!(cache(stream.run(step(8, 2))), row(&[7, 8]));

    let start = inputs::with_initial_state(&stream, [step(9, 2), vec![("past.1".into(), row(&[4]))]].concat()).unwrap();
    stream.reset();
    assert_eq!(cache(stream.run(start)), row(&[4, 9]));
}

#[test]
fn timing_moves_the_mask_and_the_positions_along() {
    let session = decoder();
    let mut stream = Stream::new(&session, &[("present.*", "past.*")]).unwrap();
    let first = inputs::with_initial_state(&stream, step(0, 1)).unwrap();
    let timing = measure::time_steps(&mut stream, &first, 2, NonZeroUsize::MIN).unwrap();
    assert_eq!(timing.output_shapes[0].1, [1, 3]);
    assert_eq!(stream.run(step(9, 4)).unwrap()[0].to_host().unwrap(), row(&[0, 1, 2, 9]));
}

#[test]
fn ties_must_name_ports() {
    let session = decoder();
    for (tie, cause) in [
        (("future.*", "past.*"), r#"no output "future.*""#),
        (("present.*", "cache.*"), r#"no input "cache.0""#),
        (("present.*", "past.0"), "two outputs"),
    ] {
        let error = Stream::new(&session, &[tie]).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
