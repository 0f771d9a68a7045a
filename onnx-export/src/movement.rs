//! Views, padding, scatters, and work along an axis.

use ferrule_graph::{BinaryOp, DType, Error, Node, ReduceOp, Result, Scalar, Size, View};

use crate::proto::{Attribute, Dimension, ValueInfo};
use crate::types::carrier;
use crate::writer::{Name, Writer};

impl Writer<'_> {
    pub(crate) fn reshape(&self, x: &str, shape: &[Size]) -> Result<Name> {
        Ok(self.op_with("Reshape", &[x, &self.shape(shape)?], vec![Attribute::of_int("allowzero", 1)]))
    }

    pub(crate) fn expand(&self, x: &str, shape: &[Size]) -> Result<Name> {
        Ok(self.op("Expand", &[x, &self.shape(shape)?]))
    }

    pub(crate) fn unsqueeze(&self, x: &str, axes: impl IntoIterator<Item = usize>) -> Name {
        let axes: Vec<i64> = axes.into_iter().map(|axis| axis as i64).collect();
        if axes.is_empty() { x.into() } else { self.op("Unsqueeze", &[x, &self.integers(axes)]) }
    }

    pub(crate) fn concat(&self, parts: &[Name], axis: usize) -> Name {
        let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
        self.op_with("Concat", &parts, vec![Attribute::of_int("axis", axis as i64)])
    }

    /// `padding` has the amounts before all axes, and then those after them.
    pub(crate) fn pad(&self, x: &str, padding: &[Size], dtype: DType, value: Scalar) -> Result<Name> {
        Ok(self.op("Pad", &[x, &self.shape(padding)?, &self.number(dtype, value)?]))
    }

    pub(crate) fn view(&self, node: Node<'_>, view: &View) -> Result<Name> {
        let x = self.input(node, 0)?;
        match *view {
            View::Reshape => self.reshape(&x, node.shape()),
            View::Broadcast => self.expand(&x, node.shape()),
            View::Permute(ref order) => Ok(self.op_with(
                "Transpose",
                &[&x],
                vec![Attribute::of_ints("perm", order.iter().map(|&axis| axis as i64))],
            )),
            View::Slice { axis, ref start, step } => {
                let len = &node.shape()[axis];
                let axes = self.integers([axis as i64]);
                let slice = |x: &str, start: &Size, end: &Size, step: i64| {
                    Ok(self.op("Slice", &[x, &self.size(start)?, &self.size(end)?, &axes, &self.integers([step])]))
                };
                if step > 0 {
                    return slice(&x, start, &(start + len * step), step);
                }
                // An end before the first element would count from the last, so the slice is taken forwards and reversed.
                let lowest = start + (len - 1) * step;
                slice(&slice(&x, &lowest, &(&lowest - len * step), -step)?, &Size::from(-1), &Size::from(i64::MIN), -1)
            }
            _ => Err(Error::Unsupported(format!("{view:?} cannot be written as ONNX"))),
        }
    }

    pub(crate) fn scatter(&self, node: Node<'_>, axis: usize, combine: Option<BinaryOp>) -> Result<Name> {
        let dtype = node.dtype();
        let shape = node.input(2).shape();
        let indices = self.expand(&self.unsqueeze(&self.input(node, 1)?, 1..shape.rank() - axis), shape)?;
        let mut attributes = vec![Attribute::of_int("axis", axis as i64)];
        let Some(combine) = combine else {
            return Ok(self.op_with(
                "ScatterElements",
                &[&self.input(node, 0)?, &indices, &self.input(node, 2)?],
                attributes,
            ));
        };
        attributes.push(Attribute::of_text("reduction", &format!("{combine:?}").to_lowercase()));
        let compares = matches!(combine, BinaryOp::Min | BinaryOp::Max);
        let wide = if dtype == DType::F16 { DType::F32 } else { carrier(dtype) };
        let operand = |position: usize| {
            let x = self.retype(&self.input(node, position)?, carrier(dtype), wide);
            if compares { self.ordered(&x, dtype) } else { Ok(x) }
        };
        let result = self.op_with("ScatterElements", &[&operand(0)?, &indices, &operand(2)?], attributes);
        let result = self.retype(&result, wide, carrier(dtype));
        if compares { self.unordered(&result, dtype) } else { self.wrapped(result, dtype) }
    }

    pub(crate) fn reduce(&self, node: Node<'_>, op: ReduceOp, axes: &[usize]) -> Result<Name> {
        let dtype = node.input(0).dtype();
        let x = self.input(node, 0)?;
        let all = self.integers(axes.iter().map(|&axis| axis as i64));
        let index = |operator: &str| {
            Ok(self.op_with(operator, &[&self.ordered(&x, dtype)?], vec![Attribute::of_int("axis", axes[0] as i64)]))
        };
        // Over no elements, a runtime gives the extreme of the carrier and not that of the type.
        let extreme = |operator: &str, limit: BinaryOp, identity: Scalar| {
            let result = self.unordered(&self.op(operator, &[&self.ordered(&x, dtype)?, &all]), dtype)?;
            let is_narrow = dtype.is_integer() && dtype.bits() < carrier(dtype).bits();
            if is_narrow {
                self.binary(limit, dtype, [&result, &self.number(dtype, identity)?], None)
            } else {
                Ok(result)
            }
        };
        match op {
            ReduceOp::Sum => self.wrapped(self.op("ReduceSum", &[&x, &all]), dtype),
            ReduceOp::Product => self.wrapped(self.op("ReduceProd", &[&x, &all]), dtype),
            ReduceOp::Mean => Ok(self.op("ReduceMean", &[&x, &all])),
            ReduceOp::Min => extreme("ReduceMin", BinaryOp::Min, Scalar::highest(dtype)),
            ReduceOp::Max => extreme("ReduceMax", BinaryOp::Max, Scalar::lowest(dtype)),
            ReduceOp::ArgMin => index("ArgMin"),
            ReduceOp::ArgMax => index("ArgMax"),
            _ => Err(Error::Unsupported(format!("{op:?} cannot be written as ONNX"))),
        }
    }

    pub(crate) fn scan(&self, node: Node<'_>, op: BinaryOp) -> Result<Name> {
        let dtype = node.dtype();
        let x = self.input(node, 0)?;
        let last = node.shape().rank() - 1;
        let identity = match op {
            BinaryOp::Add => {
                return self.wrapped(self.op("CumSum", &[&x, &self.number(DType::I64, last as i64)?]), dtype);
            }
            BinaryOp::Min => Scalar::highest(dtype),
            BinaryOp::Max => Scalar::lowest(dtype),
            _ => Scalar::Int(1),
        };
        let body = Writer::new(self.shared);
        let [total, item] = ["total", "item"].map(|stem| body.fresh(stem));
        let next = body.binary(op, dtype, [&total, &item], None)?;
        let results = [0, 1].map(|_| body.op("Identity", &[&next]));
        let describe =
            |name: &Name| ValueInfo::new(name, self.type_code(carrier(dtype)), vec![Dimension::default(); last]);
        let body = body.finish([total, item].iter().map(describe).collect(), results.iter().map(describe).collect());
        let attributes = vec![
            Attribute::of_graph("body", body),
            Attribute::of_int("num_scan_inputs", 1),
            Attribute::of_ints("scan_input_axes", [last as i64]),
            Attribute::of_ints("scan_output_axes", [last as i64]),
        ];
        // One more element in front keeps the axis from being empty, which runtimes refuse.
        let mut padding = vec![Size::ZERO; 2 * (last + 1)];
        padding[last] = Size::ONE;
        let first = self.expand(&self.number(dtype, identity)?, &node.shape()[..last])?;
        let outputs = ["last", "all"].map(|stem| self.fresh(stem));
        self.push("Scan", &[&first, &self.pad(&x, &padding, dtype, identity)?], attributes, &outputs);
        Ok(self.op(
            "Slice",
            &[&outputs[1], &self.integers([1]), &self.integers([i64::MAX]), &self.integers([last as i64])],
        ))
    }

    pub(crate) fn sort(&self, node: Node<'_>, descending: bool) -> Result<Name> {
        let keys = self.ordered(&self.input(node, 0)?, node.input(0).dtype())?;
        let count = self.size(&node.shape()[node.shape().rank() - 1])?;
        let outputs = ["sorted", "order"].map(|stem| self.fresh(stem));
        self.push("TopK", &[&keys, &count], vec![Attribute::of_int("largest", descending.into())], &outputs);
        let [_, order] = outputs;
        Ok(order)
    }
}
