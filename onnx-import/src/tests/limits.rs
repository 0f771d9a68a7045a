//! Small files that ask for too much. Each meets a limit at once, and the error names it.

use super::functions_and_control::{calling, function};
use super::*;

/// The nodes `v1 = step(v0)` to `y = step(…)`, where `$` in `step` stands for the last value and `#` for its number.
fn chain(count: usize, step: &str) -> String {
    let link = |i: usize| {
        step.replace('$', &format!("v{i}")).replace('#', &i.to_string()).replace("out", &format!("v{}", i + 1))
    };
    (0..count).map(|i| link(i) + ";").collect::<String>() + &format!("y = Identity v{count}")
}

#[test]
fn ranks_and_sizes_are_limited() {
    let cases = [
        (TestGraph::default().input("x", &"1 ".repeat(65)).nodes("y = Neg x"), "the limit is 64 axes"),
        (TestGraph::default().input("x", "1").ints("s", &[1; 65]).nodes("y = Reshape x s"), "the limit is 64 axes"),
        (
            TestGraph::default().input("x", "0 4294967296 65537").nodes("y = Neg x"),
            "the limit is 281474976710656 elements",
        ),
        (
            TestGraph::default().input("x", "1").ints("s", &[1 << 30; 2]).nodes("y = Expand x s"),
            "281474976710656 elements",
        ),
        (TestGraph::default().ints("s", &[1 << 22; 2]).nodes("y = ConstantOfShape s"), "the limit is 4398046511104"),
        (TestGraph::default().ints("n", &[1 << 31]).nodes("y = HannWindow n"), "the limit is 1073741824 elements"),
        (TestGraph::default().input("x", "1").ints("a", &[0; 65537]).nodes("y = Squeeze x a"), "the limit is 65536"),
        (TestGraph::default().input("x", "4000001").nodes("y = SplitToSequence x"), "the limit is 4000000 tensors"),
        (
            TestGraph::default()
                .input("x", "1 1 1 1")
                .nodes("y = MaxPool x kernel_shape=[1,1] pads=[0,0,99999999,99999999]"),
            "the padded shape",
        ),
    ];
    for (draft, expected) in cases {
        assert_fails(draft.model().graph(None), expected);
    }
}

#[test]
fn a_file_is_measured_before_it_is_decoded() {
    // A graph of empty nodes, which take two bytes each.
    let file = |nodes: usize| {
        let mut bytes = vec![0x3a];
        prost::encoding::encode_varint(2 * nodes as u64, &mut bytes);
        [bytes, [0x0a, 0].repeat(nodes)].concat()
    };
    assert_fails(Model::from_bytes(file(32_000_001)), "the limit is 32000000 nodes, names and other parts");
    let budget = ferrule_graph::tensor_core::limits::Budget::new(1 << 20);
    assert_fails(budget.cover(|| Model::from_bytes(file(10_000))), "over the memory budget");
    assert_fails(budget.cover(|| Model::from_bytes(file(100))), "names no opset");
}

#[test]
fn a_size_that_grows_only_in_a_call_is_limited_too() {
    let model =
        TestGraph::default().input("x", "n").nodes("s = Shape x; t = Concat s s s s axis=0; y = Expand x t").model();
    assert_fails(run(&model, &[("x", ramp(&[5000]))]), "the limit is 281474976710656 elements");
}

#[test]
fn functions_are_measured_before_they_are_inlined() {
    let tower = |levels: usize, calls: &str| {
        let level = |i: usize| function(&format!("F{i}"), &calls.replace("F", &format!("local.F{}", i + 1)));
        (0..levels).map(level).chain([function(&format!("F{levels}"), "y = Neg x")]).collect()
    };
    let read = |functions| Model::from_bytes(calling("y = local.F0 x", functions).encode_to_vec());
    assert_fails(read(tower(25, "t = F x; y = F t")), "the limit is 4000000 nodes");
    assert_fails(read(tower(30, "y = F x")), "the limit is 30 levels");
    assert_fails(read(tower(5000, "y = F x")), "the limit is 30 levels");
    assert_fails(read(vec![function("F0", "y = local.F1 x"), function("F1", "y = local.F0 x")]), "recursive");
    assert!(read(tower(29, "y = F x")).unwrap().graph(None).is_ok());
}

#[test]
fn a_product_of_many_sums_is_not_multiplied_out() {
    let dims: String = (0..40).map(|axis| format!("n{axis} ")).collect();
    let pads = [[0; 40], [1; 40]].concat();
    let draft = TestGraph::default().input("x", &dims).ints("p", &pads).nodes("z = Pad x p; y = Size z");
    let graph = draft.model().graph(None).unwrap();
    assert_eq!(apply(&graph, ramp(&[1; 40])), Tensor::scalar(1i64 << 40));
}

#[test]
fn the_expression_of_a_size_is_limited() {
    let draft = TestGraph::default().input("v0", "n").ints("start", &[100]).ints("end", &[200]);
    let grows = chain(60, "s# = Slice $ start end; out = Concat s# $ axis=0");
    assert_fails(draft.clone().nodes(&grows).model().graph(None), "the limit is 65536 symbols and operations");
    // Arithmetic on shapes goes on in tensors instead.
    let casts = format!("v0 = Shape x; {}", chain(60, "b# = Cast $ to=9; i# = Cast b# to=7; out = Sub i# $"));
    let graph = TestGraph::default().input("x", "n").nodes(&casts).model().graph(None).unwrap();
    assert_eq!(apply(&graph, ramp(&[3])), Tensor::vector(vec![3i64]));
}

#[test]
fn a_long_chain_of_crops_meets_no_limit_on_a_small_stack() {
    let import = || {
        let draft = TestGraph::default().input("v0", "n").ints("one", &[1]).ints("far", &[16]).ints("back", &[-16]);
        let crops = "a# = Slice $ one end; b# = Slice a# far end; out = Slice b# zero back";
        let model = draft.ints("zero", &[0]).ints("end", &[i64::MAX]).nodes(&chain(500, crops)).model();
        for (len, left) in [(33 * 500 + 2, &[17.0 * 500.0, 17.0 * 500.0 + 1.0][..]), (40, &[])] {
            assert_eq!(run(&model, &[("v0", ramp(&[len]))]).unwrap(), [floats(&[left.len()], left)]);
        }
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(import).unwrap().join().unwrap();
}

#[test]
fn values_do_not_nest() {
    let joins = chain(10_000, "out = Concat $ axis=0").replace("y = Identity", "y = ConstantOfShape");
    let model = TestGraph::default().typed("v0", DType::I64, "1").nodes(&joins).model();
    assert_eq!(run(&model, &[("v0", Tensor::vector(vec![2i64]))]).unwrap(), [floats(&[2], &[0.0; 2])]);
    let sequences = TestGraph::default().input("v0", "1").nodes(&chain(2, "out = SequenceConstruct $"));
    assert_fails(sequences.model().graph(None), "a sequence of anything but tensors");
}
