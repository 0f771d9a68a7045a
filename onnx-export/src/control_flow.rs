//! Branches and loops, and the choice among the variants of a graph.

use std::collections::HashMap;

use ferrule_graph::{Control, DType, Error, Graph, Guard, Node, Op, Result, Size, Source, Tensor};

use crate::lower::lower;
use crate::proto::{self, Attribute, Dimension, ValueInfo};
use crate::sizes::{Condition, is_deferred};
use crate::types::carrier;
use crate::writer::{Name, Writer};

/// The variants of a source that have the outputs of the first, and agree on the type and the rank of each input.
pub(crate) fn variants(source: &dyn Source) -> Result<Vec<Graph>> {
    let kind = |(name, node): (&str, Node<'_>)| (name.to_owned(), (node.dtype(), node.shape().rank()));
    let mut inputs = HashMap::new();
    let mut variants: Vec<Graph> = Vec::new();
    for graph in source.variants()? {
        let has_outputs = variants.first().is_none_or(|first| first.outputs().map(kind).eq(graph.outputs().map(kind)));
        if has_outputs
            && graph.inputs().map(kind).all(|(name, kind)| inputs.get(&name).is_none_or(|known| *known == kind))
        {
            inputs.extend(graph.inputs().map(kind));
            variants.push(lower(&graph)?);
        }
    }
    if variants.is_empty() { Err(Error::NeedsExample) } else { Ok(variants) }
}

/// A value that is passed to the input of this name.
pub(crate) struct Argument {
    pub(crate) name: String,
    /// Its carrier, unless it is optional.
    pub(crate) value: Name,
    /// Whether it has ONNX's optional type, since only some variants take it.
    pub(crate) is_optional: bool,
}

/// The size of each axis, where it is the same constant in all `shapes`.
pub(crate) fn fixed_sizes(shapes: &[&[Size]]) -> Vec<Option<i64>> {
    let size = |axis: usize| shapes[0][axis].known().filter(|&size| shapes.iter().all(|shape| shape[axis] == size));
    (0..shapes[0].len()).map(size).collect()
}

/// The shape of an output in each variant.
pub(crate) fn output_shapes(variants: &[Graph], position: usize) -> Vec<&[Size]> {
    variants.iter().map(|graph| &output(graph, position).shape()[..]).collect()
}

pub(crate) fn output(graph: &Graph, position: usize) -> Node<'_> {
    graph.outputs().nth(position).expect("the variants have the same outputs").1
}

