//! What only a whole process shows. Each test runs itself again as a child, and looks at how that ends.

use std::process::Command;
use std::sync::Arc;

use ferrule_runtime::graph::{Builder, DType, Tensor};
use ferrule_runtime::{Backend, Options, Session};

use super::options;
use crate::{Error, Vulkan};

const CHILD: &str = "FERRULE_TEST_CHILD";

/// Runs `body` in a process of its own, which must exit normally.
fn in_child(test: &str, variables: &[(&str, &str)], body: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        return body();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command
        .args(["--exact", &format!("tests::process::{test}"), "--nocapture"])
        .env(CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stdout.contains("running 1 test"), "{}\n{stdout}\n{stderr}", output.status);
}

/// A backend, a session, a tensor on the device, and an output that borrows a staging buffer.
fn things() -> Vec<Box<dyn Send>> {
    let vulkan = Arc::new(Vulkan::open_with(None, &options()).unwrap());
    let g = Builder::new();
    g.output("y", (g.input("x", DType::F32, [50_000]).unwrap() + 1.0).unwrap()).unwrap();
    let session = Session::new(g.finish(), [vulkan.clone() as _], Options::default()).unwrap();
    let resident = vulkan.upload(&Tensor::vector(vec![1.0f32; 50_000])).unwrap();
    let outputs = session.run([("x", resident.clone())]).unwrap();
    assert!(outputs[0] == Tensor::vector(vec![2.0f32; 50_000]));
    vec![Box::new(vulkan), Box::new(session), Box::new(resident), Box::new(outputs)]
}

#[test]
fn no_driver_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let absent = folder.path().join("absent.json");
    let absent = absent.to_str().unwrap();
    in_child("no_driver_is_an_error", &[("VK_DRIVER_FILES", absent), ("VK_ICD_FILENAMES", absent)], || {
        assert!(matches!(Vulkan::devices(), Err(Error::NoDriver(_))));
        assert!(matches!(Vulkan::new(), Err(Error::NoDriver(_))));
    });
}

#[test]
fn things_are_dropped_in_any_order() {
    in_child("things_are_dropped_in_any_order", &[], || {
        for last in 0..4 {
            let mut things = things();
            let last = things.remove(last);
            drop(things);
            std::thread::spawn(move || drop(last)).join().unwrap();
        }
        // Under validation, this run reports whatever the drops did wrong.
        things();
    });
}

#[test]
fn the_process_exits_while_things_are_alive() {
    in_child("the_process_exits_while_things_are_alive", &[], || {
        let _alive = things();
        std::process::exit(0);
    });
}
