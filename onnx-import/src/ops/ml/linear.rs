//! Linear models and support vector machines (SVMs).

use ferrule_graph::{DType, LoopBody, ReduceOp, Result, Size, Tensor, Var, limits, shape};

use super::scores::{Transform, class_labels, labelled};
use super::{features, floats, list};
use crate::error::{ensure, invalid};
use crate::lower::Call;
use crate::ops::matmul::squared_distances;
use crate::ops::slicing::positions;
use crate::ops::{Operator, biased, many, one};

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    many("ai.onnx.ml.LinearClassifier", linear_classifier),
    one("ai.onnx.ml.LinearRegressor", |c| {
        let scores = products(c, "coefficients", c.count("targets", Some(1))?)?;
        Transform::of(c)?.apply(biased(scores, floats(c, "intercepts")?)?)?.cast(DType::F32)
    }),
    many("ai.onnx.ml.SVMClassifier", svm_classifier),
    one("ai.onnx.ml.SVMRegressor", svm_regressor),
];

/// An attribute as a matrix of so many rows, in the features' type.
fn matrix<'g>(c: &Call<'_, 'g>, name: &str, rows: usize) -> Result<Var<'g>> {
    let values = list(c, &[name])?;
    ensure!(rows > 0 && values.len() % rows == 0, "the {} {name} are not {rows} rows", values.len());
    c.g.constant(values.reshape([rows, values.len() / rows])?).cast(features(c)?.dtype())
}

/// The dot product of each row of features with each row of that matrix.
fn products<'g>(c: &Call<'_, 'g>, name: &str, rows: usize) -> Result<Var<'g>> {
    features(c)?.matmul(matrix(c, name, rows)?.transpose(0, 1)?)
}

fn linear_classifier<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    c.ignore(&["multi_class"]);
    let labels = class_labels(c)?;
    let count = c.floats("intercepts")?.map(<[f32]>::len).filter(|&count| count > 0).unwrap_or(labels.len());
    let scores = biased(products(c, "coefficients", count)?, floats(c, "intercepts")?)?;
    let transform = Transform::of(c)?;
    if count == 1 && labels.len() == 2 {
        let both = transform.apply_to_binary(scores, transform == Transform::None)?;
        return labelled(labels, scores.squeeze(&[1])?.greater(0)?, both);
    }
    labelled(labels, scores.argmax(1)?, transform.apply(scores)?)
}

/// The kernel function of each row of features with each of so many support vectors.
fn kernel<'g>(c: &Call<'_, 'g>, vectors: usize) -> Result<Var<'g>> {
    let parameters = c.floats("kernel_params")?.unwrap_or_default();
    let [gamma, offset, degree] = [0, 1, 2].map(|index| f64::from(parameters.get(index).copied().unwrap_or(0.0)));
    let scaled = || (products(c, "support_vectors", vectors)? * gamma)? + offset;
    match c.optional_text("kernel_type")?.unwrap_or("LINEAR") {
        "LINEAR" => products(c, "support_vectors", vectors),
        "POLY" => scaled()?.pow(degree),
        "SIGMOID" => scaled()?.tanh(),
        "RBF" => (squared_distances(features(c)?, matrix(c, "support_vectors", vectors)?)? * -gamma)?.exp(),
        other => Err(invalid!("there is no kernel_type {other:?}")),
    }
}

/// The scores of an SVM without support vectors, whose coefficients are those of a linear model.
fn linear_svm<'g>(c: &Call<'_, 'g>, classes: usize) -> Result<Var<'g>> {
    c.ignore(&["kernel_type", "kernel_params", "support_vectors", "prob_a", "prob_b"]);
    biased(products(c, "coefficients", classes)?, floats(c, "rho")?)
}

fn svm_regressor<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let mut scores = match usize::try_from(c.int("n_supports", 0)?) {
        Ok(0) | Err(_) => linear_svm(c, 1)?,
        Ok(vectors) => biased(kernel(c, vectors)?.matmul(matrix(c, "coefficients", vectors)?)?, floats(c, "rho")?)?,
    };
    if c.flag("one_class", false)? {
        scores = scores.greater(0)?.select(c.g.scalar(scores.dtype(), 1)?, -1)?;
    }
    Transform::of(c)?.apply(scores)?.cast(DType::F32)
}