impl Writer<'_> {
    /// Runs the first of `variants` that holds for `arguments`. If none does, the last one fails.
    pub(crate) fn call(&self, variants: &[Graph], arguments: &[Argument], of_several: bool) -> Result<Vec<Name>> {
        let graph = &variants[0];
        if variants.len() == 1 {
            let mut conditions = self.presence_conditions(graph, arguments);
            let values = self.pass(graph, arguments);
            conditions.extend(self.input_conditions(graph, &values, of_several)?);
            let mut outputs = self.write_graph(graph)?;
            for guard in graph.guards().iter().filter(|guard| is_deferred(graph, guard)) {
                conditions.push(self.guard(guard)?);
            }
            if let Some(first) = outputs.first_mut() {
                *first = self.asserting(&conditions, first, output(graph, 0).shape().rank());
            }
            return Ok(outputs);
        }
        let holds = self.and_then(self.presence_conditions(graph, arguments), &|given| {
            let conditions = given.input_conditions(graph, &given.pass(graph, arguments), true)?;
            // Only the control flow that binds symbols, and what leads to it, is needed to decide.
            let prefix = graph.with_outputs([]);
            given.and_then(conditions, &|fitting| {
                fitting.pass(&prefix, arguments);
                let guards: Vec<&Guard> = prefix.guards().iter().filter(|guard| is_deferred(&prefix, guard)).collect();
                fitting.deferred_guards_hold(&prefix.nodes().collect::<Vec<_>>(), guards)
            })
        })?;
        let then = self.subgraph(variants, Vec::new(), |body| {
            body.pass(graph, arguments);
            body.write_graph(graph)
        })?;
        let otherwise = self.subgraph(variants, Vec::new(), |body| body.call(&variants[1..], arguments, true))?;
        Ok(self.branch(&holds, then, otherwise))
    }

    /// That the optional arguments which `graph` takes are given, and no others.
    fn presence_conditions(&self, graph: &Graph, arguments: &[Argument]) -> Vec<Condition> {
        let condition = |Argument { name, value, .. }: &Argument| {
            let is_given = self.unsqueeze(&self.op("OptionalHasElement", &[value]), [0]);
            if graph.inputs().any(|(own, _)| own == name) {
                (format!("the input {name}"), is_given)
            } else {
                (format!("no input {name}"), self.op("Not", &[&is_given]))
            }
        };
        arguments.iter().filter(|argument| argument.is_optional).map(condition).collect()
    }

    /// [Enters](Self::enter) `graph` with the arguments that it takes, and gives their values.
    fn pass(&self, graph: &Graph, arguments: &[Argument]) -> Vec<Name> {
        let arguments: HashMap<&str, &Argument> =
            arguments.iter().map(|argument| (&*argument.name, argument)).collect();
        let value = |(name, node): (&str, Node<'_>)| match arguments[name] {
            Argument { value, is_optional: false, .. } => value.clone(),
            Argument { value, .. } => {
                self.retype(&self.op("OptionalGetElement", &[value]), node.dtype(), carrier(node.dtype()))
            }
        };
        let values: Vec<Name> = graph.inputs().map(value).collect();
        self.enter(graph, &values);
        values
    }

    /// Whether `conditions` hold and then what `rest` computes, which does not run otherwise.
    fn and_then(&self, conditions: Vec<Condition>, rest: &dyn Fn(&Writer<'_>) -> Result<Name>) -> Result<Name> {
        if conditions.is_empty() {
            return rest(self);
        }
        let holds: Vec<Name> = conditions.into_iter().map(|(_, holds)| holds).collect();
        let body = |compute: &dyn Fn(&Writer<'_>) -> Result<Name>| -> Result<proto::Graph> {
            let body = Writer::new(self.shared);
            body.frame.replace(self.frame.borrow().clone());
            let result = body.op("Identity", &[&compute(&body)?]);
            let sizes = vec![Dimension { value: Some(1), label: None }];
            Ok(body.finish(Vec::new(), vec![ValueInfo::new(&result, self.type_code(DType::Bool), sizes)]))
        };
        let otherwise = body(&|body| Ok(body.initializer(Tensor::vector(vec![false]))))?;
        Ok(self.branch(&self.fold("And", &holds), body(rest)?, otherwise).swap_remove(0))
    }

    /// Writes `nodes` for as long as `guards` are left, and tests each as soon as its symbols have values.
    fn deferred_guards_hold(&self, nodes: &[Node<'_>], mut guards: Vec<&Guard>) -> Result<Name> {
        for (position, &node) in nodes.iter().enumerate() {
            if guards.is_empty() {
                break;
            }
            self.write(node)?;
            let more_results_follow =
                nodes.get(position + 1).is_some_and(|next| matches!(next.op(), Op::TupleElement { .. }));
            if !node.op().is_control_flow() || more_results_follow {
                continue;
            }
            let ready = guards.extract_if(.., |guard| self.knows(&guard.left) && self.knows(&guard.right));
            let conditions = ready.map(|guard| self.guard(guard)).collect::<Result<Vec<_>>>()?;
            if !conditions.is_empty() {
                return self
                    .and_then(conditions, &|rest| rest.deferred_guards_hold(&nodes[position + 1..], guards.clone()));
            }
        }
        Ok(self.initializer(Tensor::vector(vec![true])))
    }

    /// A body with the outputs of `variants`, which `write` gives. It may read all values of the graphs around it.
    fn subgraph(
        &self,
        variants: &[Graph],
        inputs: Vec<ValueInfo>,
        write: impl FnOnce(&Writer<'_>) -> Result<Vec<Name>>,
    ) -> Result<proto::Graph> {
        let body = Writer::new(self.shared);
        let mut outputs = Vec::new();
        for (position, value) in write(&body)?.iter().enumerate() {
            let sizes = fixed_sizes(&output_shapes(variants, position));
            let sizes = sizes.into_iter().map(|value| Dimension { value, label: None }).collect();
            let dtype = carrier(output(&variants[0], position).dtype());
            outputs.push(ValueInfo::new(&body.op("Identity", &[value]), self.type_code(dtype), sizes));
        }
        Ok(body.finish(inputs, outputs))
    }

    fn branch(&self, condition: &str, then: proto::Graph, otherwise: proto::Graph) -> Vec<Name> {
        let results: Vec<Name> = then.outputs.iter().map(|_| self.fresh("result")).collect();
        let bodies = vec![Attribute::of_graph("then_branch", then), Attribute::of_graph("else_branch", otherwise)];
        if !results.is_empty() {
            self.push("If", &[condition], bodies, &results);
        }
        results
    }

    pub(crate) fn control(&self, node: Node<'_>, control: &Control) -> Result<Vec<Name>> {
        let arguments = self.inputs(node)?;
        let body = |position: usize, inputs: Vec<ValueInfo>, arguments: &[Name]| {
            let variants = variants(&*control.bodies()[position])?;
            let argument = |((name, _), value): ((&str, Node<'_>), &Name)| Argument {
                name: name.into(),
                value: value.clone(),
                is_optional: false,
            };
            let arguments: Vec<Argument> = variants[0].inputs().zip(arguments).map(argument).collect();
            self.subgraph(&variants, inputs, |body| body.call(&variants, &arguments, variants.len() > 1))
        };
        let Some(carried) = control.carried() else {
            return Ok(self.branch(
                &arguments[0],
                body(0, Vec::new(), &arguments[1..])?,
                body(1, Vec::new(), &arguments[1..])?,
            ));
        };
        let describe = |input: Node<'_>| {
            let sizes = vec![Dimension::default(); input.shape().rank()];
            ValueInfo::new(&self.fresh("carried"), self.type_code(carrier(input.dtype())), sizes)
        };
        let inputs: Vec<ValueInfo> = node.inputs().take(2 + carried).map(describe).collect();
        let inside: Vec<Name> =
            inputs.iter().map(|input| input.name.clone()).chain(arguments[2 + carried..].to_vec()).collect();
        let body = body(0, inputs, &inside)?;
        let results: Vec<Name> = body.outputs[1..].iter().map(|_| self.fresh("result")).collect();
        if !results.is_empty() {
            let passed: Vec<&str> = arguments[..2 + carried].iter().map(String::as_str).collect();
            self.push("Loop", &passed, vec![Attribute::of_graph("body", body)], &results);
        }
        Ok(results)
    }
}
