//! RNN, GRU and LSTM. The input projection of all time steps is one matmul.

use ferrule_graph::{Algorithm, Cell as FusedCell, DType, Result, Size, Var, shape};

use super::activations::{elu, hard_sigmoid, leaky_relu, softplus, softsign};
use super::control::MAX_SHORT_LOOP;
use super::loops::{Iteration, for_loop};
use super::quantized::{centered_int8, dynamic_quantized_matmul};
use super::sampling::select_index;
use super::{Operator, biased, many};
use crate::error::{ensure, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    many("RNN", |c| layer(c, &RNN)),
    many("GRU", |c| {
        layer(c, &CellKind { gates: 3, activations: &["Sigmoid", "Tanh"], step: gru, only_adds_bias: false, ..RNN })
    }),
    many("LSTM", |c| layer(c, &LSTM)),
    many("com.microsoft.DynamicQuantizeLSTM", |c| layer(c, &CellKind { is_quantized: true, ..LSTM })),
];

const RNN: CellKind =
    CellKind { gates: 1, states: 1, activations: &["Tanh"], step: rnn, only_adds_bias: true, is_quantized: false };
const LSTM: CellKind = CellKind { gates: 4, states: 2, activations: &["Sigmoid", "Tanh", "Tanh"], step: lstm, ..RNN };

struct CellKind {
    gates: usize,
    states: usize,
    /// The defaults, for one direction.
    activations: &'static [&'static str],
    step: CellFn,
    /// Whether the recurrent bias is only added to the input's, which can then be done before the loop.
    only_adds_bias: bool,
    /// Whether the matrices are transposed int8, whose scales and zero points are the inputs from 8 on.
    is_quantized: bool,
}

/// One time step: from the input projection and the states, to the new states. The first is the output.
type CellFn = for<'g> fn(&Cell<'_, 'g>, Var<'g>, &[Var<'g>]) -> Result<Vec<Var<'g>>>;

/// An activation function's name, in lower case, and its two parameters.
type Activation = (String, f64, f64);

/// The weights and functions of one direction.
struct Cell<'a, 'g> {
    hidden: Size,
    /// `[hidden, gates·hidden]`.
    weights: Var<'g>,
    /// For quantised weights.
    scale: Option<Var<'g>>,
    bias: Option<Var<'g>>,
    peepholes: Option<Var<'g>>,
    activations: &'a [Activation],
    clip: Option<f64>,
    /// Whether a GRU's reset gate applies after the matmul.
    linear_before_reset: bool,
    /// Whether an LSTM's forget gate is one minus its input gate.
    couples_gates: bool,
}

impl<'g> Cell<'_, 'g> {
    /// `count` gates from `first` on, along the last axis.
    fn gates(&self, x: Var<'g>, first: usize, count: usize) -> Result<Var<'g>> {
        x.slice(-1, &self.hidden * first, &self.hidden * count, 1)
    }

    /// The recurrent projection of `state` for `count` gates from `first` on.
    fn recurrence(&self, state: Var<'g>, first: usize, count: usize) -> Result<Var<'g>> {
        let bias = self.bias.map(|bias| self.gates(bias, first, count)).transpose()?;
        biased(gate_matmul(state, self.gates(self.weights, first, count)?, self.scale)?, bias)
    }

    fn activate(&self, index: usize, x: Var<'g>) -> Result<Var<'g>> {
        self.function(index, self.clip.map_or(Ok(x), |clip| x.clamp(-clip, clip))?)
    }

    fn function(&self, index: usize, x: Var<'g>) -> Result<Var<'g>> {
        let &(ref name, alpha, beta) = &self.activations[index];
        match name.as_str() {
            "relu" => x.relu(),
            "tanh" => x.tanh(),
            "sigmoid" => x.sigmoid(),
            "affine" => (x * alpha)? + beta,
            "leakyrelu" => leaky_relu(x, alpha),
            "thresholdedrelu" => x.greater(alpha)?.select(x, 0),
            "scaledtanh" => (x * beta)?.tanh()? * alpha,
            "hardsigmoid" => hard_sigmoid(x, alpha, beta),
            "elu" => elu(x, alpha),
            "softsign" => softsign(x),
            "softplus" => softplus(x),
            _ => Err(unsupported!("the activation {name:?}")),
        }
    }
}

fn gate_matmul<'g>(x: Var<'g>, weights: Var<'g>, scale: Option<Var<'g>>) -> Result<Var<'g>> {
    scale.map_or_else(|| x.matmul(weights), |scale| dynamic_quantized_matmul(x, weights, scale))
}

fn rnn<'g>(cell: &Cell<'_, 'g>, input: Var<'g>, states: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
    Ok(vec![cell.activate(0, (input + cell.recurrence(states[0], 0, 1))?)?])
}

/// The gates are update, reset and candidate.
fn gru<'g>(cell: &Cell<'_, 'g>, input: Var<'g>, states: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
    let state = states[0];
    let both = cell.activate(0, (cell.gates(input, 0, 2)? + cell.recurrence(state, 0, 2))?)?;
    let update = cell.gates(both, 0, 1)?;
    let reset = cell.gates(both, 1, 1)?;
    let recalled = if cell.linear_before_reset {
        reset * cell.recurrence(state, 2, 1)
    } else {
        cell.recurrence((reset * state)?, 2, 1)
    };
    let candidate = cell.activate(1, (cell.gates(input, 2, 1)? + recalled)?)?;
    Ok(vec![(((1.0 - update)? * candidate)? + update * state)?])
}

