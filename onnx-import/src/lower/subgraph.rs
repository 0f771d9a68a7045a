//! Subgraphs as sources of their own, for the branches and loops whose course is decided in each call.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use ferrule_graph::{Builder, DType, Dim, Example, Graph, Port, Result, Signature, Size, Source, Tensor, Var};

use super::scope::{Scope, Surroundings};
use super::{Call, Context, FreedAxes, Overrides, Sizes, Value, inputs};
use crate::error::ensure;
use crate::file::Body;

/// How deep these may nest. Each level lowers its body a few times, so deeper ones are inlined.
const DEEPEST: usize = 4;

/// How a graph's inputs and outputs become those of the subgraph.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Branch,
    /// A loop that may be told to ignore the condition that its body gives.
    Loop {
        is_conditional: bool,
    },
    /// The body knows of no pass or condition, and gets a row of each of this many inputs after its state.
    Scan {
        sequences: usize,
    },
}

/// A value from the graphs around a subgraph.
#[derive(Clone)]
enum Captured {
    /// Held inside, so that a backend can pack it.
    Constant(Tensor),
    /// The next input.
    Tensor,
    /// With their symbolic elements as the later sizes of the next input, which is empty.
    Sizes(Sizes),
    Nothing,
}

struct Subgraph {
    body: Arc<Body>,
    role: Role,
    surroundings: Surroundings,
    captured: Vec<(String, Captured)>,
    ports: Vec<Port>,
    general: OnceLock<Graph>,
}

impl Source for Subgraph {
    fn signature(&self) -> Signature {
        let count = self.general.get().map_or(0, |graph| graph.outputs().len());
        Signature::new(self.ports.clone(), (0..count).map(|index| Port::new(index.to_string(), None, None)).collect())
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        match (example, self.general.get()) {
            (None, Some(general)) => Ok(general.clone()),
            (None, None) => self.lower(None).map(|graph| self.general.get_or_init(|| graph).clone()),
            (Some(_), _) => self.lower(example),
        }
    }
}

impl Subgraph {
    fn lower(&self, example: Option<&Example>) -> Result<Graph> {
        let g = example.map_or_else(Builder::new, Builder::for_example);
        let overrides = Overrides::new(&g, &self.body, &FreedAxes::new());
        let declared = inputs::declare(&g, &self.body, &self.ports, &overrides, example)?;
        let mut inputs = declared.iter().flatten().map(|input| input.var(&g)).collect::<Result<Vec<_>>>()?;
        let context = Context::new(&g, &self.surroundings.document, overrides, example, self.surroundings.nesting + 1);
        let mut scope = Scope::detached(&context, &self.body, &self.surroundings);
        for (name, captured) in self.captured.iter().rev() {
            scope.define(name, captured.value(&g, &mut inputs)?);
        }
        let mut outputs = scope.run(self.arguments(inputs)?.into_iter().map(|var| Some(var.into())).collect())?;
        let always = g.scalar(DType::Bool, true)?.into();
        match (self.role, outputs.first_mut()) {
            (Role::Scan { .. }, _) => outputs.insert(0, always),
            (Role::Loop { is_conditional: false }, Some(condition)) => *condition = always,
            _ => {}
        }
        outputs.iter().enumerate().try_for_each(|(index, output)| g.output(&index.to_string(), output.var(&g)?))?;
        Ok(g.finish())
    }

    fn arguments<'g>(&self, inputs: Vec<Var<'g>>) -> Result<Vec<Var<'g>>> {
        let Role::Scan { sequences } = self.role else { return Ok(inputs) };
        let (state, sequences) = inputs[2..].split_at(inputs.len() - 2 - sequences);
        state.iter().copied().map(Ok).chain(sequences.iter().map(|sequence| sequence.gather(0, inputs[0]))).collect()
    }
}

