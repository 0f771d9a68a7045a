//! Symbolic sizes as arithmetic on shapes, and guards as comparisons of those.

use ferrule_graph::{BinaryOp, DType, Error, Graph, Guard, Relation, Result, Size, SizeExpr, Tensor};

use crate::proto::Attribute;
use crate::writer::{Name, Writer};

/// Something that a graph assumes, in words and as a `Bool` vector of one element.
pub(crate) type Condition = (String, Name);

impl Writer<'_> {
    /// Takes the symbols of `declared` that have no value yet from the shape of `x`.
    pub(crate) fn bind_symbols(&self, declared: &[Size], x: &str) {
        for (axis, size) in declared.iter().enumerate() {
            if matches!(size.parts(), SizeExpr::Symbol(_)) && !self.frame.borrow().sizes.contains_key(size) {
                let name = self.size_of(x, axis);
                self.frame.borrow_mut().sizes.insert(size.clone(), name);
            }
        }
    }

    /// Whether all symbols of `size` have values by now.
    pub(crate) fn knows(&self, size: &Size) -> bool {
        match size.parts() {
            SizeExpr::Known(_) => true,
            SizeExpr::Symbol(_) => self.frame.borrow().sizes.contains_key(size),
            SizeExpr::Div(a, b) | SizeExpr::Min(a, b) | SizeExpr::Max(a, b) => self.knows(&a) && self.knows(&b),
            SizeExpr::Sum(terms) => terms.iter().flat_map(|(_, factors)| factors).all(|factor| self.knows(factor)),
        }
    }

    fn size_of(&self, x: &str, axis: usize) -> Name {
        self.op_with(
            "Shape",
            &[x],
            vec![Attribute::of_int("start", axis as i64), Attribute::of_int("end", axis as i64 + 1)],
        )
    }

    /// An `I64` vector of one element.
    pub(crate) fn size(&self, size: &Size) -> Result<Name> {
        if let Some(known) = self.frame.borrow().sizes.get(size) {
            return Ok(known.clone());
        }
        let name = match size.parts() {
            SizeExpr::Known(value) => self.integers([value]),
            SizeExpr::Symbol(name) => return Err(Error::Invalid(format!("no input gives the size {name:?}"))),
            SizeExpr::Min(a, b) => self.op("Min", &[&self.size(&a)?, &self.size(&b)?]),
            SizeExpr::Max(a, b) => self.op("Max", &[&self.size(&a)?, &self.size(&b)?]),
            SizeExpr::Div(a, b) => self.floor_division(&a, &b)?,
            SizeExpr::Sum(terms) => {
                let mut products = Vec::new();
                for (coefficient, mut factors) in terms {
                    if coefficient != 1 || factors.is_empty() {
                        factors.push(coefficient.into());
                    }
                    products.push(
                        self.fold("Mul", &factors.iter().map(|factor| self.size(factor)).collect::<Result<Vec<_>>>()?),
                    );
                }
                self.fold("Add", &products)
            }
        };
        self.frame.borrow_mut().sizes.insert(size.clone(), name.clone());
        Ok(name)
    }

    /// Combines one or more values by a binary operator.
    pub(crate) fn fold(&self, operator: &str, values: &[Name]) -> Name {
        values[1..].iter().fold(values[0].clone(), |total, value| self.op(operator, &[&total, value]))
    }

    fn floor_division(&self, a: &Size, b: &Size) -> Result<Name> {
        let dividend = self.size(a)?;
        let divisor = self.size(b)?;
        if *a.bounds().start() >= 0 && *b.bounds().start() > 0 {
            return Ok(self.op("Div", &[&dividend, &divisor]));
        }
        // `Mod` has the divisor's sign, so taking it off leaves the multiple below.
        let safe =
            self.op("Where", &[&self.op("Equal", &[&divisor, &self.integers([0])]), &self.integers([1]), &divisor]);
        let multiple = self.op("Sub", &[&dividend, &self.op("Mod", &[&dividend, &safe])]);
        self.binary(BinaryOp::Div, DType::I64, [&multiple, &divisor], None)
    }

    /// An `I64` with no axes.
    pub(crate) fn scalar_size(&self, size: &Size) -> Result<Name> {
        match size.known() {
            Some(value) => self.number(DType::I64, value),
            None => Ok(self.op("Squeeze", &[&self.size(size)?])),
        }
    }

    /// An `I64` vector.
    pub(crate) fn shape(&self, sizes: &[Size]) -> Result<Name> {
        match sizes.iter().map(Size::known).collect::<Option<Vec<i64>>>() {
            Some(known) => Ok(self.integers(known)),
            None => Ok(self.concat(&sizes.iter().map(|size| self.size(size)).collect::<Result<Vec<_>>>()?, 0)),
        }
    }

    pub(crate) fn guard(&self, guard: &Guard) -> Result<Condition> {
        let sides = [self.size(&guard.left)?, self.size(&guard.right)?];
        let compare = |operator: &str| self.op(operator, &[&sides[0], &sides[1]]);
        let holds = match guard.relation {
            Relation::Equal => compare("Equal"),
            Relation::Unequal => self.op("Not", &[&compare("Equal")]),
            Relation::AtMost => compare("LessOrEqual"),
            Relation::Above => compare("Greater"),
        };
        Ok((guard.to_string(), holds))
    }

    /// What `graph`, which has been entered, assumes of its `arguments`. Fixed sizes count only if it is one `of_several`.
    pub(crate) fn input_conditions(
        &self,
        graph: &Graph,
        arguments: &[Name],
        of_several: bool,
    ) -> Result<Vec<Condition>> {
        let mut conditions = Vec::new();
        let mut bound = Vec::new();
        for (position, ((name, node), argument)) in graph.inputs().zip(arguments).enumerate() {
            for (axis, size) in graph.declared_shape(position).iter().enumerate() {
                let binds = matches!(size.parts(), SizeExpr::Symbol(_)) && !bound.contains(&size);
                bound.push(size);
                if !binds && (of_several || size.known().is_none()) {
                    let holds = self.op("Equal", &[&self.size_of(argument, axis), &self.size(size)?]);
                    conditions.push((format!("axis {axis} of {name} = {size}"), holds));
                }
            }
            if let Some(pinned) = graph.pinned_value(position) {
                // The argument may have any size, so it is cut or padded to that of the value.
                let len = Size::from(pinned.len());
                let flat = self.op("Reshape", &[argument, &self.integers([-1])]);
                let long = self.pad(&flat, &[Size::ZERO, len.clone()], node.dtype(), 0.into())?;
                let given = self.op("Slice", &[&long, &self.integers([0]), &self.size(&len)?]);
                let agrees = self.op("Equal", &[&given, &self.constant(&pinned.reshape([pinned.len()])?)?]);
                let with_one = self
                    .concat(&[self.ordered(&agrees, DType::Bool)?, self.initializer(Tensor::vector(vec![1i32]))], 0);
                conditions.push((
                    format!("{name} = {pinned:?}"),
                    self.unordered(&self.op("ReduceMin", &[&with_one]), DType::Bool)?,
                ));
            }
        }
        for guard in graph.guards().iter().filter(|guard| !is_deferred(graph, guard)) {
            conditions.push(self.guard(guard)?);
        }
        Ok(conditions)
    }

    /// The same `value`, which a runtime cannot compute unless all `conditions` hold. ONNX has no assertion, but an index
    /// that is out of range is an error, and the runtime's message has the name of the node.
    pub(crate) fn asserting(&self, conditions: &[Condition], value: &str, rank: usize) -> Name {
        let mut zeros = Vec::new();
        for (text, holds) in conditions {
            let index = self.retype(&self.op("Not", &[holds]), DType::Bool, DType::I64);
            let origin = self.origin.replace(format!("the model needs {text}"));
            zeros.push(self.op("Gather", &[&self.integers([0]), &index]));
            self.origin.replace(origin);
        }
        if zeros.is_empty() {
            return value.into();
        }
        let zero = self.op("ReduceSum", &[&self.concat(&zeros, 0)]);
        let same = if rank == 0 {
            self.op("Slice", &[&zero, &zero, &zero])
        } else {
            self.op("Add", &[&self.op("Shape", &[value]), &zero])
        };
        self.op_with("Reshape", &[value, &same], vec![Attribute::of_int("allowzero", 1)])
    }
}

/// Whether a guard has a size that is known only when a part of the graph has run.
pub(crate) fn is_deferred(graph: &Graph, guard: &Guard) -> bool {
    graph.depends_on_data(&guard.left) || graph.depends_on_data(&guard.right)
}
