//! Generates the code of a [`Fused`] program.
//!
//! Memory is read and written in vectors where it can be, but the program runs on each lane in turn: a GPU's
//! arithmetic is scalar anyway.

use cubecl::ir::ExpandValue;
use cubecl::ir::dialect::memory::StoreOp;
use cubecl::ir::dialect::vector::{CompositeConstructOp, CompositeExtractOp};
use cubecl::ir::pliron::r#type::Typed;
use cubecl::ir::pliron::value::Value;
use cubecl::ir::types::VectorType;
use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType, UnaryOp};

use super::fused::{Fused, FusedExpand, FusedOp, FusedOperandExpand, Table};
use super::{Strides, snapshot};
use crate::scalar::{binary, cast, decode, encode, rough, subnormal, unary};

/// Values to be written together.
#[derive(CubeType)]
pub(crate) struct StoreBatch<T: CubePrimitive> {
    indices: Sequence<usize>,
    is_valid: Sequence<bool>,
    values: Sequence<T>,
}

#[cube]
impl<T: CubePrimitive> StoreBatch<T> {
    pub(crate) fn new() -> StoreBatch<T> {
        StoreBatch::<T> { indices: Sequence::new(), is_valid: Sequence::new(), values: Sequence::new() }
    }

    /// Adds the value for element `index`, which need not exist unless `is_valid`.
    pub(crate) fn push(&mut self, index: usize, is_valid: bool, value: T) {
        self.indices.push(select(is_valid, index, 0usize));
        self.is_valid.push(is_valid);
        self.values.push(snapshot::<T>(value));
    }
}

#[cube]
impl Fused {
    /// The elements that each read or write covers, from a multiple of it on.
    pub(crate) fn width(&self) -> comptime_type!(usize) {
        intrinsic!(|_| self.width)
    }

    /// The program's first result at element `index`.
    pub(crate) fn read<T: CubePrimitive>(&self, index: usize) -> T {
        intrinsic!(|scope| join(scope, self.evaluate(scope, index, None).results.swap_remove(0)).into())
    }

    /// The program's first result for `value` at element `index`.
    pub(crate) fn transform<T: CubePrimitive>(&self, index: usize, value: T) -> T {
        intrinsic!(|scope| {
            join(scope, self.evaluate(scope, index, Some(value.read_value(scope))).results.swap_remove(0)).into()
        })
    }

    /// The coordinates of a row, in a program that was [built by rows](super::Fusion::build_by_rows).
    pub(crate) fn row(&self, number: usize) -> Sequence<usize> {
        self.axes.coordinates(number)
    }

    /// Such a program's first result for `value`, at a `column` of a `row`.
    pub(crate) fn transform_in<T: CubePrimitive>(&self, row: &Sequence<usize>, column: usize, value: T) -> T {
        let mut coordinates = Sequence::<usize>::new();
        coordinates.push(column);
        #[unroll]
        for axis in 0..row.len() {
            coordinates.push(row[axis]);
        }
        intrinsic!(|scope| {
            join(scope, self.evaluate_at(scope, coordinates, Some(value.read_value(scope))).results.swap_remove(0))
                .into()
        })
    }

    /// Runs a program that takes no value from the kernel, and stores its results.
    pub(crate) fn run(&self, index: usize) {
        intrinsic!(|scope| self.store(scope, self.evaluate(scope, index, None)))
    }

    /// Runs the program on `value`, and stores its results.
    pub(crate) fn write<T: CubePrimitive>(&self, index: usize, value: T) {
        intrinsic!(|scope| self.store(scope, self.evaluate(scope, index, Some(value.read_value(scope)))))
    }

    /// Like `write` for each value, but with all loads before the first store, so that their latencies overlap.
    pub(crate) fn write_all<T: CubePrimitive>(&self, batch: &StoreBatch<T>) {
        intrinsic!(|scope| {
            let elements = batch.indices.iter_cloned().zip(batch.values.iter_cloned());
            let evaluated = elements.map(|(index, value)| self.evaluate(scope, index, Some(value.read_value(scope))));
            for (element, is_valid) in evaluated.collect::<Vec<_>>().into_iter().zip(batch.is_valid.iter_cloned()) {
                if_expand(scope, is_valid, |scope| self.store(scope, element));
            }
        })
    }
}