/// The gates are input, output, forget and candidate.
fn lstm<'g>(cell: &Cell<'_, 'g>, input: Var<'g>, states: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
    let all = (input + cell.recurrence(states[0], 0, 4))?;
    let gate = |index: usize, cell_state: Var<'g>| {
        let peephole = cell.peepholes.map(|peepholes| cell.gates(peepholes, index, 1)? * cell_state).transpose()?;
        cell.activate(0, biased(cell.gates(all, index, 1)?, peephole)?)
    };
    let input_gate = gate(0, states[1])?;
    let forget_gate = if cell.couples_gates { 1.0 - input_gate } else { gate(2, states[1]) }?;
    let cell_state = ((forget_gate * states[1])? + input_gate * cell.activate(1, cell.gates(all, 3, 1)?))?;
    Ok(vec![(gate(1, cell_state)? * cell.function(2, cell_state))?, cell_state])
}

/// The functions of all directions. Each takes the next of the listed parameters, if it has any.
fn activations(c: &Call<'_, '_>, kind: &CellKind, directions: usize) -> Result<Vec<Activation>> {
    let names: Vec<String> = match c.texts("activations")? {
        Some(names) => names.iter().map(|name| name.to_lowercase()).collect(),
        None => kind.activations.repeat(directions).iter().map(|name| name.to_lowercase()).collect(),
    };
    ensure!(names.len() >= kind.activations.len() * directions, "{} activations are too few", names.len());
    let mut alphas = c.floats("activation_alpha")?.unwrap_or_default().iter();
    let mut betas = c.floats("activation_beta")?.unwrap_or_default().iter();
    let with_parameters = |name: String| {
        let (alpha, beta) = match name.as_str() {
            "affine" => (Some(1.0), Some(0.0)),
            "scaledtanh" => (Some(1.0), Some(1.0)),
            "hardsigmoid" => (Some(0.2), Some(0.5)),
            "leakyrelu" => (Some(0.01), None),
            "thresholdedrelu" | "elu" => (Some(1.0), None),
            _ => (None, None),
        };
        let alpha = alpha.map_or(0.0, |default| *alphas.next().unwrap_or(&default));
        (name, alpha.into(), beta.map_or(0.0, |default| *betas.next().unwrap_or(&default)).into())
    };
    Ok(names.into_iter().map(with_parameters).collect())
}

