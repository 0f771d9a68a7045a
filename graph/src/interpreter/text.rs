//! The operations on strings.

use ferrule_tensor_core::limits;

use crate::{DType, Result, Shape, Tensor, Text};

pub(super) fn evaluate(op: &Text, inputs: &[Tensor], dtype: DType, shape: Shape) -> Result<Tensor> {
    let text = |index: usize| inputs[0].string_at(index);
    let other = |index: usize| inputs[1].string_at(index);
    let strings = |make: &dyn Fn(usize) -> String| -> Result<Tensor> {
        let (mut all, _charge) = limits::reserve(shape.elements())?;
        for index in 0..shape.elements() {
            limits::check()?;
            all.push(make(index));
        }
        Ok(Tensor::from_strings(&shape, &all)?)
    };
    Ok(match op {
        Text::Cast => inputs[0].cast(dtype)?,
        Text::Equal => Tensor::from_fn(dtype, &shape, |i| text(i) == other(i))?,
        Text::Join => strings(&|i| [text(i), other(i)].concat())?,
        Text::Lowercase => strings(&|i| text(i).to_lowercase())?,
        Text::Uppercase => strings(&|i| text(i).to_uppercase())?,
        Text::Matches(pattern) => Tensor::from_fn(dtype, &shape, |i| pattern.matches_all_of(text(i)))?,
        Text::Find => Tensor::from_fn(dtype, &shape, |i| find(&inputs[1], text(i)))?,
        Text::Rank => {
            let mut distinct: Vec<&str> = inputs[0].strings()?.collect();
            distinct.sort_unstable();
            distinct.dedup();
            Tensor::from_fn(dtype, &shape, |i| distinct.partition_point(|&other| other < text(i)) as i64)?
        }
        Text::Count(tokenizer) => Tensor::from_fn(dtype, &shape, |i| tokenizer.split(text(i)).len() as i64)?,
        Text::Split(tokenizer) => {
            let width = shape[shape.rank() - 1];
            let (mut all, _charge) = limits::reserve(shape.elements())?;
            for text in inputs[0].strings()? {
                limits::check()?;
                all.extend(tokenizer.split(text).into_iter().chain(std::iter::repeat(other(0))).take(width));
            }
            Tensor::from_strings(&shape, &all)?
        }
    })
}

/// A binary search.
fn find(sorted: &Tensor, wanted: &str) -> i64 {
    let mut range = 0..sorted.len();
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        match sorted.string_at(middle).cmp(wanted) {
            std::cmp::Ordering::Less => range.start = middle + 1,
            std::cmp::Ordering::Greater => range.end = middle,
            std::cmp::Ordering::Equal => return middle as i64,
        }
    }
    -1
}
