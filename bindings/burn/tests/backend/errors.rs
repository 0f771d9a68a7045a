//! An error names its cause, and affects no other tensor.

use burn_tensor::backend::Backend;
use burn_tensor::module::conv2d;
use burn_tensor::ops::ConvOptions;
use burn_tensor::{Int, Tensor};
use ferrule_burn::{Ferrule, FerruleDevice};

use crate::{CPU, noise, values};

fn out_of_range() -> Tensor<Ferrule, 1> {
    noise([3]).select(0, Tensor::<Ferrule, 1, Int>::from_ints([1, 7], CPU))
}

#[test]
fn a_fault_in_the_data_is_an_error_of_the_tensor_that_has_it() {
    let bad = out_of_range();
    let good = Tensor::<Ferrule, 1>::from_floats([1.0], CPU) + 1.0;
    assert_eq!(values(good), [2.0]);
    let error = bad.try_into_data().unwrap_err().to_string();
    assert!(error.contains("float_select") && error.contains('7'), "{error}");
}

#[test]
fn sync_reports_a_fault_once() {
    let _bad = out_of_range();
    assert!(Ferrule::sync(CPU).is_err());
    assert!(Ferrule::sync(CPU).is_ok());
}

#[test]
#[should_panic(expected = "conv2d: the window")]
fn a_wrong_shape_fails_at_its_call() {
    let _ = conv2d(noise([1, 1, 2, 2]), noise([1, 1, 3, 3]), None, ConvOptions::new([1; 2], [0; 2], [1; 2], 1));
}

#[test]
fn a_device_that_cannot_be_opened_is_named() {
    assert_eq!("cpu".parse::<FerruleDevice>().unwrap(), FerruleDevice::Cpu);
    for name in ["cuda", "reference", "cpu,cpu", "vulkan:99"] {
        let error = name.parse::<FerruleDevice>().unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
    let absent = (noise([2]).to_device(&FerruleDevice::Vulkan(99)) + 1.0).try_into_data();
    assert!(absent.unwrap_err().to_string().contains("vulkan:99"));
}