/// One-versus-one: each pair of classes has a score, which is a vote for one of them.
fn svm_classifier<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let labels = class_labels(c)?;
    let classes = labels.len();
    let transform = Transform::of(c)?;
    let counts = c.ints("vectors_per_class")?.unwrap_or_default();
    if counts.iter().all(|&count| count == 0) {
        let scores = linear_svm(c, classes)?;
        return labelled(labels, scores.argmax(1)?, transform.apply(scores)?);
    }
    let is_sound = counts.len() == classes && classes > 1 && counts.iter().all(|count| (0..1 << 31).contains(count));
    ensure!(is_sound, "vectors_per_class does not fit {classes} classes");
    limits::check_table(&[classes, classes].into())?;
    let kernels = kernel(c, counts.iter().sum::<i64>() as usize)?;
    let coefficients = matrix(c, "coefficients", classes - 1)?;
    // What the vectors of each class give against each other class, as `[rows, classes · (classes − 1)]`.
    let mut parts = Vec::new();
    let mut start = 0;
    for &count in counts {
        parts
            .push(kernels.slice(1, start, count, 1)?.matmul(coefficients.slice(1, start, count, 1)?.transpose(0, 1)?)?);
        start += count;
    }
    let parts = c.g.concat(&parts, 1)?;
    let pairs: Vec<(usize, usize)> = (0..classes).flat_map(|i| (i + 1..classes).map(move |j| (i, j))).collect();
    let columns = |column: &dyn Fn(usize, usize) -> usize| {
        parts.gather(1, c.g.constant(Tensor::vector(pairs.iter().map(|&(i, j)| column(i, j) as i64).collect())))
    };
    let sums = (columns(&|i, j| i * (classes - 1) + j - 1)? + columns(&|i, j| j * (classes - 1) + i))?;
    let scores = biased(sums, floats(c, "rho")?)?;
    let winners = pair_matrix(scores.greater(0)?.cast(scores.dtype())?, &pairs, classes)?.sum(&[2])?.argmax(1)?;

    let outputs = match floats(c, "prob_a")?.zip(floats(c, "prob_b")?) {
        Some((slopes, offsets)) => {
            let logits = biased((scores * slopes.cast(scores.dtype()))?, Some(offsets))?;
            let odds = (-logits)?.sigmoid()?.clamp(1e-7, 1.0 - 1e-7)?;
            transform.apply(coupled(pair_matrix(odds, &pairs, classes)?, classes)?)?
        }
        None if classes == 2 => transform.apply_to_binary(scores, false)?,
        None => transform.apply(scores)?,
    };
    labelled(labels, winners, outputs)
}

/// `[rows, classes, classes]` with each pair's `values` above the diagonal, 1 minus them below, and zeros on it.
fn pair_matrix<'g>(values: Var<'g>, pairs: &[(usize, usize)], classes: usize) -> Result<Var<'g>> {
    let mut numbers = vec![0i64; classes * classes];
    for (number, &(i, j)) in (0..).zip(pairs) {
        numbers[i * classes + j] = number;
        numbers[j * classes + i] = number;
    }
    let spread = values.gather(1, values.builder().constant(Tensor::new([classes, classes], numbers)?))?;
    let rows = positions(spread, 1)?;
    let columns = positions(spread, 2)?;
    rows.less(columns)?.select(spread, rows.greater(columns)?.select((1.0 - spread)?, 0))
}

/// The classes' probabilities from those of each against each other, by the second method of Wu, Lin and Weng,
/// *Probability estimates for multi-class classification by pairwise coupling* (2004). It stops where LIBSVM does.
fn coupled(pairwise: Var<'_>, classes: usize) -> Result<Var<'_>> {
    const MAX_SWEEPS: usize = 100;
    let g = pairwise.builder();
    let against = pairwise.transpose(1, 2)?;
    let is_diagonal = positions(pairwise, 1)?.equal(positions(pairwise, 2))?;
    let form = is_diagonal.select((against * against)?.reduce(ReduceOp::Sum, &[2])?, -(against * pairwise)?)?;

    let body = LoopBody::new(g)?;
    let form = body.capture(form)?;
    let old = body.carry(g.full(pairwise.dtype(), shape![pairwise.size(0)?, classes], 1.0 / classes as f64)?)?;
    let mut gradient = (form * old.unsqueeze(1))?.sum(&[2])?;
    let mut value = (old * gradient)?.reduce(ReduceOp::Sum, &[1])?;
    let goes_on = (gradient - value)?.abs()?.reduce(ReduceOp::Max, &[1])?.greater_or_equal(0.005 / classes as f64)?;
    let mut new = old;
    for class in 0..classes as i64 {
        let row = form.i((.., class))?;
        let curvature = row.slice(1, class, 1, 1)?;
        let slope = gradient.slice(1, class, 1, 1)?;
        let step = ((value - slope)? / curvature)?;
        let total = (step + 1)?;
        new = (positions(new, 1)?.equal(class)?.select((new + step)?, new)? / total)?;
        value = ((value + step * ((step * curvature)? + slope * 2))? / (total * total))?;
        gradient = ((gradient + step * row)? / total)?;
    }
    body.continue_if(goes_on.max(&[0, 1])?)?;
    let result = body.update(old, goes_on.select(new, old)?)?;
    Ok(body.finish(Size::from(MAX_SWEEPS))?[result])
}
