//! Matmuls, convolutions, pools and norms, where ONNX has an operator for them.

use ferrule_graph::{DType, Error, Node, Op, PoolOp, Result, Scalar, Size, Tensor, View, WeightFormat, Window};

use crate::proto::Attribute;
use crate::types::carrier;
use crate::writer::{Name, Writer};

/// Whether ONNX Runtime has an operator for the composite `node`.
pub(crate) fn has_operator(node: Node<'_>) -> bool {
    let is_single = matches!(carrier(node.dtype()), DType::F32 | DType::F16);
    match node.op() {
        Op::Softmax => true,
        Op::Conv { .. } => is_single,
        Op::Pool { windows, .. } => windows.len() <= 3 && is_single,
        Op::Norm { centered, .. } => {
            *centered && is_single && node.shape().last().and_then(Size::known).is_some_and(|len| len > 0)
        }
        Op::QuantizedMatMul { format: WeightFormat::Planar { bits, block }, experts: None, .. } => {
            let is_fixed = node.input(1).ty().elements().is_some_and(|elements| elements > 0);
            let has_whole_zeros = node.inputs().nth(3).is_none_or(|zeros| packed_zeros(zeros, *bits).is_some());
            let has_kernel = [4, 8].contains(bits) && block.is_power_of_two() && (16..=256).contains(block);
            is_single && is_fixed && has_whole_zeros && has_kernel
        }
        _ => false,
    }
}

/// Zero points of `[n, blocks]` as codes, with each row in whole bytes. `None` unless they are constant and codes.
fn packed_zeros(zeros: Node<'_>, bits: usize) -> Option<Tensor> {
    let source = if *zeros.op() == Op::View(View::Reshape) { zeros.input(0) } else { zeros };
    let Op::Constant(values) = source.op() else { return None };
    let rows = zeros.shape().first()?.known()? as usize;
    let blocks = values.len().checked_div(rows)?;
    let row_bytes = (blocks * bits).div_ceil(8);
    let mut bytes = vec![0u8; rows * row_bytes];
    for (index, value) in values.scalars().map(Scalar::to_f64).enumerate() {
        if value.fract() != 0.0 || !(0.0..f64::from(1 << bits)).contains(&value) {
            return None;
        }
        let bit = index % blocks * bits;
        bytes[index / blocks * row_bytes + bit / 8] |= (value as u8) << (bit % 8);
    }
    Tensor::new([rows, row_bytes], bytes).ok()
}