fn layer<'g>(c: &Call<'_, 'g>, kind: &CellKind) -> Result<Vec<Var<'g>>> {
    // The weights give the size, and the node's outputs say whether the sequence is wanted.
    c.ignore(&["hidden_size", "output_sequence"]);
    let choices: [(&str, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let directions = c.choice("direction", &choices)?;
    let batch_first = c.flag("layout", false)?;
    let functions = activations(c, kind, directions.len())?;
    let runs = run_directions(c, kind, directions, &functions)?;
    let output = |index: usize| {
        let joined = c.g.stack(&runs.iter().map(|run| run[index]).collect::<Vec<_>>(), -3)?;
        let order: &[usize] = if index == 0 { &[2, 0, 1, 3] } else { &[1, 0, 2] };
        if batch_first { joined.permute(order)? } else { joined }.cast(c.input(0)?.dtype())
    };
    (0..=kind.states).map(output).collect()
}

/// What each step of a direction reads: the projected inputs, the recurrent weights with their scale and bias, the
/// peepholes, and the sequences' lengths.
type Shared<'g> = [Option<Var<'g>>; SHARED];
const SHARED: usize = 6;

/// The first states of a direction, and what its steps read.
fn prepare<'g>(c: &Call<'_, 'g>, kind: &CellKind, direction: usize) -> Result<(Vec<Var<'g>>, Shared<'g>)> {
    let batch_first = c.flag("layout", false)?;
    let x = c.ranked(0, 3)?.widened()?.transpose(0, batch_first.into())?;
    let own = |index: usize, axis: i64| {
        c.optional(index)?.map(|all| select_index(all, axis, direction)?.widened()).transpose()
    };
    let matrix = |index: usize| {
        let stored = select_index(c.ranked(index, 3)?, 0, direction)?;
        if kind.is_quantized {
            centered_int8(stored, own(7 + 2 * index, 0)?)
        } else {
            stored.widened()?.transpose(0, 1)
        }
    };
    let scale = |index: usize| {
        if kind.is_quantized { select_index(c.input(6 + 2 * index)?, 0, direction).map(Some) } else { Ok(None) }
    };
    let recurrent = matrix(2)?;
    let batch = x.size(1)?;
    let hidden = recurrent.size(0)?;
    let width = &hidden * kind.gates;
    let bias = |half: usize| own(3, 0)?.map(|both| both.slice(0, &width * half, &width, 1)).transpose();
    let zeros = c.g.full(x.dtype(), shape![batch, hidden], 0)?;
    let initial = |state: usize| own(5 + state, batch_first.into())?.unwrap_or(zeros).broadcast_to(zeros.shape());
    let states = (0..kind.states).map(initial).collect::<Result<_>>()?;
    let lens = c.optional(4)?.map(|lens| lens.cast(DType::I64)?.unsqueeze(1)).transpose()?;
    let (input_bias, recurrent_bias) = match (bias(0)?, bias(1)?) {
        (Some(first), Some(second)) if kind.only_adds_bias => (Some((first + second)?), None),
        both => both,
    };
    let inputs = biased(gate_matmul(x, matrix(1)?, scale(1)?)?, input_bias)?;
    Ok((states, [Some(inputs), Some(recurrent), scale(2)?, recurrent_bias, own(7, 0)?, lens]))
}

