//! Users' formulas: sums, look-ups, and what they fuse with.

use ferrule_graph::{DType, Size, Tensor};

use super::Run;

pub(super) fn formulas(run: &mut Run<'_>) {
    for dtype in [DType::F32, DType::F64] {
        for (elements, terms) in [([0, 3], [1, 5]), ([1, 67], [300, 2]), ([600, 5], [7, 1031])] {
            run.case(format!("a series of {terms:?} terms for {elements:?} elements of {dtype}"), |c| {
                let x = c.drawn(dtype, &[c.varying("n", elements)])?;
                let terms = c.drawn(dtype, &[c.varying("k", terms)])?;
                c.output(c.g.formula(|f| {
                    let x = f.each(x);
                    let terms = f.table(terms);
                    f.sum(terms.len(), |k| terms.at(k).square() * (x * terms.at(k + 1)).cos()) - x
                }))
            });
        }
        run.case(format!("nested and neighbouring sums of {dtype}"), |c| {
            let x = c.input(dtype, &[5, 1])?;
            let y = c.input(dtype, &[9])?;
            let table = c.input(dtype, &[11])?;
            c.output(c.g.formula(|f| {
                let x = f.each(x);
                let y = f.each(y);
                let table = f.table(table);
                let norm = f.sum(11, |i| table.at(i).square());
                let outer = f.sums(40, |i| {
                    let inner = f.sum(11, |j| (table.at(j) * x + i.cast(dtype) / 64.0).exp());
                    vec![inner * y.square() / norm, f.sum(3, |_| inner) + f.sum(0, |_| x)]
                });
                outer[0] / outer[1]
            }))
        });
    }
    run.case("a computed table, read beyond both ends, after a matmul", |c| {
        let product = c.floats(&[7, 12])?.matmul(c.weights(&[12, 20])?)?;
        let table = c.floats(&[20])?.tanh()?.flip(0)?;
        let places = c.feed(Tensor::from_fn(DType::I32, [7, 20], |i| i as i64 % 31 - 5)?)?;
        c.output(c.g.formula(|f| f.table(table).at(f.each(places)) + f.each(product))?.relu())
    });
    run.case("a table that is also an operand", |c| {
        let x = c.floats(&[24])?.exp()?;
        c.output(c.g.formula(|f| f.each(x) * f.table(x).at(f.index(0) - 1))?.sum(&[0]))
    });
    run.case("a long sum of integers for one element", |c| {
        let count = Size::from(3) * c.varying("n", [7001, 1]);
        let start = c.drawn(DType::I64, &[count.clone() / 3])?.slice(0, 0, 1, 1)?;
        c.output(c.g.formula(|f| f.sum(count, |i| i * i + f.each(start))))
    });
}
