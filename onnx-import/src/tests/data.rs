//! One general variant serves calls whose sizes, branches and loops depend on data.

use super::*;

fn general(draft: TestGraph) -> Graph {
    draft.model().graph(None).unwrap()
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::vector(values.to_vec())
}

#[test]
fn a_selection_may_have_any_size() {
    let nodes = "where = NonZero x; rows = Transpose where; y = GatherND x rows";
    let graph = general(TestGraph::default().input("x", "n").nodes(nodes));
    for (x, y) in [(&[0.0, 5.0, 0.0, 7.0][..], &[5.0, 7.0][..]), (&[0.0], &[]), (&[], &[])] {
        assert_eq!(apply(&graph, vector(x)), vector(y));
    }
}

#[test]
fn a_shape_may_be_partly_computed_from_data() {
    let nodes = "most = ReduceMax x; rows = Cast most to=6; joined = Concat rows open axis=0; \
                 target = Cast joined to=7; y = Reshape x target";
    let graph = general(TestGraph::default().input("x", "n").weight("open", Tensor::vector(vec![-1i32])).nodes(nodes));
    assert_eq!(*apply(&graph, vector(&[1.0, 2.0, 0.0, 1.0, 1.0, 1.0])).shape(), [2, 3]);
    assert_eq!(*apply(&graph, vector(&[3.0, 2.0, 0.0])).shape(), [3, 1]);
}

#[test]
fn a_negative_size_from_data_needs_another_variant() {
    let model = TestGraph::default()
        .input("x", "n")
        .typed("end", DType::I64, "1")
        .ints("zero", &[0])
        .nodes("y = Slice x zero end")
        .model();
    let graph = model.graph(None).unwrap();
    let end = |end: i64| Tensor::vector(vec![end]);
    assert_eq!(interpret(&graph, &[ramp(&[5]), end(2)]).unwrap(), [ramp(&[2])]);
    assert_fails(interpret(&graph, &[ramp(&[5]), end(-2)]), "node \"y\" (Slice)");
    assert_eq!(run(&model, &[("x", ramp(&[5])), ("end", end(-2))]).unwrap(), [ramp(&[3])]);
}

#[test]
fn suppression_keeps_the_best_of_overlapping_boxes() {
    let boxes = floats(&[1, 3, 4], &[0.0, 0.0, 2.0, 2.0, 0.0, 0.0, 2.0, 1.5, 5.0, 5.0, 6.0, 6.0]);
    let draft = TestGraph::default()
        .input("x", "1 1 3")
        .weight("boxes", boxes)
        .ints("most", &[9])
        .weight("half", vector(&[0.5]));
    let graph = general(draft.nodes("y = NonMaxSuppression boxes x most half half"));
    for (scores, kept) in [([0.7, 0.8, 0.9], &[0, 0, 2, 0, 0, 1][..]), ([0.9, 0.8, 0.1], &[0, 0, 0]), ([0.1; 3], &[])] {
        assert_eq!(
            apply(&graph, floats(&[1, 1, 3], &scores)),
            Tensor::new::<i64>([kept.len() / 3, 3], kept.into()).unwrap()
        );
    }
}

#[test]
fn branches_see_outer_tensors_sizes_and_weights() {
    let branch = |nodes: &str| TestGraph::default().nodes(nodes).outputs("r");
    let nodes = "n = Shape x; twice = Add n n; total = ReduceSum x; is_large = Greater total five; y = If is_large";
    let draft = TestGraph::default().input("x", "n").weight("five", Tensor::scalar(5f32)).nodes(nodes);
    let draft = draft
        .subgraph("then_branch", branch("r = Sub x five"))
        .subgraph("else_branch", branch("r = Expand total twice"));
    let graph = general(draft);
    assert_eq!(apply(&graph, vector(&[6.0, 7.0])), vector(&[1.0, 2.0]));
    assert_eq!(apply(&graph, vector(&[3.0])), vector(&[3.0, 3.0]));
}

#[test]
fn branches_of_different_ranks_are_inlined() {
    let branch = |nodes: &str| TestGraph::default().nodes(nodes).outputs("r");
    let draft = TestGraph::default().input("x", "1").nodes("is_set = Cast x to=9; y = If is_set");
    let model =
        draft.subgraph("then_branch", branch("r = Squeeze x")).subgraph("else_branch", branch("r = Abs x")).model();
    assert_eq!(run(&model, &[("x", vector(&[2.0]))]).unwrap(), [Tensor::scalar(2f32)]);
    assert_eq!(run(&model, &[("x", vector(&[0.0]))]).unwrap(), [vector(&[0.0])]);
}