/// For each direction, the outputs of all steps and then the last states. One loop runs both, so that a device can work
/// on them side by side.
fn run_directions<'g>(
    c: &Call<'_, 'g>,
    kind: &CellKind,
    is_reverse: &[bool],
    functions: &[Activation],
) -> Result<Vec<Vec<Var<'g>>>> {
    let mut states = Vec::new();
    let mut shared = Vec::new();
    for direction in 0..is_reverse.len() {
        let (own_states, own_shared) = prepare(c, kind, direction)?;
        states.extend(own_states);
        shared.extend(own_shared);
    }
    let clip = c.optional_float("clip")?;
    let linear_before_reset = c.flag("linear_before_reset", false)?;
    let couples_gates = c.flag("input_forget", false)?;
    let len = c.ranked(0, 3)?.size(c.flag("layout", false)?.into())?;
    let has_usual_functions =
        functions.iter().zip(kind.activations.iter().cycle()).all(|(own, usual)| own.0.eq_ignore_ascii_case(usual));
    let is_usual = has_usual_functions && clip.is_none() && !couples_gates && !kind.is_quantized && !c.has(7);
    let has_units = states[0].size(1)?.known().is_some_and(|hidden| hidden > 0);
    if is_usual && has_units && states[0].dtype() == DType::F32 && len.known().is_none_or(|len| len > MAX_SHORT_LOOP) {
        let cell = match kind.gates {
            1 => FusedCell::Rnn,
            3 if linear_before_reset => FusedCell::GruResetAfter,
            3 => FusedCell::Gru,
            _ => FusedCell::Lstm,
        };
        return fused(cell, is_reverse, &states, &shared);
    }
    let body: Iteration<'_> = &|iteration, states, shared| {
        let mut results = Vec::new();
        let mut outputs = Vec::new();
        for (direction, &reverse) in is_reverse.iter().enumerate() {
            let states = &states[direction * kind.states..][..kind.states];
            let activations = &functions[direction * kind.activations.len()..];
            let [Some(inputs), Some(weights), scale, bias, peepholes, lens] = shared[direction * SHARED..][..SHARED]
            else {
                unreachable!("`prepare` gives these")
            };
            let hidden = weights.size(0)?;
            let cell =
                Cell { hidden, weights, scale, bias, peepholes, activations, clip, linear_before_reset, couples_gates };
            let time = if reverse { ((-iteration)? + (inputs.size(0)? - 1))? } else { iteration };
            let next = (kind.step)(&cell, inputs.gather(0, time)?, states)?;
            // A sequence that has ended keeps its state, and gives zeros.
            let unless_ended = |new, old| lens.map_or(Ok(new), |lens| lens.greater(time)?.select(new, old));
            for (&new, &old) in next.iter().zip(states) {
                results.push(unless_ended(new, old)?);
            }
            outputs.push(unless_ended(next[0], iteration.builder().scalar(inputs.dtype(), 0)?)?);
        }
        Ok([results, outputs].concat())
    };
    let results = for_loop(c, &len, states, &shared, body)?;
    let (states, outputs) = results.split_at(is_reverse.len() * kind.states);
    let mut runs = Vec::new();
    for ((&reverse, &output), states) in is_reverse.iter().zip(outputs).zip(states.chunks(kind.states)) {
        runs.push([&[if reverse { output.flip(0)? } else { output }], states].concat());
    }
    Ok(runs)
}

/// Like [`run_directions`], as one [`Algorithm::Recurrent`].
fn fused<'g>(
    cell: FusedCell,
    is_reverse: &[bool],
    states: &[Var<'g>],
    shared: &[Option<Var<'g>>],
) -> Result<Vec<Vec<Var<'g>>>> {
    let g = states[0].builder();
    let batch = states[0].size(0)?;
    let hidden = states[0].size(1)?;
    let in_order = |direction: usize, steps: Var<'g>| if is_reverse[direction] { steps.flip(0) } else { Ok(steps) };
    let mut layers = Vec::new();
    for (direction, (states, shared)) in states.chunks(cell.states()).zip(shared.chunks(SHARED)).enumerate() {
        let [Some(mut inputs), Some(weights), _, bias, _, lens] = shared[..] else {
            unreachable!("`prepare` gives these")
        };
        let mut last_bias = g.full(DType::F32, [&hidden], 0)?;
        if let Some(bias) = bias {
            let others = &hidden * (cell.gates() - 1);
            inputs = (inputs + g.concat(&[bias.slice(0, 0, &others, 1)?, last_bias], 0))?;
            last_bias = bias.slice(0, others, &hidden, 1)?;
        }
        let time = inputs.size(0)?;
        let is_taken = match lens {
            Some(lens) => g.iota(&time)?.unsqueeze(1)?.less(lens.squeeze(&[1]))?,
            None => g.scalar(DType::Bool, true)?,
        };
        let is_taken = in_order(direction, is_taken.broadcast_to(shape![time, batch])?)?;
        layers.push([in_order(direction, inputs)?, weights, last_bias, g.stack(states, 0)?, is_taken]);
    }
    let stacked = |input: usize| g.stack(&layers.iter().map(|layer| layer[input]).collect::<Vec<_>>(), 0);
    let inputs = (0..5).map(stacked).collect::<Result<Vec<_>>>()?;
    let time = inputs[0].size(1)?;
    let shape = shape![layers.len(), &time + cell.states(), batch, hidden];
    let all = g.algorithm(Algorithm::Recurrent(cell), &inputs, DType::F32, shape)?;
    let mut runs = Vec::new();
    for direction in 0..layers.len() {
        let own = select_index(all, 0, direction)?;
        let mut run = vec![in_order(direction, own.slice(0, 0, &time, 1)?)?];
        for state in 0..cell.states() {
            run.push(select_index(own, 0, &time + state)?);
        }
        runs.push(run);
    }
    Ok(runs)
}
