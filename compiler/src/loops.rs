//! Counted loops: a body in which every output is an input of the next pass, so that a device can run all passes alone.
//!
//! The number of the pass becomes a carried value. Each stacked result becomes a carried buffer with a row for every
//! pass, which the body [updates](crate::schedule::Updates) in place. So does a carried value that the body only appends
//! to, such as a list. Sizes then stay the same from pass to pass, and one plan serves the whole loop.

use ferrule_graph::{Builder, DType, Graph, Node, Result, Size, Type, Value};

/// The body of a loop that never stops early.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CountedBody {
    /// It takes the number of the pass, the loop's carried and captured values, and a buffer for each of `stacked`.
    pub graph: Graph,
    /// For each output, the input that it is in the next pass.
    pub feeds: Vec<usize>,
    /// The type of one row of each buffer, in the symbols of the original body.
    pub stacked: Vec<Type>,
    /// How to get each result of the loop from the outputs of the last pass.
    pub results: Vec<LoopResult>,
}

/// One result of a counted loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoopResult {
    /// The output at this position.
    Output(usize),
    /// The carried value that the loop started with, and then each row of an output.
    Appended {
        /// The position of the output.
        output: usize,
        /// The axis along which they are joined.
        axis: usize,
    },
}

/// What a pass does with a carried value, or that it gives a row of a stacked result.
enum Role {
    Carried,
    Appends(usize),
    Stacked,
}

impl CountedBody {
    /// Rewrites the body of a [loop](Builder::repeat) with so many carried values. `None` if the loop may stop early,
    /// has control flow of its own, or has sizes that change between passes.
    pub fn new(body: &Graph, carried: usize) -> Option<Self> {
        let ports = body.inputs().chain(body.outputs());
        if body.nodes().any(|node| node.op().is_control_flow())
            || ports.into_iter().any(|port| port.1.dtype().is_storage())
        {
            return None;
        }
        let inputs: Vec<Node<'_>> = body.inputs().map(|(_, node)| node).collect();
        let mut outputs: Vec<(String, Value)> =
            body.outputs().map(|(name, node)| (name.into(), node.value())).collect();
        let mut roles = Vec::new();
        for (position, (_, value)) in outputs.iter_mut().skip(1).enumerate() {
            roles.push(if position >= carried {
                Role::Stacked
            } else if body.node(*value).ty() == inputs[2 + position].ty() {
                Role::Carried
            } else {
                let (axis, item) = body.appended_item(position)?;
                *value = item;
                Role::Appends(axis)
            });
        }
        Self::build(&body.with_outputs(outputs), &roles).ok().flatten()
    }

    fn build(body: &Graph, roles: &[Role]) -> Result<Option<Self>> {
        let g = Builder::new();
        let names: Vec<&str> = body.inputs().map(|(name, _)| name).collect();
        let pass = g.input(names[0], DType::I64, [0; 0])?;
        let goes_on = g.scalar(DType::Bool, true)?;
        g.set_origins(body.outputs().last().map_or(&[], |(_, node)| node.origins()));
        g.output("next pass", (pass + 1)?)?;
        let outputs = g.inline(body, "", |name| if name == names[1] { Some(goes_on) } else { None })?;
        if !outputs[0].is_constant() || outputs[0].fix_value()?.scalars().any(|flag| flag.to_i64() == 0) {
            return Ok(None);
        }
        let count: Size = g.symbol("passes");
        let mut counted = Self { graph: Graph::default(), feeds: vec![0], stacked: Vec::new(), results: Vec::new() };
        let originals = body.outputs().map(|(_, node)| node);
        for (position, (role, (&value, original))) in
            roles.iter().zip(outputs.iter().zip(originals).skip(1)).enumerate()
        {
            let output = counted.feeds.len();
            let name = format!("result {position}");
            counted.results.push(match *role {
                Role::Appends(axis) => LoopResult::Appended { output, axis },
                Role::Carried | Role::Stacked => LoopResult::Output(output),
            });
            if matches!(role, Role::Carried) {
                counted.feeds.push(1 + position);
                g.output(&name, value)?;
                continue;
            }
            counted.feeds.push(names.len() - 1 + counted.stacked.len());
            counted.stacked.push(original.ty().clone());
            g.set_origins(original.origins());
            let rows = g.input(&name, value.dtype(), [count.clone()].into_iter().chain(value.shape()))?;
            g.output(&name, rows.scatter(0, pass.reshape([1])?, value.unsqueeze(0)?, None)?)?;
        }
        Ok(Some(Self { graph: g.finish(), ..counted }))
    }
}

#[cfg(test)]
mod tests {
    use ferrule_graph::{Tensor, Var, interpret, shape};

    use super::*;

    /// A body that carries a list, and gives the condition and the new list that `step` makes of its inputs.
    fn body(step: impl for<'g> Fn([Var<'g>; 3]) -> Result<[Var<'g>; 2]>) -> Graph {
        let g = Builder::new();
        let pass = g.input("pass", DType::I64, shape![]).unwrap();
        let condition = g.input("condition", DType::Bool, shape![]).unwrap();
        let list = g.input("list", DType::I64, [g.symbol("len")]).unwrap();
        for (name, value) in ["condition", "list"].into_iter().zip(step([pass, condition, list]).unwrap()) {
            g.output(name, value).unwrap();
        }
        g.finish()
    }

    fn appended<'g>(list: Var<'g>, item: Var<'g>) -> Result<Var<'g>> {
        list.builder().concat(&[list, item.reshape([1])?], 0)
    }

    #[test]
    fn a_list_that_is_only_appended_to_becomes_a_buffer() {
        let squares = body(|[pass, condition, list]| Ok([condition, appended(list, (pass * pass)?)?]));
        let counted = CountedBody::new(&squares, 1).unwrap();
        assert_eq!(counted.feeds, [0, 2]);
        assert_eq!(counted.results, [LoopResult::Appended { output: 1, axis: 0 }]);
        let inputs = [Tensor::scalar(2i64), Tensor::vector(vec![7i64]), Tensor::new([3, 1], vec![0i64, 1, 0]).unwrap()];
        let outputs = interpret(&counted.graph, &inputs).unwrap();
        assert_eq!(outputs, [Tensor::scalar(3i64), Tensor::new([3, 1], vec![0i64, 1, 4]).unwrap()]);
    }

    #[test]
    fn a_loop_that_stops_early_or_reads_its_list_is_not_counted() {
        let bodies = [
            body(|[pass, _, list]| Ok([pass.less(5)?, appended(list, pass)?])),
            body(|[_, condition, list]| Ok([condition, appended(list, list.sum(&[0])?)?])),
            body(|[_, condition, list]| Ok([condition, appended(list, list.builder().size(list.size(0)?)?)?])),
            body(|[pass, condition, list]| {
                let is_short = list.builder().assume_at_most(list.size(0)?, 4);
                Ok([condition, appended(list, if is_short { pass } else { (-pass)? })?])
            }),
        ];
        for body in bodies {
            assert!(CountedBody::new(&body, 1).is_none(), "{body}");
        }
    }
}
