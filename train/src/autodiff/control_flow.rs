//! The VJPs of branches and loops.
//!
//! That of a branch is a branch on the same condition, whose bodies run forwards again and then backwards.
//!
//! That of a loop is backpropagation through time: a loop over the same passes, from the last to the first, that carries
//! the gradients of the carried values. The forward loop is made to stack what that needs: each pass's carried values and
//! the results of its matmuls. The elementwise work between those is done again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ferrule_runtime::graph::{
    Assumptions, BinaryOp, Builder, Control, DType, Error, Graph, Instr, LoopBody, Node, Op, Result, Size, Source,
    Type, Value, Var,
};

use super::backward_loop::BackwardLoop;
use super::terms::Term;
use super::{Contribution, accumulate, differentiate_all, zeros_like};

/// The gradients of some results, by their positions.
type ResultGradients<'g> = BTreeMap<usize, Var<'g>>;

pub(super) fn vjp<'g>(
    node: Var<'g>,
    control: &Control,
    terms: Vec<Term<'g>>,
    needs_grad: &[bool],
) -> Result<Vec<Contribution<'g>>> {
    let mut gradients = ResultGradients::new();
    for term in terms {
        if let Term::Result { index, gradient } = term {
            gradients.insert(index, accumulate(gradients.get(&index).copied(), gradient)?);
        }
    }
    match control.carried() {
        Some(carried) => {
            let body = control.bodies()[0].graph(None)?;
            ForwardLoop { node, body: &body, carried, passes: passes(node, &body, carried)? }
                .vjp(&gradients, needs_grad)
        }
        None => branch(node, control, &gradients, needs_grad),
    }
}

fn branch<'g>(
    node: Var<'g>,
    control: &Control,
    gradients: &ResultGradients<'g>,
    needs_grad: &[bool],
) -> Result<Vec<Contribution<'g>>> {
    let inputs = node.inputs();
    let arguments = &inputs[1..];
    let wanted: Vec<usize> = (0..arguments.len()).filter(|argument| needs_grad[1 + argument]).collect();
    let backward = |forward: &Arc<dyn Source>| -> Result<Arc<dyn Source>> {
        let g = Builder::assuming(Assumptions::Usual);
        let results = g.inline(&forward.graph(None)?, "", |_| None)?;
        let sources: Vec<Var<'_>> = wanted.iter().map(|&argument| g.inputs()[argument]).collect();
        let mut seeds = Vec::new();
        for &index in gradients.keys() {
            let result = results[index];
            let shape =
                result.shape().into_iter().map(|size| if size.known().is_some() { size } else { g.symbol("n") });
            let gradient = g.input(&format!("gradient of result {index}"), result.dtype(), shape)?;
            seeds.push((result, gradient.reshape(result.shape())?));
        }
        for (&source, gradient) in sources.iter().zip(differentiate_all(&seeds, &sources)?) {
            g.output(&format!("gradient of %{}", source.index()), gradient.map_or_else(|| zeros_like(source), Ok)?)?;
        }
        Ok(Arc::new(g.finish()))
    };
    let bodies = [backward(&control.bodies()[0])?, backward(&control.bodies()[1])?];
    let given: Vec<Var<'g>> = arguments.iter().chain(gradients.values()).copied().collect();
    let mut contributions = Vec::new();
    for (&argument, gradient) in wanted.iter().zip(node.builder().branch(inputs[0], bodies, &given)?) {
        contributions.push((arguments[argument], Term::Dense(gradient.reshape(arguments[argument].shape())?)));
    }
    Ok(contributions)
}

/// The number of passes that a loop has run, which is the length of anything that it stacks.
fn passes(node: Var<'_>, body: &Graph, carried: usize) -> Result<Size> {
    match (node.results().get(carried), body.inputs().next()) {
        (Some(stacked), _) => stacked.size(0),
        (None, Some((_, iteration))) => node.also_stack(iteration.value(), &[])?.size(0),
        (None, None) => Err(Error::Invalid("a loop's body takes no iteration number".into())),
    }
}

