use std::fs;

use ferrule_graph::Port;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::{Error, external_files, read_tensor, read_value};

fn adding(weight: proto::Tensor) -> proto::Model {
    TestGraph::default().input("x", "2").stored(weight).nodes("y = Add x w").proto(21)
}

fn external(entries: &[(&str, &str)]) -> Vec<u8> {
    let external_data =
        entries.iter().map(|&(key, value)| proto::Entry { key: key.into(), value: value.into() }).collect();
    let weight =
        proto::Tensor { is_external: true, external_data, raw_data: Default::default(), ..stored("w", &ramp(&[2])) };
    adding(weight).encode_to_vec()
}

#[test]
fn broken_files_are_told_apart() {
    let weight = stored("w", &ramp(&[2]));
    let whole = adding(weight.clone()).encode_to_vec();
    let wired = |nodes: &str| TestGraph::default().input("x", "2").nodes(nodes).proto(21).encode_to_vec();
    let nested = (0..40)
        .fold(TestGraph::default(), |inner, _| TestGraph::default().nodes("y = If c").subgraph("then_branch", inner));
    let cases: [(Vec<u8>, &str); _] = [
        (Vec::new(), "empty"),
        (whole[..whole.len() / 2].into(), "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n".into(), "Git LFS"),
        (b"\n<!DOCTYPE html>\n<html></html>".into(), "HTML"),
        (b"PK\x03\x04\0\0\0\0".into(), "PyTorch"),
        (nested.proto(21).encode_to_vec(), "the limit is 30 levels"),
        (adding(proto::Tensor { dims: vec![3], ..weight.clone() }).encode_to_vec(), "tensor \"w\": f32 [3] needs 12"),
        (adding(proto::Tensor { dims: vec![(1 << 62) + 1, 2], ..weight.clone() }).encode_to_vec(), "is too large"),
        (adding(proto::Tensor { dims: vec![-2], ..weight }).encode_to_vec(), "negative"),
        (wired("y = Neg b; a = Add x b; b = Relu a"), "cycle"),
        (wired("y = Add x ghost"), "node \"y\" (Add): it reads \"ghost\""),
        (wired("y = Neg x; y = Abs x"), "defined twice"),
        (wired("x = RandomNormal shape=[2]; y = Neg x"), "\"x\" is defined twice"),
        (wired("y = Elu x alpha=@slope"), "lies in no function"),
        (TestGraph::default().input("y", "2").input("y", "2").proto(21).encode_to_vec(), "two inputs"),
        (wired("z = Neg x"), "nothing defines the output \"y\""),
        (external(&[("location", "w.bin")]), "must be opened by its path"),
    ];
    for (bytes, expected) in cases {
        let result = Model::from_bytes(bytes);
        assert!(matches!(result, Err(Error::Broken { .. })) || expected.contains("limit"), "{expected}");
        assert_fails(result, expected);
    }
}

#[test]
fn a_file_that_ends_inside_a_field_is_reported_with_its_length() {
    let whole = adding(stored("w", &ramp(&[2]))).encode_to_vec();
    assert_fails(Model::from_bytes(whole[..20].to_vec()), "the file is truncated: it ends after 20 bytes");
    // A complete field of the wrong wire type is damage of another kind.
    assert_fails(Model::from_bytes(vec![0x08, 0x0a, 0x38, 0x01]), "damaged or truncated");
}

#[test]
fn running_out_of_memory_in_a_tensor_is_not_blamed_on_the_file() {
    let mut graph = TestGraph::default().nodes("y = Identity w");
    let values = Some(stored("w", &floats(&[0], &[])));
    graph.0.sparse_initializer.push(proto::SparseTensor { values, indices: None, dims: vec![1 << 20] });
    let bytes = graph.proto(21).encode_to_vec();
    let budget = ferrule_graph::tensor_core::limits::Budget::new(1 << 20);
    assert!(matches!(budget.cover(|| Model::from_bytes(bytes)), Err(Error::Exhausted(_))));
}

#[test]
fn all_that_is_missing_is_listed_at_once() {
    let model =
        load(&TestGraph::default().input("x", "2").nodes("a = Frob x; b = acme.Nicate a; y = Frob b").proto(999));
    assert_eq!((model.summary().nodes, model.summary().operators["Frob"]), (3, 2));
    assert!(matches!(model.check_supported(), Err(Error::Unsupported { .. })));
    assert_fails(model.graph(None), "opset 999 (the newest known is 29), operator Frob, operator acme.Nicate");
}

#[test]
fn the_highest_version_of_a_domain_counts() {
    let mut model = TestGraph::default().input("x", "2").nodes("y = Neg x").proto(21);
    model.opset_import.push(proto::Opset { domain: "ai.onnx".into(), version: 9 });
    assert_eq!(load(&model).summary().opsets[""], 21);
}

