use super::*;

fn overridden(draft: TestGraph, shape: &[usize]) -> Result<Tensor> {
    let mut model = draft.model();
    model.override_shape("x", shape).unwrap();
    Ok(interpret(&model.graph(None)?, &[ramp(shape)])?.remove(0))
}

/// Reshapes to each of `targets` in turn.
fn reshaping(declared: &str, targets: &[&[i64]]) -> TestGraph {
    let step = |draft: TestGraph, (i, target): (usize, &&[i64])| {
        draft.ints(&format!("t{i}"), target).nodes(&format!("x{} = Reshape x{i} t{i}", i + 1))
    };
    let first = TestGraph::default().input("x", declared).nodes("x0 = Identity x");
    targets.iter().enumerate().fold(first, step).outputs(&format!("x{}", targets.len()))
}

#[test]
fn a_pixel_shuffle_follows_any_size() {
    let nodes = "a = Reshape x split; b = Transpose a perm=[0,1,4,2,5,3]; y = Reshape b merged";
    for (declared, batch) in [("n 4 3 3", -1), ("1 4 3 3", -1), ("1 4 3 3", 1)] {
        let draft = TestGraph::default().input("x", declared).ints("split", &[batch, 1, 2, 2, 3, 3]);
        let draft = draft.ints("merged", &[batch, 1, 6, 6]).nodes(nodes);
        // Twice the size would fit the constants as a batch of four.
        for shape in [[1, 4, 6, 6], [2, 4, 5, 3], [1, 4, 1, 9]] {
            let shuffle = TestGraph::default().input("x", "n 4 h w").nodes("y = DepthToSpace x blocksize=2 mode=CRD");
            assert_eq!(overridden(draft.clone(), &shape).unwrap(), overridden(shuffle, &shape).unwrap());
        }
    }
}

#[test]
fn reshapes_keep_their_groups_of_axes() {
    let check = |declared: &str, targets: &[&[i64]], shape: &[usize], expected: &[usize]| {
        assert_eq!(**overridden(reshaping(declared, targets), shape).unwrap().shape(), *expected, "{targets:?}");
    };
    check("1 8 1 1", &[&[1, -1]], &[3, 8, 1, 1], &[3, 8]);
    check("1 8 2 2", &[&[-1, 32]], &[3, 8, 2, 2], &[3, 32]);
    check("1 5 12", &[&[1, 5, 3, 4]], &[2, 7, 12], &[2, 7, 3, 4]);
    check("1 5 12", &[&[1, -1, 3, 4]], &[2, 7, 12], &[2, 7, 3, 4]);
    check("1 5 12", &[&[5, 12]], &[2, 7, 12], &[14, 12]);
    check("1 5 12", &[&[5, 12], &[1, 5, 12]], &[2, 7, 12], &[2, 7, 12]);
    check("2 4 4", &[&[2, 16], &[2, 4, 4]], &[2, 3, 5], &[2, 3, 5]);
    check("1 1 5", &[&[1, -1, 5]], &[2, 1, 5], &[2, 1, 5]);
    check("1 4 3 3", &[&[1, 2, -1], &[1, 4, 3, 3]], &[2, 4, 5, 6], &[2, 4, 5, 6]);
    check("5 1 12", &[&[5, 3, 4], &[5, 1, 12]], &[7, 1, 12], &[7, 1, 12]);
}

#[test]
fn what_cannot_follow_names_its_node() {
    let line = || TestGraph::default().input("x", "1 1 20");
    let cases = [
        (reshaping("1 1 20", &[&[1, 4, 5]]), "node \"x1\" (Reshape): cannot follow the shape override"),
        (reshaping("1 1 20", &[&[1, -1, 5]]), "node \"x1\" (Reshape): cannot follow the shape override"),
        (line().ints("a", &[0]).ints("b", &[10]).ints("c", &[2]).nodes("y = Slice x a b c"), "(Slice): cannot follow"),
        (line().ints("last", &[19]).nodes("y = Gather x last axis=2"), "(Gather): cannot follow"),
        (line().ints("sizes", &[1, 1, 30]).nodes("y = Resize x _ _ sizes"), "(Resize): cannot follow"),
        (line().ints("parts", &[10, 10]).nodes("y z = Split x parts axis=2"), "node \"y\" (Split)"),
        (line().weight("w", ramp(&[20])).nodes("y = Add x w"), "node \"y\" (Add)"),
    ];
    for (draft, expected) in cases {
        assert_fails(overridden(draft, &[1, 1, 40]), expected);
    }
}

#[test]
fn other_constants_that_stand_for_a_size_follow_it() {
    let line = || TestGraph::default().input("x", "1 1 20");
    let cases = [
        (line().ints("a", &[1]).ints("b", &[20]).ints("c", &[2]).nodes("y = Slice x a b c"), [1, 1, 29]),
        (line().ints("sizes", &[1, 1, 40]).nodes("y = Resize x _ _ sizes"), [1, 1, 60]),
        (line().ints("shape", &[1, 2, 20]).nodes("y = Expand x shape"), [1, 2, 30]),
        (line().nodes("y = AveragePool x kernel_shape=[20]"), [1, 1, 1]),
    ];
    for (draft, expected) in cases {
        assert_eq!(*overridden(draft, &[1, 1, 30]).unwrap().shape(), expected);
    }
}

#[test]
fn a_class_token_repeats_for_a_larger_batch() {
    let draft = TestGraph::default().input("x", "1 1").weight("token", floats(&[1, 1], &[9.0]));
    let joined = overridden(draft.nodes("y = Concat token x axis=1"), &[2, 1]).unwrap();
    assert_eq!(joined, floats(&[2, 2], &[9.0, 0.0, 9.0, 1.0]));
}

#[test]
fn only_the_axes_that_differ_are_freed() {
    let declared = TestGraph::default().input("x", "n 3 8 8").nodes("y = Relu x").model();
    let mut model = declared.clone();
    model.override_shape("x", &[2, 3, 8, 9]).unwrap();
    assert_eq!(model.signature().inputs[0].to_string(), "f32 [n, 3, 8, ?]");
    assert_fails(run(&declared, &[("x", ramp(&[2, 3, 8, 9]))]), "needs a shape override");
    assert_fails(model.override_shape("z", &[1]), "no such input, only [\"x\"]");
    assert_fails(model.override_shape("x", &[1]), "[1] has 1 axes, but [n, 3, 8, 8] has 4");
}
