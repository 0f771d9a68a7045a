use super::*;

#[test]
fn a_registered_operator_builds_its_nodes() {
    let draft = |nodes| TestGraph::default().input("x", "n").nodes(nodes);
    let registered = |nodes| {
        let mut model = draft(nodes).model();
        model.register("local.Scaled", |node| Ok(vec![(node.inputs()?[0] * node.float("by")?.unwrap_or(1.0))?]));
        run(&model, &[("x", ramp(&[3]))])
    };
    assert_fails(draft("y = local.Scaled x by=2.5").model().graph(None), "local.Scaled");
    assert_eq!(registered("a = local.Scaled x by=2.5; y = local.Scaled a").unwrap(), [floats(&[3], &[0.0, 2.5, 5.0])]);
    assert_fails(registered("y = local.Scaled x by=2.5 shift=1.5"), "shift");
    assert_fails(registered("y z = local.Scaled x"), "Scaled");
}

#[test]
fn new_weights_are_written_into_the_file() {
    let draft = TestGraph::default().input("x", "2").weight("w", ramp(&[2])).weight("power", floats(&[1], &[2.0]));
    let mut model = draft.ints("shape", &[1, 2]).nodes("a = Add x w; b = Pow a power; y = Reshape b shape").model();
    assert_eq!(model.weights().unwrap(), [("w".into(), ramp(&[2]))]);

    let new = ("w".to_owned(), floats(&[2], &[3.0, 4.0]));
    assert_fails(model.set_weights(&[new.clone(), ("v".into(), ramp(&[2]))]), "no such initialiser");
    assert_eq!(model.weights().unwrap()[0].1, ramp(&[2]));
    model.set_weights(&[new]).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    model.save(&path).unwrap();
    assert_eq!(run(&Model::open(&path).unwrap(), &[("x", ramp(&[2]))]).unwrap(), [floats(&[1, 2], &[9.0, 25.0])]);
}

#[test]
fn constant_nodes_are_the_weights_of_a_model_without_others() {
    let mut draft = TestGraph::default().input("x", "2").nodes("w = Constant value=0; y = Add x w");
    let value =
        proto::Attribute { name: "value".into(), tensor: Some(stored("", &ramp(&[2])).into()), ..Default::default() };
    draft.0.node[0].attribute = vec![value];
    let mixed = draft.clone().weight("v", ramp(&[2])).nodes("z = Mul y v").outputs("z");
    assert_eq!(mixed.model().weights().unwrap(), [("v".into(), ramp(&[2]))]);

    let mut model = draft.model();
    let new = [("w".to_owned(), floats(&[2], &[3.0, 4.0]))];
    model.set_weights(&new).unwrap();
    let folder = tempfile::tempdir().unwrap();
    model.save(folder.path().join("model.onnx")).unwrap();
    let mut model = Model::open(folder.path().join("model.onnx")).unwrap();
    assert_eq!(model.weights().unwrap(), new);

    model.expose_weights(["w"]).unwrap();
    assert_eq!(run(&model, &[("x", ramp(&[2])), ("w", ramp(&[2]))]).unwrap(), [floats(&[2], &[0.0, 2.0])]);
}

#[test]
fn chosen_outputs_and_exposed_weights_are_saved_and_overrides_are_refused() {
    let draft = TestGraph::default().input("x", "2").weight("w", ramp(&[2]));
    let mut model = draft.nodes("a = Add x w; y = Neg a").model();
    model.select_outputs(&["a"]).unwrap();
    model.expose_weights(["w"]).unwrap();
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    model.save(&path).unwrap();

    let saved = Model::open(&path).unwrap();
    assert_eq!(saved.signature().inputs, model.signature().inputs);
    assert_eq!(saved.signature().outputs[0].to_string(), "f32 [2]");
    let inputs = [("x", ramp(&[2])), ("w", floats(&[2], &[5.0, 5.0]))];
    assert_eq!(run(&saved, &inputs).unwrap(), [floats(&[2], &[5.0, 6.0])]);

    model.override_shape("x", &[1]).unwrap();
    assert_fails(model.save(&path), "module");
}