struct ForwardLoop<'a, 'g> {
    node: Var<'g>,
    body: &'a Graph,
    carried: usize,
    passes: Size,
}

impl<'g> ForwardLoop<'_, 'g> {
    fn vjp(&self, gradients: &ResultGradients<'g>, needs_grad: &[bool]) -> Result<Vec<Contribution<'g>>> {
        let arguments = self.node.inputs();
        let body = LoopBody::new(self.node.builder())?;
        let mut backward = BackwardLoop::new(&body);
        let pass = ((-body.iteration())? + (&self.passes - 1))?;
        backward.countdown = Some((pass, self.passes.clone()));
        let inputs = self.inputs_of(pass, &body, &mut backward, needs_grad)?;
        let outputs = self.outputs_of(pass, &inputs, &body, &mut backward)?;

        let mut contributions = Vec::new();
        let mut seeds = Vec::new();
        // Each carried value that has a gradient, with that gradient after this pass.
        let mut states = Vec::new();
        for (index, &output) in outputs[1..].iter().enumerate().filter(|(_, output)| output.dtype().is_float()) {
            let given = gradients.get(&index).copied();
            if index >= self.carried {
                if let Some(all) = given {
                    seeds.push((output, body.capture(all)?.gather(0, pass)?.reshape(output.shape())?));
                }
                continue;
            }
            let first = arguments[2 + index];
            let Some((axis, _)) = self.body.appended_item(index) else {
                let last = given.map_or_else(|| zeros_like(first), |last| last.reshape(first.shape()))?;
                let gradient = body.carry(last)?;
                seeds.push((output, gradient.reshape(output.shape())?));
                backward.add_source(inputs[2 + index]);
                states.push((index, gradient));
                continue;
            };
            let Some(all) = given else { continue };
            if !backward.has_one_shape(output) {
                return Err(Error::Unsupported("a loop that appends items of differing sizes has no gradient".into()));
            }
            let before = &first.shape()[axis];
            let len = &output.shape()[axis];
            let positions = ((body.builder().iota(len)? + pass * len.clone())? + before.clone())?;
            seeds.push((output, body.capture(all)?.gather(axis as i64, positions)?.reshape(output.shape())?));
            if needs_grad[2 + index] {
                contributions.push((first, Term::Dense(all.slice(axis as i64, 0, before, 1)?.reshape(first.shape())?)));
            }
        }

        let (totals, outcomes) = backward.run(&seeds)?;
        let mut first_gradients = Vec::new();
        for (index, gradient) in states {
            let earlier = totals.0[&inputs[2 + index].index()].map_or_else(|| zeros_like(gradient), Ok)?;
            first_gradients.push((2 + index, body.update(gradient, earlier)?));
        }
        let results = body.finish(&self.passes)?;
        for (argument, result) in first_gradients.into_iter().filter(|&(argument, _)| needs_grad[argument]) {
            contributions.push((arguments[argument], Term::Dense(results[result])));
        }
        for outcome in outcomes {
            contributions.push(outcome.contribution(&results)?);
        }
        Ok(contributions)
    }

    /// What the forward body was given in `pass`. A list that it only appends to is empty, so that its next value is the item.
    fn inputs_of<'b>(
        &self,
        pass: Var<'b>,
        body: &'b LoopBody<'g>,
        backward: &mut BackwardLoop<'b, 'g>,
        needs_grad: &[bool],
    ) -> Result<Vec<Var<'b>>> {
        let g = body.builder();
        let mut inputs = vec![pass, g.scalar(DType::Bool, true)?];
        for (position, (argument, (_, input))) in
            self.node.inputs().into_iter().zip(self.body.inputs()).enumerate().skip(2)
        {
            inputs.push(if position >= 2 + self.carried {
                backward.capture(argument, needs_grad[position])?
            } else if let Some((axis, _)) = self.body.appended_item(position - 2) {
                let mut shape = argument.shape();
                shape[axis] = Size::ZERO;
                g.full(argument.dtype(), shape, 0)?
            } else {
                self.stored(input.value(), argument.ty(), pass, body)?
            });
        }
        Ok(inputs)
    }

    /// The forward body on `inputs`, with its costly values read from the forward loop.
    fn outputs_of<'b>(
        &self,
        pass: Var<'b>,
        inputs: &[Var<'b>],
        body: &'b LoopBody<'g>,
        backward: &mut BackwardLoop<'b, 'g>,
    ) -> Result<Vec<Var<'b>>> {
        let g = body.builder();
        let by_name: HashMap<&str, Var<'b>> =
            self.body.inputs().map(|(name, _)| name).zip(inputs.iter().copied()).collect();
        let costly = costly_values(self.body);
        let outputs = g.inline_replacing(
            self.body,
            "",
            |name| by_name.get(name).copied(),
            |node, copy| {
                if !costly.contains(&node.value()) || copy.is_constant() || !backward.has_one_shape(copy) {
                    return Ok(copy);
                }
                let stored = self.stored(node.value(), copy.ty(), pass, body)?;
                backward.define(stored, copy);
                Ok(stored)
            },
        )?;
        for (index, (input, output)) in inputs[2..].iter().zip(&outputs[1..]).take(self.carried).enumerate() {
            let keeps_shape = || input.shape().iter().zip(output.shape()).all(|(a, b)| g.assume_equal(a, b));
            if self.body.appended_item(index).is_none() && !keeps_shape() {
                let change = format!("{} into {}", input.ty(), output.ty());
                return Err(Error::Unsupported(format!(
                    "a loop that reads a value and turns it from {change} has no gradient"
                )));
            }
        }
        Ok(outputs)
    }

    /// `value` of the forward body in `pass`. The forward loop stacks it only if the backward one turns out to read it.
    fn stored<'b>(&self, value: Value, ty: Type, pass: Var<'b>, body: &'b LoopBody<'g>) -> Result<Var<'b>> {
        let node = self.node;
        let all = Type::new(ty.dtype, [std::slice::from_ref(&self.passes), &ty.shape].concat());
        body.capture_lazily(&all, move || node.also_stack(value, &ty.shape))?.gather(0, pass)
    }
}

