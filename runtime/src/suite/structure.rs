//! Sizes, branches and loops that depend on data, which cut a graph into parts and keep values between them.

use std::sync::Arc;

use ferrule_graph::{Builder, DType, Result, Source, Tensor, Var, shape};

use super::Run;

/// A body whose inputs have these types, and either no axis or one of any size.
fn body(
    inputs: &[(DType, bool)],
    outputs: impl for<'g> Fn(&[Var<'g>]) -> Result<Vec<Var<'g>>>,
) -> Result<Arc<dyn Source>> {
    let g = Builder::new();
    let input = |(i, &(dtype, is_vector)): (usize, &(DType, bool))| {
        g.input(&i.to_string(), dtype, if is_vector { shape![g.symbol("n")] } else { shape![] })
    };
    let inputs = inputs.iter().enumerate().map(input).collect::<Result<Vec<_>>>()?;
    for output in outputs(&inputs)? {
        g.output("y", output)?;
    }
    Ok(Arc::new(g.finish()))
}

pub(super) fn structure(run: &mut Run<'_>) {
    for threshold in [0.2, 5.0] {
        run.case(format!("the elements above {threshold}"), |case| {
            let x = case.floats(&[50])?;
            let count = x.greater(threshold)?.cast(DType::I32)?.sum(&[0])?.to_size()?;
            let chosen = x.gather(0, x.argsort(0, true)?.slice(0, 0, &count, 1)?)?;
            case.output(chosen.exp()? + case.g.iota(count)?.cast(DType::F32))
        });
    }
    for condition in [false, true] {
        run.case(format!("a branch on {condition}"), |case| {
            let then = body(&[(DType::F32, true)], |x| Ok(vec![x[0].builder().concat(&[x[0], x[0].tanh()?], 0)?]))?;
            let otherwise = body(&[(DType::F32, true)], |x| Ok(vec![x[0]]))?;
            let argument = (case.floats(&[7])? * 2.0)?;
            let results = case.g.branch(case.feed(Tensor::scalar(condition))?, [then, otherwise], &[argument])?;
            case.output(results[0] - argument.sum(&[0]))
        });
    }
    for limit in [0i64, 3, 100] {
        run.case(format!("a loop of at most {limit} passes"), |case| {
            let inputs = [(DType::I64, false), (DType::Bool, false), (DType::F32, true), (DType::F32, false)];
            let grow = body(&inputs, |x| {
                let total = (x[2].abs()?.sum(&[0])? * x[3])?;
                let pass = x[0].cast(DType::F32)?;
                Ok(vec![total.less(40.0)?, total.builder().concat(&[x[2], total.unsqueeze(0)?], 0)?, (total + pass)?])
            })?;
            let limit = case.feed(Tensor::scalar(limit))?;
            let truth = case.g.scalar(DType::Bool, true)?;
            let results =
                case.g.repeat(limit, truth, grow, &[case.floats(&[4])?], &[case.g.scalar(DType::F32, 0.9)?])?;
            results.into_iter().try_for_each(|result| case.output(result * 2.0))
        });
    }
}
