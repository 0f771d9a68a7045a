//! Einstein summation, as matmuls of the operands from left to right.

use crate::error::ensure;
use crate::{Builder, Error, ReduceOp, Result, Size, Var};

/// A letter's code, or for an axis under an ellipsis, its negative distance from the ellipsis' end.
type Label = i64;

/// A tensor with a label for each axis.
struct Labelled<'g> {
    var: Var<'g>,
    labels: Vec<Label>,
}

impl Builder {
    /// Multiplies and sums as NumPy's `einsum` does for an equation such as `bij,bjk->bik` or `...ii`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([2, 2], vec![1, 2, 3, 4])?);
    /// assert_eq!(g.einsum("ij,kj->ik", &[x, x])?.fix_value()?.to_vec::<i32>()?, [5, 11, 11, 25]);
    /// assert_eq!(g.einsum("ii", &[x])?.fix_value()?, Tensor::scalar(5));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn einsum<'g>(&'g self, equation: &str, operands: &[Var<'g>]) -> Result<Var<'g>> {
        let compact: String = equation.split_whitespace().collect();
        let (left, right) = compact.split_once("->").map_or((&compact[..], None), |(left, right)| (left, Some(right)));
        let texts: Vec<&str> = left.split(',').collect();
        ensure!(texts.len() == operands.len(), "{equation:?} does not have {} operands", operands.len());
        // F16 and BF16 are rounded only at the end. A single operand is at most summed, which accumulates in F32
        // anyway.
        let is_one_step = operands.len() == 1;
        let term = |(text, var): (&&str, &Var<'g>)| {
            let labels = labels(text, var.rank().saturating_sub(text.replace("...", "").len()))?;
            ensure!(labels.len() == var.rank(), "{text:?} does not fit {}", var.display_shape());
            Ok(Labelled { var: if is_one_step { *var } else { var.widened()? }, labels })
        };
        let mut terms = texts.iter().zip(operands).map(term).collect::<Result<Vec<_>>>()?;
        let output = output_labels(right, &terms)?;

        terms.reverse();
        let mut result = None::<Labelled<'g>>;
        while let Some(term) = terms.pop() {
            let later: Vec<Label> = terms.iter().flat_map(|term| &term.labels).chain(&output).copied().collect();
            let term = term.diagonals()?;
            result = Some(if let Some(earlier) = result { earlier.contract(term, &later)? } else { term });
        }
        let result = result.ok_or_else(|| Error::Invalid("an einsum needs an operand".into()))?;
        result.sum_all_except(&output)?.arranged(&output)?.cast(operands[0].dtype())
    }
}

fn labels(text: &str, hidden: usize) -> Result<Vec<Label>> {
    let (front, back, hidden) = text.split_once("...").map_or((text, "", 0), |(front, back)| (front, back, hidden));
    ensure!(front.chars().chain(back.chars()).all(|c| c.is_ascii_alphabetic()), "{text:?} is no term of an einsum");
    Ok(front.bytes().map(Label::from).chain(-(hidden as i64)..0).chain(back.bytes().map(Label::from)).collect())
}

/// The result's labels. In implicit mode they are the ellipsis, then the letters that occur once, in alphabetical
/// order.
fn output_labels(text: Option<&str>, terms: &[Labelled<'_>]) -> Result<Vec<Label>> {
    let mut all: Vec<Label> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let Some(text) = text else {
        return Ok(all.chunk_by(|a, b| a == b).filter(|run| run.len() == 1 || run[0] < 0).map(|run| run[0]).collect());
    };
    let output = labels(text, all.first().map_or(0, |least| (-least).max(0) as usize))?;
    let is_sound = |(i, label): (usize, &Label)| all.contains(label) && !output[..i].contains(label);
    ensure!(output.iter().enumerate().all(is_sound), "the result {text:?} has a letter twice, or one of its own");
    Ok(output)
}

impl<'g> Labelled<'g> {
    fn axis(&self, label: Label) -> usize {
        self.labels.iter().take_while(|own| **own != label).count()
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Size> {
        labels.iter().map(|&label| self.var.shape()[self.axis(label)].clone()).collect()
    }

    fn arranged(&self, labels: &[Label]) -> Result<Var<'g>> {
        self.var.permute(&labels.iter().map(|&label| self.axis(label)).collect::<Vec<_>>())
    }

    /// The term in which no label repeats.
    fn diagonals(self) -> Result<Self> {
        let Some(second) = (0..self.labels.len()).find(|&i| self.axis(self.labels[i]) < i) else { return Ok(self) };
        let first = self.axis(self.labels[second]);
        let shape = self.var.shape();
        ensure!(
            self.var.builder.assume_equal(&shape[first], &shape[second]),
            "{} is not square",
            self.var.display_shape()
        );
        let others: Vec<usize> = (0..shape.rank()).filter(|&axis| axis != first && axis != second).collect();
        let size = &shape[first];
        let last = self.var.permute(&[&others[..], &[first, second]].concat())?;
        let flat = last.reshape(others.iter().map(|&axis| shape[axis].clone()).chain([size * size]))?;
        let var = flat.gather(-1, (self.var.builder.iota(size)? * (size + 1))?)?;
        Self { var, labels: others.iter().chain([&first]).map(|&axis| self.labels[axis]).collect() }.diagonals()
    }

    fn sum_all_except(self, kept: &[Label]) -> Result<Self> {
        let (labels, gone): (Vec<Label>, Vec<Label>) = self.labels.iter().partition(|label| kept.contains(label));
        let axes: Vec<i64> = gone.iter().map(|&label| self.axis(label) as i64).collect();
        Ok(Self { var: self.var.sum(&axes)?, labels })
    }

    /// Contracts two operands over the labels that are not needed `later`.
    fn contract(self, other: Self, later: &[Label]) -> Result<Self> {
        let a = self.sum_all_except(&[later, &other.labels].concat())?;
        let b = other.sum_all_except(&[later, &a.labels].concat())?;
        let (shared, rows): (Vec<Label>, Vec<Label>) = a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| later.contains(label));
        let columns: Vec<Label> = b.labels.iter().copied().filter(|label| !shared.contains(label)).collect();

        let g = a.var.builder;
        let inner_sizes = g.broadcast_shapes(&[a.sizes(&inner).into(), b.sizes(&inner).into()])?;
        let matrices = |term: &Self, outer: &[Label]| {
            let batch_sizes = term.sizes(&batch);
            let outer_sizes = term.sizes(outer);
            let var = term.arranged(&[&batch, outer, &inner].concat())?;
            let flat = [&batch_sizes[..], &[Size::product(&outer_sizes), Size::product(&inner_sizes)]].concat();
            var.broadcast_to([&batch_sizes, &outer_sizes, &inner_sizes[..]].concat())?.reshape(flat)
        };
        let left = matrices(&a, &rows)?;
        let right = matrices(&b, &columns)?.transpose(-1, -2)?;
        let product = if inner.is_empty() {
            (left * right)?
        } else if rows.is_empty() && columns.is_empty() {
            (left * right.transpose(-1, -2))?.reduce(ReduceOp::Sum, &[-1])?
        } else {
            left.matmul(right)?
        };
        let shape = [&product.shape()[..batch.len()], &a.sizes(&rows), &b.sizes(&columns)].concat();
        Ok(Self { var: product.reshape(shape)?, labels: [batch, rows, columns].concat() })
    }
}