/// One value for each element of a vector.
type LaneValues = Vec<Value>;

/// An element's coordinates, and what the kernel has produced for it.
type Element<'a> = (&'a SequenceExpand<usize>, Option<Value>);

struct Evaluated {
    coordinates: SequenceExpand<usize>,
    results: Vec<LaneValues>,
}

impl FusedExpand {
    fn evaluate(&self, scope: &Scope, index: NativeExpand<usize>, produced: Option<Value>) -> Evaluated {
        self.evaluate_at(scope, self.axes.__expand_coordinates_method(scope, index), produced)
    }

    fn evaluate_at(&self, scope: &Scope, coordinates: SequenceExpand<usize>, produced: Option<Value>) -> Evaluated {
        let mut values: Vec<LaneValues> = Vec::with_capacity(self.ops.len());
        self.run_until(scope, self.ops.len(), (&coordinates, produced), &mut values);
        Evaluated { coordinates, results: self.results.iter().map(|&position| values[position].clone()).collect() }
    }

    /// Adds the values of the ops before `end`.
    fn run_until(&self, scope: &Scope, end: usize, element: Element<'_>, values: &mut Vec<LaneValues>) {
        let (coordinates, produced) = element;
        let each = |lane: &dyn Fn(usize) -> Value| (0..self.width).map(lane).collect::<LaneValues>();
        while let Some(&(fused_op, dtype)) = self.ops[..end].get(values.len()) {
            let dtype_of = |position: usize| self.ops[position].1;
            values.push(match fused_op {
                FusedOp::Produced => split(scope, produced.expect("only an epilogue has a produced value"), self.width),
                FusedOp::Operand(i) => self.operands[i].load(scope, coordinates, self.width),
                FusedOp::Constant(i) => vec![self.constants[i].value(scope); self.width],
                FusedOp::Index(i) => each(&|lane| {
                    let position = lane_position::expand(scope, &self.indices[i], coordinates, lane);
                    cast(scope, position.read_value(scope), DType::U32, dtype)
                }),
                FusedOp::Cast(a) => each(&|lane| self.cast(scope, values[a][lane], dtype_of(a), dtype)),
                FusedOp::Unary(op, a) => each(&|lane| self.unary(scope, op, values[a][lane], dtype_of(a))),
                FusedOp::Binary(op, a, b) => {
                    each(&|lane| self.binary(scope, op, [values[a][lane], values[b][lane]], dtype_of(a)))
                }
                FusedOp::Select(test, a, b) => each(&|lane| {
                    let test = values[test][lane].into();
                    choose::expand::<f32>(scope, test, values[a][lane].into(), values[b][lane].into()).read_value(scope)
                }),
                FusedOp::LookUp(table, index) => each(&|lane| {
                    let position = table_position::expand(scope, &self.tables[table], values[index][lane].into());
                    decode(scope, self.tables[table].memory.load(scope, position), dtype)
                }),
                FusedOp::Loop { count, ops } => {
                    self.repeat(scope, self.counts[count], values.len() + 1 + ops, element, values);
                    continue;
                }
                FusedOp::Sum(_) => unreachable!("a loop takes the sums that follow it"),
            });
        }
    }

    fn cast(&self, scope: &Scope, value: Value, from: DType, to: DType) -> Value {
        if self.emulates_subnormals
            && let Some(result) = subnormal::cast(scope, value, from, to)
        {
            return result;
        }
        cast(scope, value, from, to)
    }

    fn unary(&self, scope: &Scope, op: UnaryOp, value: Value, dtype: DType) -> Value {
        if self.emulates_subnormals
            && let Some(result) = subnormal::unary(scope, op, value, dtype)
        {
            return result;
        }
        if self.is_rounded
            && let Some(result) = rough::unary(scope, op, value, dtype)
        {
            return result;
        }
        unary(scope, op, value, dtype)
    }

    fn binary(&self, scope: &Scope, op: BinaryOp, values: [Value; 2], dtype: DType) -> Value {
        if self.emulates_subnormals
            && let Some(result) = subnormal::binary(scope, op, values, dtype)
        {
            return result;
        }
        binary(scope, op, values, dtype)
    }

