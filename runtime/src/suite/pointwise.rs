//! Maps: every scalar function on every type at its edges, and broadcasting.

use ferrule_graph::{BinaryOp, DType, Result, Scalar, Tensor, UnaryOp};

use super::Run;

/// Zeros, extremes, halves that round either way, and values at which `exp` overflows or cancels.
fn edge_values(dtype: DType) -> Result<Tensor> {
    let floats =
        [0.0, 1e-4, 0.01, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5, 3.0, 4.25, 9.0, 20.0, 80.0, 200.0, f64::INFINITY];
    let integers = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, 255, 40_000, (1 << 31) + 5, (1 << 53) + 1];
    let mut values: Vec<Scalar> = match dtype {
        DType::Bool => vec![],
        _ if dtype.is_float() => floats.iter().flat_map(|&x| [x, -x]).chain([f64::NAN]).map(Scalar::Float).collect(),
        _ => integers.iter().flat_map(|&n: &i64| [n, -n]).map(Scalar::Int).collect(),
    };
    values.extend([Scalar::lowest(dtype), Scalar::highest(dtype)]);
    Ok(Tensor::from_fn(dtype, [values.len()], |i| values[i])?)
}

pub(super) fn unary(run: &mut Run<'_>) {
    use UnaryOp::*;
    let ops = [
        Neg, Abs, Not, IsNan, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Atan, Tanh, Erf, Sigmoid,
        Gelu, GeluTanh,
    ];
    for op in ops {
        // Half-precision maps compute in F32, so a few functions show that they are loaded and stored well.
        let is_tested =
            |dtype: &&DType| op.result(**dtype).is_some() && (!dtype.is_half() || matches!(op, Neg | IsNan | Tanh));
        for &dtype in DType::ARITHMETIC.iter().filter(is_tested) {
            run.case(format!("{op:?} of {dtype}"), |case| {
                case.judge_each_element(if matches!(op, Sin | Cos | Gelu | GeluTanh) { 0.1 } else { 0.0 });
                let spread = if dtype.is_float() { Some((case.input(dtype, &[500])? * 6.0)?) } else { None };
                let values: Vec<_> = [case.feed(edge_values(dtype)?)?].into_iter().chain(spread).collect();
                case.output(case.g.concat(&values, 0)?.unary(op))
            });
        }
    }
}

pub(super) fn binary(run: &mut Run<'_>) {
    use BinaryOp::*;
    let ops = [Add, Sub, Mul, Div, Rem, Pow, Min, Max, Equal, Less, LessOrEqual, And, Or, Xor, ShiftLeft, ShiftRight];
    for op in ops {
        let is_tested =
            |dtype: &&DType| op.result(**dtype).is_some() && (!dtype.is_half() || matches!(op, Add | Max | Less));
        for &dtype in DType::ARITHMETIC.iter().filter(is_tested) {
            run.case(format!("{op:?} of {dtype}"), |case| {
                case.judge_each_element(0.0);
                let a = case.feed(edge_values(dtype)?)?;
                let mut b = case.feed(edge_values(dtype)?)?;
                if matches!(op, Div | Rem) && dtype.is_integer() {
                    b = (!b.equal(0)?)?.select(b, 1)?;
                }
                case.output(a.unsqueeze(1)?.binary(op, b))
            });
        }
    }
    for &dtype in DType::ARITHMETIC {
        run.case(format!("Select of {dtype}"), |case| {
            let a = case.input(dtype, &[3, 37])?;
            let b = case.input(dtype, &[37])?;
            case.output(case.input(DType::Bool, &[3, 37])?.select(a, b))
        });
    }
}

pub(super) fn casts(run: &mut Run<'_>) {
    let hubs = [DType::F32, DType::I64];
    for (i, &from) in DType::ARITHMETIC.iter().enumerate() {
        let neighbour = DType::ARITHMETIC[(i + 5) % DType::ARITHMETIC.len()];
        for &to in DType::ARITHMETIC.iter().filter(|&to| hubs.contains(&from) || hubs.contains(to) || *to == neighbour)
        {
            run.case(format!("{from} to {to}"), |case| {
                case.judge_each_element(0.0);
                case.output(case.feed(edge_values(from)?)?.cast(to))
            });
        }
    }
    for narrow in [DType::F16, DType::BF16, DType::I8, DType::Bool] {
        run.case(format!("f32 through {narrow}"), |case| {
            case.output((case.floats(&[100])? * 300.0)?.cast(narrow)?.cast(DType::F32))
        });
    }
}

pub(super) fn broadcasting(run: &mut Run<'_>) {
    let shapes: [(&[usize], &[usize]); 10] = [
        (&[], &[]),
        (&[1], &[]),
        (&[0, 3], &[3]),
        (&[67], &[1]),
        (&[5, 1], &[1, 33]),
        (&[700, 3], &[3]),
        (&[2, 3, 4, 5], &[3, 1, 1]),
        (&[2, 1, 4, 1, 3, 2], &[3, 1, 5, 1, 2]),
        (&[3, 257, 65], &[257, 1]),
        (&[300_007], &[300_007]),
    ];
    for (a, b) in shapes {
        run.case(format!("{a:?} with {b:?}"), |case| {
            let a = case.floats(a)?;
            let b = case.floats(b)?;
            case.output(((a * b)? + a)?.gelu()? - b)
        });
    }
    run.case("a value inside a chain that is read twice", |case| {
        let inner = (case.floats(&[7, 19])? + 1.0)?;
        let outer = inner.tanh()?;
        case.output(Ok(inner))?;
        case.output(outer.less(0.5))?;
        case.output(outer * inner.sum(&[0]))
    });
    run.case("a chain longer than one kernel", |case| {
        let step = |x, _| ((case.floats(&[33])? * 0.5)? + x)?.tanh();
        case.output((0..30).try_fold(case.floats(&[4, 33])?, step))
    });
}