#[test]
fn an_opaque_input_is_not_taken_for_a_tensor() {
    let mut draft = TestGraph::default().input("x", "2").nodes("y = Neg x");
    draft.0.input[0].ty = Some(proto::Type { opaque: Some(Default::default()), ..Default::default() });
    assert_eq!(draft.model().summary().unsupported, ["type opaque of input \"x\""]);
}

#[test]
fn external_data_is_read_only_from_the_models_folder() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    let data = [&[7], floats(&[2], &[5.0, 6.0]).bytes()].concat();
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("w.bin"), &data).unwrap();
    fs::write(root.path().join("outside.bin"), &data).unwrap();
    let open = |location: &str, offset: &str| {
        let path = tempfile::NamedTempFile::new_in(&folder).unwrap().into_temp_path();
        fs::write(&path, external(&[("location", location), ("offset", offset)])).unwrap();
        (external_files(&path), Model::open(&path))
    };
    let model = open("w.bin", "1").1.unwrap();
    assert_eq!(apply(&model.graph(None).unwrap(), ramp(&[2])), floats(&[2], &[5.0, 7.0]));
    assert_eq!((model.summary().weight_bytes, &model.summary().external_files[..]), (8, &["w.bin".to_string()][..]));

    assert_eq!(open("absent.bin", "0").0.unwrap(), ["absent.bin"]);
    assert_fails(open("absent.bin", "0").1, "cannot read its data file \"absent.bin\"");
    assert_fails(open("w.bin", "2").1, "truncated to 9 bytes");
    assert_fails(open("w.bin", "18446744073709551615").1, "truncated to 9 bytes");
    assert_fails(open("w.bin", "-1").1, "has the offset \"-1\"");
    assert_fails(open(".", "0").1, "not a regular file");
    for (length, expected) in [("4", "needs 8 bytes"), ("18446744073709551615", "truncated")] {
        fs::write(folder.join(length), external(&[("location", "w.bin"), ("offset", "1"), ("length", length)]))
            .unwrap();
        assert_fails(Model::open(folder.join(length)), expected);
    }
    for location in ["../outside.bin", "absent/../../outside.bin", root.path().join("outside.bin").to_str().unwrap()] {
        assert_fails(open(location, "1").0, "outside the model's folder");
        assert_fails(open(location, "1").1, "outside the model's folder");
    }
}

#[cfg(unix)]
#[test]
fn links_may_lead_to_the_models_own_blobs_and_nowhere_else() {
    use std::os::unix::fs::symlink;
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    for folder in ["blobs", "snapshot"] {
        fs::create_dir(path(folder)).unwrap();
    }
    fs::write(path("blobs/1"), external(&[("location", "w.bin")])).unwrap();
    for file in ["blobs/2", "other"] {
        fs::write(path(file), [0; 8]).unwrap();
    }
    symlink("../blobs/1", path("snapshot/model.onnx")).unwrap();
    symlink("../blobs/2", path("snapshot/w.bin")).unwrap();
    Model::open(path("snapshot/model.onnx")).unwrap();

    fs::remove_file(path("snapshot/w.bin")).unwrap();
    symlink("../other", path("snapshot/w.bin")).unwrap();
    assert_fails(Model::open(path("snapshot/model.onnx")), "a link that leads outside");
}

#[cfg(unix)]
#[test]
fn links_in_a_hugging_face_cache_may_lead_to_its_blobs() {
    use std::os::unix::fs::symlink;
    let root = tempfile::tempdir().unwrap();
    let write = |name: &str, content: &[u8]| {
        fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
        fs::write(root.path().join(name), content).unwrap();
    };
    let files =
        ["repo/blobs/own", "blobs/ab/shared", "other/blobs/secret", "repo/refs/main", "repo/snapshots/1/onnx/x"];
    for name in files {
        write(name, &[0; 8]);
    }
    write("blobs/cd/model", &external(&[("location", "w.bin")]));
    let folder = root.path().join("repo/snapshots/1/onnx");
    symlink("../../blobs/ab/shared", root.path().join("repo/blobs/link")).unwrap();
    symlink("../../../../blobs/cd/model", folder.join("model.onnx")).unwrap();
    let open = |target: &str| {
        let _there_is_none_at_first = fs::remove_file(folder.join("w.bin"));
        symlink(format!("../../../{target}"), folder.join("w.bin")).unwrap();
        Model::open(folder.join("model.onnx"))
    };
    assert_fails(open("blobs/link"), "a link that leads outside");
    write("blobs/.huggingface-shared-blobs", b"1");
    assert!(open("blobs/own").is_ok() && open("blobs/link").is_ok());
    for target in ["refs/main", "../other/blobs/secret"] {
        assert_fails(open(target), "a link that leads outside");
    }
}