/// The values of a body that are worth storing: matmuls and their like. Where all that happens to one is that something is
/// added, it is the sum, since the gradient of a sum needs neither term.
fn costly_values(body: &Graph) -> HashSet<Value> {
    let mut readers: HashMap<Value, Vec<Option<Node<'_>>>> = HashMap::new();
    for node in body.nodes() {
        for input in node.inputs() {
            readers.entry(input.value()).or_default().push(Some(node));
        }
    }
    for (_, output) in body.outputs() {
        readers.entry(output.value()).or_default().push(None);
    }
    let is_costly = |node: &Node<'_>| {
        matches!(
            node.op(),
            Op::MatMul | Op::Conv { .. } | Op::QuantizedMatMul { .. } | Op::Attention { .. } | Op::Formula { .. }
        )
    };
    let mut values = HashSet::new();
    for mut node in body.nodes().filter(is_costly) {
        while let Some(&[Some(reader)]) = readers.get(&node.value()).map(Vec::as_slice)
            && is_sum(reader)
            && reader.ty() == node.ty()
        {
            node = reader;
        }
        values.insert(node.value());
    }
    values
}

fn is_sum(node: Node<'_>) -> bool {
    let Op::Map(program) = node.op() else { return false };
    program
        .instrs()
        .all(|(instr, _)| matches!(instr, Instr::Operand(_) | Instr::Const(_) | Instr::Binary(BinaryOp::Add, ..)))
}