impl Writer<'_> {
    pub(crate) fn matmul(&self, node: Node<'_>) -> Result<Name> {
        // ONNX broadcasts the leading axes itself, as long as one side has them all.
        let unrepeated = |position: usize| {
            let operand = node.input(position);
            let source = if *operand.op() == Op::View(View::Broadcast) { operand.input(0) } else { return None };
            let matrix = |own: Node<'_>| own.shape().last_chunk::<2>().cloned();
            if matrix(source) == matrix(operand) { Some(source) } else { None }
        };
        let operands = match (unrepeated(0), unrepeated(1)) {
            (_, Some(right)) => [node.input(0), right],
            (Some(left), None) => [left, node.input(1)],
            (None, None) => [node.input(0), node.input(1)],
        };
        // Doubles hold the sums of small integers exactly, and runtimes multiply them much faster.
        let is_small = operands.iter().all(|operand| operand.dtype().is_integer() && operand.dtype().bits() <= 16);
        let dtype = if is_small { DType::F64 } else { carrier(node.dtype()) };
        let [left, right] =
            operands.map(|operand| Ok::<_, Error>(self.retype(&self.value(operand)?, carrier(operand.dtype()), dtype)));
        let mut product = self.op("MatMul", &[&left?, &right?]);
        if is_small {
            product = self.retype(&self.retype(&product, dtype, DType::I64), DType::I64, carrier(node.dtype()));
        }
        self.wrapped(product, node.dtype())
    }

    pub(crate) fn quantized_matmul(&self, node: Node<'_>, bits: usize, block: usize, may_round: bool) -> Result<Name> {
        self.shared.uses_microsoft.set(true);
        let sizes: Vec<i64> = node.input(1).shape().iter().filter_map(Size::known).collect();
        let source =
            if *node.input(1).op() == Op::View(View::Reshape) { node.input(1).input(0) } else { node.input(1) };
        let codes = match source.op() {
            Op::Constant(codes) => {
                self.initializer(codes.reshape(sizes.iter().map(|&size| size as usize).collect::<Vec<_>>())?)
            }
            _ => self.retype(&self.input(node, 1)?, DType::I32, DType::U8),
        };
        let scales = self.retype(&self.input(node, 2)?, carrier(node.input(2).dtype()), carrier(node.dtype()));
        let mut inputs = vec![self.input(node, 0)?, codes, scales];
        inputs.extend(
            node.inputs().nth(3).and_then(|zeros| packed_zeros(zeros, bits)).map(|zeros| self.initializer(zeros)),
        );
        let settings =
            [("N", sizes[0]), ("K", sizes[1] * block as i64), ("bits", bits as i64), ("block_size", block as i64)];
        let mut attributes: Vec<Attribute> = settings.map(|(name, value)| Attribute::of_int(name, value)).into();
        if may_round {
            attributes.push(Attribute::of_int("accuracy_level", 4));
        }
        Ok(self.op_with(
            "com.microsoft.MatMulNBits",
            &inputs.iter().map(String::as_str).collect::<Vec<_>>(),
            attributes,
        ))
    }

    /// The input and the attributes for `windows`. Padding that an attribute cannot say is filled with `value` first.
    fn slide(&self, node: Node<'_>, windows: &[Window], value: Scalar) -> Result<(Name, Vec<Attribute>)> {
        let each = |name: &str, get: fn(&Window) -> usize| {
            Attribute::of_ints(name, windows.iter().map(|window| get(window) as i64))
        };
        let mut attributes =
            vec![each("kernel_shape", |w| w.size), each("strides", |w| w.stride), each("dilations", |w| w.dilation)];
        let x = self.input(node, 0)?;
        let sides = || {
            windows
                .iter()
                .map(|window| (window, &window.before))
                .chain(windows.iter().map(|window| (window, &window.after)))
        };
        let is_conv = matches!(node.op(), Op::Conv { .. });
        let pads = sides().map(|(window, size)| size.known().filter(|&size| is_conv || size < window.size as i64));
        if let Some(pads) = pads.collect::<Option<Vec<i64>>>() {
            attributes.push(Attribute::of_ints("pads", pads));
            return Ok((x, attributes));
        }
        let mut padding: Vec<Size> = sides().map(|(_, size)| size.clone()).collect();
        for position in [windows.len(), 0] {
            padding.splice(position..position, [Size::ZERO, Size::ZERO]);
        }
        Ok((self.pad(&x, &padding, node.dtype(), value)?, attributes))
    }

    pub(crate) fn conv(&self, node: Node<'_>, windows: &[Window], groups: usize) -> Result<Name> {
        let (x, mut attributes) = self.slide(node, windows, 0.into())?;
        attributes.push(Attribute::of_int("group", groups as i64));
        Ok(self.op_with("Conv", &[&x, &self.input(node, 1)?], attributes))
    }

    pub(crate) fn pool(&self, node: Node<'_>, op: PoolOp, windows: &[Window]) -> Result<Name> {
        if op == PoolOp::Max {
            let (x, attributes) = self.slide(node, windows, Scalar::lowest(node.dtype()))?;
            return Ok(self.op_with("MaxPool", &[&x], attributes));
        }
        let (x, mut attributes) = self.slide(node, windows, 0.into())?;
        attributes.push(Attribute::of_int("count_include_pad", 1));
        let taps: f64 = windows.iter().map(|window| window.size as f64).product();
        Ok(self
            .op("Mul", &[&self.op_with("AveragePool", &[&x], attributes), &self.number(carrier(node.dtype()), taps)?]))
    }

    pub(crate) fn layer_norm(&self, node: Node<'_>, epsilon: f64) -> Result<Name> {
        let len = node.shape().last().and_then(Size::known).unwrap_or(0) as usize;
        let ones = self.initializer(Tensor::from_fn(carrier(node.dtype()), [len], |_| 1)?);
        // A runtime rounds the mean once, which a row without variance would magnify.
        let x = self.input(node, 0)?;
        let centred = self.op("Sub", &[&x, &self.op("ReduceMean", &[&x, &self.integers([-1])])]);
        Ok(self.op_with("LayerNormalization", &[&centred, &ones], vec![Attribute::of_float("epsilon", epsilon as f32)]))
    }
}