#[test]
fn a_scalar_may_alternate_with_a_vector_of_one_while_that_does_not_show() {
    let branch = |nodes: &str| TestGraph::default().nodes(nodes).outputs("r");
    let body = TestGraph::default().input("i", "").input("go", "").input("step", "").input("v", "");
    let body = body.nodes("is_small = Less v limit; next = If is_small");
    let body = body.subgraph("then_branch", branch("r = Add v step")).subgraph("else_branch", branch("r = Neg limit"));
    let draft = TestGraph::default().input("x", "").weight("limit", Tensor::scalar(5f32)).weight("two", vector(&[2.0]));
    let draft = draft.typed("passes", DType::I64, "").nodes("same last = Loop passes _ two x");
    let draft = draft.subgraph("body", body.outputs("go step next")).nodes("y = Mul last same");
    let graph = general(draft.clone());
    let exact = draft.outputs("last").model();
    assert!(exact.graph(None).is_err());
    for (passes, last) in [(0, Tensor::scalar(1f32)), (2, vector(&[5.0])), (3, Tensor::scalar(-5f32))] {
        let inputs = [("x", Tensor::scalar(1f32)), ("passes", Tensor::scalar(passes as i64))];
        let twice = vector(&[last.at(0).to_f64() as f32 * 2.0]);
        assert_eq!(interpret(&graph, &inputs.clone().map(|(_, input)| input)).unwrap(), [twice]);
        assert_eq!(run(&exact, &inputs).unwrap(), [last]);
    }
}

#[test]
fn a_write_only_loop_value_may_start_with_any_type() {
    let body = TestGraph::default().input("i", "").input("go", "").input("v", "").input("unread", "");
    let body = body.nodes("next = Add v v; total = ReduceSum next keepdims=0; more = Less total limit; copy = Neg v");
    let draft = TestGraph::default().input("x", "n").weight("limit", Tensor::scalar(9f32));
    let draft = draft.weight("yes", Tensor::scalar(true)).nodes("last y = Loop _ yes x yes");
    let graph = general(draft.subgraph("body", body.outputs("more next copy")));
    assert_eq!(apply(&graph, vector(&[1.0, 2.0])), vector(&[-2.0, -4.0]));
    assert_eq!(apply(&graph, vector(&[7.0])), vector(&[-7.0]));
}

#[test]
fn a_loop_may_grow_what_it_carries() {
    let body = TestGraph::default().input("i", "").input("go", "").input("v", "");
    let body = body.nodes("longer = Concat v x axis=0; sum = ReduceSum longer keepdims=0; more = Less sum limit");
    let draft =
        TestGraph::default().input("x", "1").weight("limit", Tensor::scalar(5f32)).weight("yes", Tensor::scalar(true));
    let graph = general(
        draft.nodes("y sums = Loop _ yes x").subgraph("body", body.outputs("more longer sum")).outputs("y sums"),
    );
    assert_eq!(interpret(&graph, &[vector(&[2.0])]).unwrap(), [vector(&[2.0; 3]), vector(&[4.0, 6.0])]);
    assert_eq!(interpret(&graph, &[vector(&[9.0])]).unwrap(), [vector(&[9.0; 2]), vector(&[18.0])]);
}

#[test]
fn a_symbolic_length_gives_what_unrolling_does() {
    let wave = |shape: &[usize]| Tensor::from_fn(DType::F32, shape, |i| (i as f64 * 1.7).sin()).unwrap();
    let lstm = TestGraph::default().weight("w", wave(&[2, 8, 3])).weight("r", wave(&[2, 8, 2]));
    let body = TestGraph::default().input("sum", "").input("row", "").nodes("next = Add sum row").outputs("next next");
    let scan = TestGraph::default()
        .weight("zero", wave(&[2, 3]))
        .nodes("z y = Scan zero x num_scan_inputs=1 scan_output_axes=[1]");
    for draft in [lstm.nodes("y z = LSTM x w r direction=bidirectional"), scan.subgraph("body", body)] {
        let results =
            |dims: &str| interpret(&general(draft.clone().input("x", dims).outputs("y z")), &[wave(&[4, 2, 3])]);
        assert_eq!(results("length batch 3").unwrap(), results("4 2 3").unwrap());
    }
}
