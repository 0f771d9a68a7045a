use ferrule_graph::{Error, Op};

use super::*;

fn batch_of_rows() -> TestGraph {
    let draft = TestGraph::default().input("x", "n m").ints("zero", &[0]).ints("one", &[1]).ints("open", &[-1]);
    draft.weight("second", Tensor::scalar(1i64)).nodes("shape = Shape x; m = Gather shape second")
}

#[test]
fn shape_arithmetic_leaves_only_views() {
    let nodes = "half = Div m two; width = Unsqueeze half zero; n = Slice shape zero one; \
                 target = Concat n width open axis=0; r = Reshape x target; \
                 wanted = Concat open open open n axis=0; count = Shape wanted; ones = ConstantOfShape count; \
                 whole = Cast ones to=7; units = Add whole one; marks = Mul units open; is_open = Equal wanted marks; \
                 filled = Where is_open units wanted; column = Unsqueeze r open; y = Expand column filled";
    let graph = batch_of_rows().weight("two", Tensor::scalar(2i64)).nodes(nodes).model().graph(None).unwrap();
    assert!(graph.nodes().all(|node| matches!(node.op(), Op::Input | Op::View(_))), "{graph}");
    for (n, m) in [(1, 2), (3, 10)] {
        assert_eq!(*apply(&graph, ramp(&[n, m])).shape(), [n, m / 2, 2, n]);
    }
}

#[test]
fn sizes_may_pass_through_floats() {
    let nodes = "f = Cast m to=1; q = Div f seven; up = Ceil q; scaled = Mul up factor; whole = Cast scaled to=7; \
                 size = Unsqueeze whole zero; y = ConstantOfShape size";
    let draft = batch_of_rows().weight("seven", Tensor::scalar(7f32)).weight("factor", Tensor::scalar(1.5f32));
    let graph = draft.nodes(nodes).model().graph(None).unwrap();
    for (m, expected) in [(7, 1), (8, 3), (15, 4)] {
        assert_eq!(apply(&graph, ramp(&[1, m])).len(), expected);
    }
}

#[test]
fn tensor_work_can_read_sizes() {
    let draft = batch_of_rows().nodes("all = Concat shape one axis=0; f = Cast all to=1; y = Sqrt f");
    assert_eq!(apply(&draft.model().graph(None).unwrap(), ramp(&[4, 9])), floats(&[3], &[2.0, 3.0, 1.0]));
}

#[test]
fn slices_of_a_symbolic_axis_agree_with_those_of_a_fixed_one() {
    let bounds = [0, 2, 20, i64::MAX, -1, -20, i64::MIN];
    for (start, end) in bounds.into_iter().flat_map(|start| bounds.map(|end| (start, end))) {
        for (step, len) in [(1, 0), (1, 1), (2, 30), (-1, 0), (-1, 5), (-3, 30)] {
            let slice = |size: &str| {
                let draft =
                    TestGraph::default().input("x", size).ints("a", &[start]).ints("b", &[end]).ints("s", &[step]);
                run(&draft.nodes("y = Slice x a b _ s").model(), &[("x", ramp(&[len]))]).unwrap()
            };
            assert_eq!(slice("n"), slice(&len.to_string()), "{start}:{end}:{step} of {len}");
        }
    }
}

#[test]
fn an_end_that_is_never_inside_needs_no_variant() {
    let nodes = "n = Slice shape zero one; end = Add n three; y = Slice table zero end";
    let draft = batch_of_rows().ints("three", &[3]).weight("table", ramp(&[3])).nodes(nodes);
    assert_eq!(apply(&draft.model().graph(None).unwrap(), ramp(&[4, 1])), ramp(&[3]));
}

#[test]
fn a_slice_is_not_taken_to_be_empty() {
    let draft = batch_of_rows().ints("start", &[-3]).ints("end", &[99]).ints("target", &[0, -1]);
    let graph = draft.nodes("tail = Slice x start end zero; y = Reshape tail target").model().graph(None).unwrap();
    assert_eq!(apply(&graph, ramp(&[4, 1])), floats(&[3, 1], &[1.0, 2.0, 3.0]));
}

#[test]
fn a_label_may_get_two_sizes() {
    let model = TestGraph::default().input("a", "n").input("b", "n").nodes("y = Concat a b axis=0").model();
    assert_fails(model.graph(None).unwrap().bind(&[ramp(&[1]), ramp(&[2])]), "must have the shape");
    assert_eq!(run(&model, &[("a", ramp(&[1])), ("b", ramp(&[2]))]).unwrap(), [floats(&[3], &[0.0, 0.0, 1.0])]);
}

#[test]
fn axes_from_an_input_pin_the_variant() {
    let draft = TestGraph::default().input("x", "2 2").typed("axes", DType::I64, "1");
    let model = draft.nodes("y = ReduceSum x axes keepdims=0").model();
    assert!(matches!(model.graph(None).unwrap_err().cause(), Error::NeedsExample));
    let example = |axis: i64| [("x", ramp(&[2, 2])), ("axes", Tensor::vector(vec![axis]))];
    assert_eq!(run(&model, &example(1)).unwrap(), [floats(&[2], &[1.0, 5.0])]);
    let pinned = model.graph(Some(&example(1).map(|(name, x)| (name.to_string(), x)).into())).unwrap();
    assert_fails(pinned.bind(&example(0).map(|(_, x)| x)), "holds only where input \"axes\"");
}

#[test]
fn repeated_squaring_of_sizes_does_not_explode() {
    let squares = (0..40).map(|i| format!("s{} = Mul s{i} s{i}", i + 1)).collect::<Vec<_>>().join(";");
    let draft = batch_of_rows().nodes("s0 = Add shape m").nodes(&squares).outputs("s40");
    assert_eq!(apply(&draft.model().graph(None).unwrap(), ramp(&[1, 0])), Tensor::vector(vec![1i64, 0]));
}
