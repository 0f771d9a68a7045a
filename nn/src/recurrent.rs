//! LSTM and GRU. The input's projection is one matmul for all time steps, and one loop runs both directions.

use ferrule_graph::{Array, DType, LoopBody, Result, Size, Var, shape};

use crate::linear::affine;
use crate::scope::fixed_size;
use crate::{Init, Scope, ensure};

/// The settings of an [`lstm`] or a [`gru`]. By default it has the layers and directions of the stored weights, or else
/// one of each, and starts from zeros.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recurrent<'g> {
    layers: Option<usize>,
    is_bidirectional: bool,
    dropout: f64,
    lengths: Option<Array<'g>>,
    /// The first hidden and cell states.
    states: [Option<Array<'g>>; 2],
}

/// The results of a recurrent layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Recurrence<'g> {
    /// The last layer's hidden state at each step: `[batch, time, directions·features]`.
    pub outputs: Array<'g>,
    /// The last hidden states: `[layers·directions, batch, features]`.
    pub hidden: Array<'g>,
    /// Likewise an LSTM's last cell states. For a GRU they are the hidden ones.
    pub cell: Array<'g>,
}

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Lstm,
    Gru,
}

/// One direction of one layer.
struct Direction<'g> {
    /// The projection of the input: `[time, batch, gates·features]`.
    inputs: Var<'g>,
    weight: Var<'g>,
    /// The recurrent bias, unless it has been added to the inputs.
    bias: Option<Var<'g>>,
    /// An LSTM's projection of its hidden state.
    projection: Option<Var<'g>>,
    states: Vec<Var<'g>>,
}

impl Cell {
    fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }

    /// The next states, given this step's projected input and projected hidden state.
    fn step<'b>(self, input: Array<'b>, recalled: Array<'b>, states: &[Var<'b>]) -> Vec<Array<'b>> {
        if self == Self::Lstm {
            let [input_gate, forget_gate, candidate, output_gate] = (recalled + input).chunk(-1);
            let cell = forget_gate.sigmoid() * states[1] + input_gate.sigmoid() * candidate.tanh();
            return vec![output_gate.sigmoid() * cell.tanh(), cell];
        }
        let [reset_input, update_input, candidate_input] = input.chunk(-1);
        let [reset_recalled, update_recalled, candidate_recalled] = recalled.chunk(-1);
        let reset = (reset_input + reset_recalled).sigmoid();
        let update = (update_input + update_recalled).sigmoid();
        let candidate = (candidate_input + reset * candidate_recalled).tanh();
        vec![candidate + update * (states[0] - candidate)]
    }
}