#[cfg(unix)]
#[test]
fn external_data_is_no_pipe_or_device_and_no_linked_folder_leads_out() {
    use std::os::unix::fs::symlink;
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    fs::create_dir(&folder).unwrap();
    fs::write(root.path().join("outside.bin"), [0; 8]).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(folder.join("pipe")).status().unwrap().success());
    for (link, target) in [("device", "/dev/zero"), ("above", ".."), ("circle", "circle")] {
        symlink(target, folder.join(link)).unwrap();
    }
    let cases = [
        ("pipe", "not a regular file"),
        ("device", "outside"),
        ("above/outside.bin", "outside"),
        ("circle", "cannot read"),
    ];
    for (location, expected) in cases {
        fs::write(folder.join("model.onnx"), external(&[("location", location)])).unwrap();
        assert_fails(Model::open(folder.join("model.onnx")), expected);
    }
}

#[test]
fn tensors_are_read_from_typed_fields() {
    let typed =
        |dtype, int32_data| proto::Tensor { dims: vec![2], data_type: code(dtype), int32_data, ..Default::default() };
    let cases = [
        (typed(DType::I8, vec![-128, 5]), Tensor::vector(vec![-128i8, 5])),
        (typed(DType::Bool, vec![1, 0]), Tensor::vector(vec![true, false])),
        (typed(DType::F16, vec![0x3c00, 0xc000]), floats(&[2], &[1.0, -2.0]).cast(DType::F16).unwrap()),
    ];
    for (proto, expected) in cases {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        fs::write(&path, proto::Tensor { name: "t".into(), ..proto }.encode_to_vec()).unwrap();
        assert_eq!(read_tensor(&path).unwrap(), ("t".into(), expected));
    }
}

#[test]
fn a_value_is_read_as_its_port_says() {
    let read = |bytes: Vec<u8>, optional: bool, sequence: bool| {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let mut port = Port::new("p", None, None);
        port.optional = optional;
        port.sequence = sequence;
        fs::write(&path, bytes).unwrap();
        read_value(&path, &port).unwrap().into_iter().map(|(name, _)| name).collect::<Vec<_>>()
    };
    let holding = |count| proto::Container {
        name: "p".into(),
        tensors: vec![stored("", &ramp(&[2])); count],
        ..Default::default()
    };
    assert_eq!(read(stored("", &ramp(&[2])).encode_to_vec(), true, false), ["p"]);
    assert_eq!(read(holding(1).encode_to_vec(), true, false), ["p"]);
    assert_eq!(read(holding(0).encode_to_vec(), true, false), [""; 0]);
    assert_eq!(read(holding(2).encode_to_vec(), false, true), ["p[0]", "p[1]"]);
    assert_eq!(
        read(proto::Container { sequences: vec![holding(1)], ..holding(0) }.encode_to_vec(), true, true),
        ["p[0]"]
    );
}

#[test]
fn a_container_of_other_things_is_not_taken_for_an_empty_one() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let mut port = Port::new("p", None, None);
    port.sequence = true;
    let of_maps = proto::Container { maps: vec![Default::default()], ..Default::default() };
    for container in [proto::Container { sequences: vec![Default::default()], ..Default::default() }, of_maps] {
        fs::write(&path, container.encode_to_vec()).unwrap();
        assert_fails(read_value(&path, &port), "a container of anything but tensors");
    }
}

#[test]
fn a_sparse_weight_is_made_dense() {
    let mut draft = TestGraph::default().nodes("y = Identity w");
    let coordinates = Tensor::new([2, 2], vec![0i64, 1, 1, 0]).unwrap();
    let values = Some(stored("w", &floats(&[2], &[3.0, 4.0])));
    let indices = Some(stored("", &coordinates));
    draft.0.sparse_initializer.push(proto::SparseTensor { values, indices, dims: vec![2, 2] });
    assert_eq!(run(&draft.model(), &[]).unwrap(), [floats(&[2, 2], &[0.0, 3.0, 4.0, 0.0])]);
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_file_gives_an_error_or_a_graph_with_its_outputs(place: prop::sample::Index, byte: u8) {
        let nodes = "c = Conv x w pads=[1,1,1,1] strides=[2,2]; p = MaxPool c kernel_shape=[2,2]; s = Shape p; \
                     t = Slice s a b; u = Concat t a axis=0; r = Reshape p u; y = Softmax r axis=1";
        let draft = TestGraph::default().input("x", "n 1 h 8").weight("w", ramp(&[2, 1, 1, 1]));
        let draft = draft.ints("a", &[0]).ints("b", &[3]);
        let mut bytes = draft.nodes(nodes).proto(21).encode_to_vec();
        *place.get_mut(&mut bytes) = byte;
        if let Ok(model) = Model::from_bytes(bytes) && let Ok(graph) = model.graph(None) {
            prop_assert_eq!(graph.outputs().len(), model.signature().outputs.len());
        }
    }
}
