use super::*;

pub(super) fn function(name: &str, nodes: &str) -> proto::Function {
    let node = TestGraph::default().nodes(nodes).0.node;
    proto::Function {
        name: name.into(),
        domain: "local".into(),
        input: names("x"),
        output: names("y"),
        node,
        ..Default::default()
    }
}

pub(super) fn calling(nodes: &str, functions: Vec<proto::Function>) -> proto::Model {
    proto::Model { functions, ..TestGraph::default().input("x", "1").nodes(nodes).proto(21) }
}

#[test]
fn functions_pass_attributes_and_have_defaults() {
    let outer = proto::Function {
        defaults: vec![attribute("amount=0.5")],
        ..function("Outer", "y = local.Leak x slope=@amount")
    };
    let functions = vec![outer, function("Leak", "y = LeakyRelu x alpha=@slope"), function("Unused", "y = Frob x")];
    let model = load(&calling("y = local.Outer t; t = local.Outer x amount=0.25", functions));
    assert_eq!(apply(&model.graph(None).unwrap(), floats(&[1], &[-8.0])), floats(&[1], &[-1.0]));
}

#[test]
fn a_function_has_one_meaning() {
    let twice = |second: &str| calling("y = local.F x", vec![function("F", "y = Neg x"), function("F", second)]);
    assert!(load(&twice("y = Neg x")).graph(None).is_ok());
    assert_fails(Model::from_bytes(twice("y = Abs x").encode_to_vec()), "defined twice");

    // Inside the function, the `x` that this graph reads would be another value.
    let caller = TestGraph::default().input("x", "1").nodes("t = Neg x; y = local.F t");
    let caller = caller.subgraph("body", TestGraph::default().nodes("z = Abs x").outputs("z"));
    let model = proto::Model { functions: vec![function("F", "y = SequenceMap x body=@body")], ..caller.proto(21) };
    assert_fails(load(&model).graph(None), "reads the caller's values");
}

#[test]
fn a_loop_needs_a_limit_or_a_condition() {
    let body = TestGraph::default().input("i", "").input("go", "").input("v", "").outputs("go v");
    let forever = TestGraph::default().input("x", "1").nodes("y = Loop _ _ x").subgraph("body", body);
    assert_fails(forever.model().graph(None), "would never end");
}

#[test]
fn an_initialiser_that_is_an_input_is_a_default() {
    let model =
        TestGraph::default().input("x", "2").input("w", "2").weight("w", ramp(&[2])).nodes("y = Add x w").model();
    assert!(model.signature().inputs[1].optional);
    assert_eq!(apply(&model.graph(None).unwrap(), ramp(&[2])), floats(&[2], &[0.0, 2.0]));
    let fed = run(&model, &[("x", ramp(&[2])), ("w", floats(&[2], &[5.0, 5.0]))]);
    assert_eq!(fed.unwrap(), [floats(&[2], &[5.0, 6.0])]);
}

#[test]
fn any_value_can_be_an_output() {
    let mut model = TestGraph::default().input("x", "2").nodes("inner = Neg x; y = MatMul inner x; z = Det y").model();
    model.select_outputs(&["inner", "x"]).unwrap();
    assert_eq!(model.signature().outputs[1].to_string(), "f32 [2]");
    assert_eq!(run(&model, &[("x", floats(&[2], &[1.0, 2.0]))]).unwrap()[0], floats(&[2], &[-1.0, -2.0]));
    assert_fails(model.select_outputs(&["ghost"]), "no value \"ghost\"");
}

#[test]
fn a_branch_on_a_size_is_guarded() {
    let branch = |nodes: &str| TestGraph::default().nodes(nodes).outputs("r");
    let draft = TestGraph::default().input("x", "n").ints("one", &[1]).nodes("y = If is_single");
    let draft =
        draft.subgraph("then_branch", branch("r = Squeeze later")).subgraph("else_branch", branch("r = Abs later"));
    let model = draft.nodes("n = Shape x; is_single = Equal n one; later = Neg x").model();
    let general = model.graph(None).unwrap();
    assert_eq!(apply(&general, ramp(&[3])), ramp(&[3]));
    assert_fails(general.bind(&[ramp(&[1])]), "node \"y\" (If)");
    assert_eq!(run(&model, &[("x", floats(&[1], &[2.0]))]).unwrap(), [Tensor::scalar(-2f32)]);
}

#[test]
fn sequences_vanish_on_import() {
    let nodes = "s = SplitToSequence x keepdims=0; last = SequenceAt s back; shorter = SequenceErase s; \
                 rotated = SequenceInsert shorter last front; negated = SequenceMap rotated";
    let draft = TestGraph::default()
        .input("x", "3 n")
        .weight("back", Tensor::scalar(-1i64))
        .weight("front", Tensor::scalar(0i64));
    let draft =
        draft.nodes(nodes).subgraph("body", TestGraph::default().input("v", "n").nodes("r = Neg v").outputs("r"));
    let graph = draft.nodes("y = ConcatFromSequence negated axis=0").model().graph(None).unwrap();
    assert_eq!(apply(&graph, floats(&[3, 1], &[1.0, 2.0, 3.0])), floats(&[3], &[-3.0, -1.0, -2.0]));
}