impl Captured {
    /// Adds to `arguments` what must be handed over in each call.
    fn new<'g>(g: &'g Builder, value: &Value<'g>, arguments: &mut Vec<Var<'g>>) -> Result<Self> {
        let is_a_shape = |sizes: &Sizes| sizes.symbolic().all(|size| *size.bounds().start() >= 0);
        match value {
            Value::Nothing => return Ok(Self::Nothing),
            Value::Sizes(sizes) if is_a_shape(sizes) => {
                arguments.push(g.full(DType::Bool, [&Size::ZERO].into_iter().chain(sizes.symbolic()), false)?);
                return Ok(Self::Sizes(Sizes::clone(sizes)));
            }
            _ => {}
        }
        let var = value.var(g)?;
        if var.is_constant() {
            return var.fix_value().map(Self::Constant);
        }
        arguments.push(var);
        Ok(Self::Tensor)
    }

    /// Takes what it needs off the end of `inputs`.
    fn value<'g>(&self, g: &'g Builder, inputs: &mut Vec<Var<'g>>) -> Result<Value<'g>> {
        match self {
            Self::Nothing => Ok(Value::Nothing),
            Self::Constant(tensor) => Ok(g.constant(tensor.clone()).into()),
            Self::Tensor => Ok(inputs.remove(inputs.len() - 1).into()),
            Self::Sizes(outer) => {
                let (mut sizes, carrier) = (outer.clone(), inputs.remove(inputs.len() - 1).shape());
                let symbolic = sizes.elements.iter_mut().filter(|size| size.known().is_none());
                symbolic.zip(&carrier[1..]).for_each(|(size, inner)| *size = inner.clone());
                sizes.into_value(g)
            }
        }
    }
}

/// A port for each argument. Equal sizes get one label, and so stay equal inside.
fn ports(arguments: &[Var<'_>]) -> Vec<Port> {
    let dim = |size: Size| size.known().map_or_else(|| Dim::Free(size.to_string()), |size| Dim::Fixed(size as usize));
    let port = |(index, var): (usize, &Var<'_>)| {
        Port::new(index.to_string(), Some(var.dtype()), Some(var.shape().into_iter().map(dim).collect()))
    };
    arguments.iter().enumerate().map(port).collect()
}

/// Each of these fails if the bodies cannot be graphs of their own, and the node can then still be inlined.
impl<'g> Call<'_, 'g> {
    pub(crate) fn branch(&self, condition: Var<'g>, bodies: [&Arc<Body>; 2]) -> Result<Vec<Var<'g>>> {
        let mut arguments = Vec::new();
        let captured = self.capture(&bodies, &mut arguments)?;
        let source = |body| Arc::new(self.subgraph(body, Role::Branch, &captured, ports(&arguments))) as _;
        self.g.branch(condition, bodies.map(source), &arguments)
    }

    /// `arguments` are the limit and the condition, both without axes, then the `carried` values, then those scanned.
    pub(crate) fn repeat(
        &self,
        body: &Arc<Body>,
        role: Role,
        mut arguments: Vec<Var<'g>>,
        carried: usize,
    ) -> Result<Vec<Var<'g>>> {
        let captured = self.capture(&[body], &mut arguments)?;
        let mut ports = ports(&arguments);
        let mut source = self.subgraph(body, role, &captured, ports.clone());
        while free_what_changes(&mut ports[2..2 + carried], &source.graph(None)?) {
            source = self.subgraph(body, role, &captured, ports.clone());
        }
        let (carried, rest) = arguments[2..].split_at(carried);
        self.g.repeat(arguments[0], arguments[1], Arc::new(source), carried, rest)
    }

    fn capture(&self, bodies: &[&Arc<Body>], arguments: &mut Vec<Var<'g>>) -> Result<Vec<(String, Captured)>> {
        // The constants of a body that is lowered apart could not follow an override.
        ensure!(self.scope.context.nesting < DEEPEST && self.overrides().is_empty(), "the body must be inlined");
        let mut captured = Vec::new();
        for name in bodies.iter().flat_map(|body| &body.captures).collect::<BTreeSet<_>>() {
            if let Some(value) = self.scope.find(name)? {
                captured.push((name.clone(), Captured::new(self.g, &value, arguments)?));
            }
        }
        Ok(captured)
    }

    fn subgraph(&self, body: &Arc<Body>, role: Role, captured: &[(String, Captured)], ports: Vec<Port>) -> Subgraph {
        let surroundings = self.scope.surroundings();
        Subgraph { body: body.clone(), role, surroundings, captured: captured.into(), ports, general: OnceLock::new() }
    }
}

/// Frees each size of a carried value that a pass of `body` does not hand on as it is, and says if there was one.
fn free_what_changes(carried: &mut [Port], body: &Graph) -> bool {
    let mut has_freed = false;
    for (port, ((_, before), (_, after))) in carried.iter_mut().zip(body.inputs().skip(2).zip(body.outputs().skip(1))) {
        let sizes = before.shape().iter().zip(after.shape());
        for (dim, (before, after)) in port.shape.iter_mut().flat_map(|shape| shape.iter_mut()).zip(sizes) {
            if before != after {
                has_freed |= std::mem::replace(dim, Dim::Free(String::new())) != Dim::Free(String::new());
            }
        }
    }
    has_freed
}
