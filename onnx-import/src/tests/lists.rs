//! Sequences of a length that only a call knows, and other sizes that need no variant.

use super::*;

/// A loop over the rows of `x`, whose `body` makes the list `longer` of the list `list`.
fn over_rows(before: &str, body: TestGraph, after: &str) -> Model {
    let main = TestGraph::default().input("x", "n 2").ints("zero", &[0]).ints("one", &[1]);
    let start = format!("n = Shape x end=1; empty = SequenceEmpty; {before}all = Loop n _ empty");
    let body = body.input("i", "").input("go", "").input("list", "").outputs("go longer");
    main.nodes(&start).subgraph("body", body).nodes(after).model()
}

fn body(nodes: &str) -> TestGraph {
    TestGraph::default().nodes(nodes)
}

#[test]
fn one_graph_stacks_any_number_of_rows() {
    let rows = body("row = Gather x i; item = Neg row; longer = SequenceInsert list item");
    let graph = over_rows("", rows, "y = ConcatFromSequence all axis=1 new_axis=1").graph(None).unwrap();
    assert_eq!(apply(&graph, floats(&[2, 2], &[1.0, 2.0, 3.0, 4.0])), floats(&[2, 2], &[-1.0, -3.0, -2.0, -4.0]));
    assert_eq!(*apply(&graph, ramp(&[10_001, 2])).shape(), [2, 10_001]);
}

#[test]
fn items_of_different_lengths_are_joined_along_any_axis() {
    let prefixes = "k = Add i one; head = Slice x zero k; item = Transpose head; longer = SequenceInsert list item";
    let graph = over_rows("", body(prefixes), "y = ConcatFromSequence all axis=1").graph(None).unwrap();
    assert_eq!(apply(&graph, ramp(&[2, 2])), floats(&[2, 3], &[0.0, 0.0, 2.0, 1.0, 1.0, 3.0]));

    let graph = over_rows("", body(prefixes), "y = ConcatFromSequence all axis=0").graph(None).unwrap();
    assert_fails(interpret(&graph, &[ramp(&[2, 2])]), "differ in shape");

    let model = over_rows("", body(prefixes), "y = Identity all");
    let items = run(&model, &[("x", ramp(&[2, 2]))]).unwrap();
    assert_eq!(items, [floats(&[2, 1], &[0.0, 1.0]), floats(&[2, 2], &[0.0, 2.0, 1.0, 3.0])]);
}

#[test]
fn a_body_reads_a_split_and_its_own_list() {
    let sums = body(
        "row = SequenceAt rows i; pushed = SequenceInsert list row; first = SequenceAt pushed zero; \
         item = Add row first; longer = SequenceInsert list item",
    );
    let model = over_rows("rows = SplitToSequence x; ", sums, "y = ConcatFromSequence all axis=0");
    let expected = floats(&[3, 2], &[0.0, 2.0, 2.0, 5.0, 4.0, 7.0]);
    assert_eq!(apply(&model.graph(None).unwrap(), ramp(&[3, 2])), expected);
}

#[test]
fn a_branch_in_a_loop_appends() {
    let filter =
        body("row = Gather x i; total = ReduceSum row keepdims=0; keeps = Greater total bar; longer = If keeps")
            .weight("bar", Tensor::scalar(2f32))
            .subgraph("then_branch", body("y = SequenceInsert list row").outputs("y"))
            .subgraph("else_branch", body("y = Identity list").outputs("y"));
    let graph = over_rows("", filter, "y = ConcatFromSequence all axis=0").graph(None).unwrap();
    assert_eq!(apply(&graph, ramp(&[3, 2])), floats(&[4], &[2.0, 3.0, 4.0, 5.0]));
}

#[test]
fn a_resize_takes_its_scales_in_each_call() {
    let resize = TestGraph::default().input("x", "1 1 n").input("scales", "3");
    let graph = resize.nodes("y = Resize x _ scales nearest_mode=floor").model().graph(None).unwrap();
    for (scale, expected) in [(0.7, &[0.0, 1.0, 3.0, 4.0, 5.0, 7.0, 8.0][..]), (0.2, &[2.0, 7.0])] {
        let outputs = interpret(&graph, &[ramp(&[1, 1, 10]), floats(&[3], &[1.0, 1.0, scale])]).unwrap();
        assert_eq!(outputs[0], floats(&[1, 1, expected.len()], expected));
    }
}

#[test]
fn a_slice_has_a_variant_that_holds_for_every_length() {
    for (start, end, step) in [(2, -3, 1), (-2, 5, 2), (4, -9, -2), (-1, i64::MIN, -1)] {
        let bounds = TestGraph::default().ints("start", &[start]).ints("end", &[end]).ints("step", &[step]);
        let model = bounds.input("x", "n").nodes("y = Slice x start end _ step").model();
        let variants = model.variants().unwrap();
        for len in 0..12 {
            let expected = run(&model, &[("x", ramp(&[len]))]).unwrap();
            assert_eq!(interpret(&variants[variants.len() - 1], &[ramp(&[len])]).unwrap(), expected, "{len}");
        }
    }
}