    /// Adds the values of a loop whose body ends before op `end`, and of its sums. A program with loops has one lane.
    fn repeat(
        &self,
        scope: &Scope,
        count: NativeExpand<usize>,
        end: usize,
        element: Element<'_>,
        values: &mut Vec<LaneValues>,
    ) {
        let sum = |&(fused_op, dtype): &(FusedOp, DType)| {
            let FusedOp::Sum(term) = fused_op else { return None };
            let zero = cast(scope, zero::expand(scope).read_value(scope), DType::U32, dtype);
            let ty = zero.get_type(scope.ctx());
            let total = scope.create_local_mut(ty, None);
            scope.register(&StoreOp::new(scope.ctx_mut(), total, zero));
            Some((total, term, dtype))
        };
        let sums: Vec<_> = self.ops[end..].iter().map_while(sum).collect();
        for_expand(scope, RangeExpand::new(0usize.into(), count), false, |scope, iteration| {
            values.push(vec![cast(scope, iteration.read_value(scope), DType::U32, DType::I64)]);
            self.run_until(scope, end, element, values);
            for &(total, term, dtype) in &sums {
                let new =
                    binary(scope, BinaryOp::Add, [ExpandValue::from(total).read_value(scope), values[term][0]], dtype);
                scope.register(&StoreOp::new(scope.ctx_mut(), total, new));
            }
        });
        values.extend(sums.iter().map(|&(total, ..)| vec![ExpandValue::from(total).read_value(scope)]));
    }

    fn store(&self, scope: &Scope, element: Evaluated) {
        for (output, lanes) in self.outputs.iter().zip(element.results) {
            output.store(scope, &element.coordinates, lanes);
        }
    }
}

impl FusedOperandExpand {
    fn load(&self, scope: &Scope, coordinates: &SequenceExpand<usize>, width: usize) -> LaneValues {
        let load = |lane| self.memory.load(scope, lane_position::expand(scope, &self.strides, coordinates, lane));
        let bits = match self.memory.width {
            _ if self.is_broadcast => vec![load(0); width],
            1 => (0..width).map(load).collect(),
            _ => split(scope, load(0), width),
        };
        bits.into_iter().map(|bits| decode(scope, bits, self.memory.dtype)).collect()
    }

    fn store(&self, scope: &Scope, coordinates: &SequenceExpand<usize>, lanes: LaneValues) {
        let bits = lanes.into_iter().map(|value| encode(scope, value, self.memory.dtype)).collect();
        let pieces = if self.memory.width == 1 { bits } else { vec![join(scope, bits)] };
        for (lane, piece) in pieces.into_iter().enumerate() {
            self.memory.store(scope, lane_position::expand(scope, &self.strides, coordinates, lane), piece);
        }
    }
}

#[cube]
fn lane_position(strides: &Strides, coordinates: &Sequence<usize>, #[comptime] lane: usize) -> usize {
    strides.position(coordinates) + strides.per_axis[0] * lane
}

#[cube]
fn table_position(table: &Table, index: i64) -> usize {
    table.offset + usize::cast_from(clamp(index, 0i64, i64::cast_from(table.last)))
}

#[cube]
pub(super) fn zero() -> u32 {
    0u32.runtime()
}

/// A selection has the type of its values, whatever `T` is.
#[cube]
fn choose<T: CubePrimitive>(test: u32, a: T, b: T) -> T {
    select(test != 0, a, b)
}

pub(super) fn split(scope: &Scope, vector: Value, width: usize) -> LaneValues {
    let lane = |lane: usize| scope.register_with_result(&CompositeExtractOp::new(scope.ctx_mut(), vector, lane));
    if width == 1 { vec![vector] } else { (0..width).map(lane).collect() }
}

pub(super) fn join(scope: &Scope, lanes: LaneValues) -> Value {
    if let [only] = lanes[..] {
        return only;
    }
    let vector = VectorType::get(scope.ctx(), lanes[0].get_type(scope.ctx()), lanes.len()).to_handle();
    scope.register_with_result(&CompositeConstructOp::new(scope.ctx_mut(), vector, lanes))
}
