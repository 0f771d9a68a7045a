use super::*;

#[test]
fn a_registered_operator_builds_its_nodes() {
    let draft = |nodes| Draft::default().input("x", "n").nodes(nodes);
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
    let draft = Draft::default().input("x", "2").weight("w", ramp(&[2])).weight("power", floats(&[1], &[2.0]));
    let mut model = draft.ints("shape", &[1, 2]).nodes("a = Add x w; b = Pow a power; y = Reshape b shape").model();
    assert_eq!(model.weights(), [("w".into(), ramp(&[2]))]);

    let new = ("w".to_owned(), floats(&[2], &[3.0, 4.0]));
    assert_fails(model.set_weights(&[new.clone(), ("v".into(), ramp(&[2]))]), "no such initialiser");
    assert_eq!(model.weights()[0].1, ramp(&[2]));
    model.set_weights(&[new]).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    model.save(&path).unwrap();
    assert_eq!(run(&Model::open(&path).unwrap(), &[("x", ramp(&[2]))]).unwrap(), [floats(&[1, 2], &[9.0, 25.0])]);
}