impl<'g> Recurrent<'g> {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of layers, each of which reads the outputs of the one before.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers: Some(layers), ..self }
    }

    /// Also runs each layer from the last step to the first.
    pub fn bidirectional(self) -> Self {
        Self { is_bidirectional: true, ..self }
    }

    /// The rate of dropout between layers.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// The number of steps of each sequence, as a vector of integers. Beyond them a state stays, and the outputs are 0.
    pub fn lengths(self, lengths: impl Into<Array<'g>>) -> Self {
        Self { lengths: Some(lengths.into()), ..self }
    }

    /// The first hidden states, shaped as [`Recurrence::hidden`] is.
    pub fn hidden(self, hidden: impl Into<Array<'g>>) -> Self {
        Self { states: [Some(hidden.into()), self.states[1]], ..self }
    }

    /// Likewise an LSTM's first cell states.
    pub fn cell(self, cell: impl Into<Array<'g>>) -> Self {
        Self { states: [self.states[0], Some(cell.into())], ..self }
    }

    /// The weights whose names end in `suffix`, for direction number `position` of all layers.
    fn direction(
        &self,
        cell: Cell,
        x: Var<'g>,
        scope: &Scope<'g>,
        suffix: &str,
        position: usize,
    ) -> Result<Direction<'g>> {
        let name = |kind: &str| format!("{kind}_{suffix}");
        let init = Init::for_fan_in(scope.features.unwrap_or(1));
        let has_bias = scope.wants_bias(&name("bias_ih"), &name("weight_ih"), true);
        let rows = scope.features.map(|features| features * cell.gates());
        let input_weight = scope.find(&name("weight_ih"), &[rows, Some(fixed_size(x, -1)?)], init)?;
        let features = fixed_size(input_weight, 0)? / cell.gates();
        let rows = Some(features * cell.gates());
        let is_projected = cell == Cell::Lstm && scope.has(&name("weight_hr"));
        let projection =
            if is_projected { Some(scope.find(&name("weight_hr"), &[None, Some(features)], init)?) } else { None };
        let hidden_features = projection.map_or(Ok(features), |projection| fixed_size(projection, 0))?;
        let weight = scope.find(&name("weight_hh"), &[rows, Some(hidden_features)], init)?;
        let mut input_bias = None;
        let mut bias = None;
        if has_bias {
            let own = scope.find(&name("bias_ih"), &[rows], init)?;
            let recurrent = scope.find(&name("bias_hh"), &[rows], init)?;
            (input_bias, bias) =
                if cell == Cell::Lstm { (Some((own + recurrent)?), None) } else { (Some(own), Some(recurrent)) };
        }
        let mut states = Vec::new();
        let widths = if cell == Cell::Lstm { &[hidden_features, features][..] } else { &[features] };
        for (given, width) in self.states.iter().zip(widths) {
            let first = given.map_or_else(|| x.builder().scalar(x.dtype(), 0), |all| all.i(position).var())?;
            states.push(first.broadcast_to(shape![x.size(1)?, width])?);
        }
        Ok(Direction { inputs: affine(x, input_weight, input_bias)?, weight, bias, projection, states })
    }

    /// For each direction, its last states and then its outputs.
    fn run(&self, cell: Cell, directions: &[Direction<'g>], steps: Size) -> Result<Vec<Vec<Var<'g>>>> {
        let body = LoopBody::new(directions[0].inputs.builder())?;
        let lengths =
            self.lengths.map(|lengths| body.capture(lengths.cast(DType::I64).unsqueeze(1).var()?)).transpose()?;
        for (is_reverse, direction) in [false, true].into_iter().zip(directions) {
            let captured = |value: Option<Var<'g>>| value.map(|value| body.capture(value)).transpose();
            let time = if is_reverse { ((-body.iteration())? + (&steps - 1))? } else { body.iteration() };
            let states = direction.states.iter().map(|&first| body.carry(first)).collect::<Result<Vec<_>>>()?;
            let recalled = affine(states[0], body.capture(direction.weight)?, captured(direction.bias)?)?;
            let mut next =
                cell.step(body.capture(direction.inputs)?.array().gather(0, time), recalled.array(), &states);
            if let Some(projection) = captured(direction.projection)? {
                next[0] = next[0].then(|hidden| affine(hidden, projection, None));
            }
            let is_running = lengths.map(|lengths| lengths.array().greater(time));
            for (&state, &next) in states.iter().zip(&next) {
                body.update(state, is_running.map_or(next, |is_running| is_running.select(next, state)).var()?)?;
            }
            body.stack(is_running.map_or(next[0], |is_running| is_running.select(next[0], 0)).var()?)?;
        }
        Ok(body.finish(steps)?.chunks(directions[0].states.len() + 1).map(<[_]>::to_vec).collect())
    }

    /// The outputs, and the last hidden and cell states.
    fn apply(&self, cell: Cell, x: Var<'g>, scope: &Scope<'g>) -> Result<[Var<'g>; 3]> {
        ensure!(x.rank() == 3, "{} is not a batch, time steps and features", x.shape());
        let g = scope.builder();
        let stored_layers = (0..).take_while(|layer| scope.has(&format!("weight_ih_l{layer}"))).count();
        let layers = self.layers.unwrap_or(stored_layers.max(1));
        ensure!(layers >= stored_layers.max(1), "it cannot have {layers} layers with weights for {stored_layers}");
        let is_bidirectional = self.is_bidirectional || scope.has("weight_ih_l0_reverse");
        let suffixes: &[&str] = if is_bidirectional { &["", "_reverse"] } else { &[""] };
        for given in self.states.iter().flatten() {
            let count = layers * suffixes.len();
            ensure!(given.size(0)? == count as i64, "{count} first states are needed, not {}", given.shape()?);
        }

        let mut sequence = x.transpose(0, 1)?;
        let mut hidden = Vec::new();
        let mut cells = Vec::new();
        for layer in 0..layers {
            if layer > 0 {
                // Replicas draw one mask between them if the batch comes first.
                sequence = scope.context().dropout(sequence.transpose(0, 1)?, self.dropout)?.transpose(0, 1)?;
            }
            let mut directions = Vec::new();
            for suffix in suffixes {
                let position = hidden.len() + directions.len();
                directions.push(self.direction(cell, sequence, scope, &format!("l{layer}{suffix}"), position)?);
            }
            let mut outputs = Vec::new();
            for (is_reverse, results) in [false, true].into_iter().zip(self.run(cell, &directions, x.size(1)?)?) {
                let states = results.len() - 1;
                hidden.push(results[0]);
                cells.push(results[states - 1]);
                outputs.push(if is_reverse { results[states].flip(0)? } else { results[states] });
            }
            sequence = g.concat(&outputs, -1)?;
        }
        Ok([sequence.transpose(0, 1)?, g.stack(&hidden, 0)?, g.stack(&cells, 0)?])
    }

    fn layer(&self, cell: Cell, x: Array<'g>, scope: &Scope<'g>) -> Recurrence<'g> {
        let mut states = None;
        let outputs = scope.layer(if cell == Cell::Lstm { "LSTM" } else { "GRU" }, || {
            let [outputs, hidden, cell] = self.apply(cell, x.var()?, scope)?;
            states = Some([hidden.array(), cell.array()]);
            Ok(outputs)
        });
        // After an error, all three hold it.
        let [hidden, cell] = states.unwrap_or([outputs; 2]);
        Recurrence { outputs, hidden, cell }
    }
}

/// A long short-term memory over `[batch, time, features]`, as PyTorch's `LSTM` with `batch_first`.
pub fn lstm<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, recurrent: &Recurrent<'g>) -> Recurrence<'g> {
    recurrent.layer(Cell::Lstm, x.into(), &scope)
}

/// A gated recurrent unit over `[batch, time, features]`, as PyTorch's `GRU` with `batch_first`.
pub fn gru<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, recurrent: &Recurrent<'g>) -> Recurrence<'g> {
    recurrent.layer(Cell::Gru, x.into(), &scope)
}
