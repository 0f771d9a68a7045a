//! Sequences whose length is known only at run time, as tensors: all elements in one vector, and a table of the items'
//! shapes. Appending is then a concatenation, which a loop does in place.

use ferrule_graph::limits::{self, MAX_NODES};
use ferrule_graph::{BinaryOp, Builder, DType, ReduceOp, Result, Size, Var, shape};

use super::Sizes;
use crate::error::{ensure, unsupported};

/// What a graph knows of a list that it is given.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ListType {
    dtype: DType,
    /// For each axis, the size that all items have.
    sizes: Vec<Option<i64>>,
    major: usize,
}

/// A sequence of tensors of one type and rank.
#[derive(Clone)]
pub(crate) struct List<'g> {
    /// The items, one after the other.
    pub(super) elements: Var<'g>,
    /// A row of `I64` for each item: the number of its elements, and then its shape.
    pub(super) table: Var<'g>,
    /// Where each item starts among the elements, if that has been worked out.
    pub(super) starts: Option<Var<'g>>,
    /// For each axis, the size that all items have.
    sizes: Vec<Option<Size>>,
    /// The axis of an item that is outermost among its elements. The others keep their order.
    major: usize,
}

impl ListType {
    /// The type of a list that may be of either.
    pub(super) fn common(a: Option<&Self>, b: Option<&Self>) -> Result<Option<Self>> {
        let (Some(a), Some(b)) = (a, b) else { return Ok(a.or(b).cloned()) };
        if (a.dtype, a.sizes.len(), a.major) != (b.dtype, b.sizes.len(), b.major) {
            return Err(unsupported!("a sequence whose tensors' type or rank depends on data"));
        }
        let sizes = a.sizes.iter().zip(&b.sizes).map(|(&a, &b)| if a == b { a } else { None });
        Ok(Some(Self { sizes: sizes.collect(), ..a.clone() }))
    }

    /// The elements and the table of an empty list, which need not have a type.
    pub(super) fn empty<'g>(ty: Option<&Self>, g: &'g Builder) -> Result<[Var<'g>; 2]> {
        let (dtype, rank) = ty.map_or((DType::F32, 0), |ty| (ty.dtype, ty.sizes.len()));
        Ok([g.full(dtype, [0], 0)?, g.full(DType::I64, [0, 1 + rank], 0)?])
    }

    /// The list of this type that these tensors hold.
    pub(super) fn list<'g>(&self, elements: Var<'g>, table: Var<'g>, starts: Option<Var<'g>>) -> List<'g> {
        let sizes = self.sizes.iter().map(|size| size.map(Size::from)).collect();
        List { elements, table, starts, sizes, major: self.major }
    }
}

/// The axes of `rank`, with `major` moved to the front.
fn stored_order(rank: usize, major: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..rank).collect();
    order[..rank.min(major + 1)].rotate_right(rank.min(1));
    order
}

/// Moves axis `from` so that it becomes axis `to`.
fn move_axis(x: Var<'_>, from: usize, to: usize) -> Result<Var<'_>> {
    if from == to {
        return Ok(x);
    }
    let mut order: Vec<usize> = (0..x.rank()).filter(|&axis| axis != from).collect();
    order.insert(to, from);
    x.permute(&order)
}

fn flattened(x: Var<'_>, major: usize) -> Result<Var<'_>> {
    move_axis(x, major, 0)?.reshape([Size::product(&x.shape())])
}

fn table_row(item: Var<'_>) -> Result<Var<'_>> {
    let g = item.builder();
    let sizes: Vec<Size> = [Size::product(&item.shape())].into_iter().chain(item.shape()).collect();
    Sizes::new(DType::I64, [1, sizes.len()], sizes).into_value(g)?.var(g)
}

impl<'g> List<'g> {
    /// The list of `items`, unless there are none.
    pub(crate) fn of(items: &[Var<'g>]) -> Result<Option<Self>> {
        let Some(&first) = items.first() else { return Ok(None) };
        let [elements, table] = ListType::empty(Some(&ListType::of(first)), first.builder())?;
        let sizes = first.shape().into_iter().map(Some).collect();
        Self { elements, table, starts: None, sizes, major: 0 }.extended(items).map(Some)
    }

    /// The parts of `x` along `axis` that have the lengths `lens`, a vector of `I64`. `len` is what they all have.
    pub(crate) fn split(x: Var<'g>, axis: usize, lens: Var<'g>, len: Option<Size>) -> Result<Self> {
        let g = x.builder();
        let is_wrong = (!lens.sum(&[0])?.equal(x.size(axis as i64)?)?)?.or(lens.less(0))?;
        let lens = lens.asserting_not(is_wrong, "the lengths of the parts do not add up to the axis")?.unsqueeze(1)?;
        let mut others = x.shape();
        others[axis] = Size::ONE;
        let mut columns = vec![(lens * Size::product(&others))?];
        for (own, size) in x.shape().iter().enumerate() {
            columns.push(if own == axis { lens } else { g.size(size)?.broadcast_to(lens.shape())? });
        }
        let mut sizes: Vec<Option<Size>> = x.shape().into_iter().map(Some).collect();
        sizes[axis] = len;
        Ok(Self { elements: flattened(x, axis)?, table: g.concat(&columns, 1)?, starts: None, sizes, major: axis })
    }

    /// The slices of `x` along `axis`, without that axis.
    pub(crate) fn unstack(x: Var<'g>, axis: usize) -> Result<Self> {
        let g = x.builder();
        let mut shape = x.shape().to_vec();
        let count = shape.remove(axis);
        let row = table_row(g.full(DType::Bool, &shape, false)?)?;
        let table = row.broadcast_to([count, row.size(1)?])?;
        Ok(Self {
            elements: flattened(x, axis)?,
            table,
            starts: None,
            sizes: shape.into_iter().map(Some).collect(),
            major: 0,
        })
    }

    pub(super) fn ty(&self) -> ListType {
        let sizes = self.sizes.iter().map(|size| size.as_ref()?.known()).collect();
        ListType { dtype: self.elements.dtype(), sizes, major: self.major }
    }

    /// The number of items.
    pub(crate) fn count(&self) -> Result<Size> {
        self.table.size(0)
    }

    /// The list with `items` appended.
    pub(crate) fn extended(&self, items: &[Var<'g>]) -> Result<Self> {
        let g = self.elements.builder();
        let mut sizes = self.sizes.clone();
        let mut elements = vec![self.elements];
        let mut rows = vec![self.table];
        for &item in items {
            if item.dtype() != self.elements.dtype() || item.rank() != sizes.len() {
                return Err(unsupported!("a sequence of tensors of several types or ranks"));
            }
            for (common, size) in sizes.iter_mut().zip(item.shape()) {
                common.take_if(|common| *common != size);
            }
            elements.push(flattened(item, self.major)?);
            rows.push(table_row(item)?);
        }
        Ok(Self {
            elements: g.concat(&elements, 0)?,
            table: g.concat(&rows, 0)?,
            starts: None,
            sizes,
            major: self.major,
        })
    }

    /// Column number `index` of the table.
    fn column(&self, index: usize) -> Result<Var<'g>> {
        self.table.slice(1, index, 1, 1)?.squeeze(&[1])
    }

    pub(super) fn starts(&self) -> Result<Var<'g>> {
        match self.starts {
            Some(starts) => Ok(starts),
            None => self.column(0)?.scan(BinaryOp::Add, 0)? - self.column(0),
        }
    }

    /// `elements` as `[leading…, shape…]`, given that they lie in the stored order.
    fn shaped(&self, elements: Var<'g>, leading: &[Size], shape: &[Size]) -> Result<Var<'g>> {
        let stored = stored_order(shape.len(), self.major).into_iter().map(|axis| shape[axis].clone());
        move_axis(elements.reshape(leading.iter().cloned().chain(stored))?, leading.len(), leading.len() + self.major)
    }

    /// A shape of the sizes that all items share, and for each other axis the scalar that `read` gives.
    fn shape(&self, read: impl Fn(usize) -> Result<Var<'g>>) -> Result<Vec<Size>> {
        // All are computed before any is bound, so that the host waits for the device only once.
        let mut scalars = Vec::new();
        for (axis, _) in self.sizes.iter().enumerate().filter(|(_, size)| size.is_none()) {
            scalars.push(read(axis)?.reshape([0; 0])?);
        }
        let mut bound = scalars.into_iter().map(Var::to_size).collect::<Result<Vec<_>>>()?.into_iter();
        Ok(self.sizes.iter().filter_map(|size| size.clone().or_else(|| bound.next())).collect())
    }

    /// The item at `position`, a scalar that may count from the end.
    pub(crate) fn item(&self, position: Var<'g>) -> Result<Var<'g>> {
        let position = position.cast(DType::I64)?;
        let row = self.table.gather(0, position)?;
        let field = |index: usize| row.slice(0, index, 1, 1);
        let start = if self.sizes.iter().all(Option::is_some) {
            (position.less(0)?.select((position + self.count()?)?, position)? * field(0))?
        } else {
            self.starts()?.gather(0, position)?
        };
        let shape = self.shape(|axis| field(1 + axis))?;
        let positions = (position.builder().iota(Size::product(&shape))? + start)?;
        self.shaped(self.elements.gather(0, positions)?, &[], &shape)
    }

    /// Each item. The graph is specialised on their number and their shapes.
    pub(super) fn items(&self, g: &'g Builder) -> Result<Vec<Var<'g>>> {
        let count = g.fix_size(&self.count()?)?;
        if count > MAX_NODES as i64 {
            return Err(limits::exceeded("a sequence whose tensors are needed one by one", MAX_NODES, "tensors"));
        }
        let mut items = Vec::new();
        if let Some(shape) = self.sizes.iter().cloned().collect::<Option<Vec<Size>>>() {
            let len = Size::product(&shape);
            for index in 0..count {
                items.push(self.shaped(self.elements.slice(0, &len * index, &len, 1)?, &[], &shape)?);
            }
            return Ok(items);
        }
        let mut start = 0;
        for row in self.table.fix_value()?.to_vec::<i64>()?.chunks(1 + self.sizes.len()) {
            let shape: Vec<Size> = row[1..].iter().map(Size::from).collect();
            items.push(self.shaped(self.elements.slice(0, start, row[0], 1)?, &[], &shape)?);
            start += row[0];
        }
        Ok(items)
    }

    /// The size of the first item along `axis`, which all others must have too.
    fn common_size(&self, axis: usize) -> Result<Var<'g>> {
        let sizes = self.column(1 + axis)?;
        let first = sizes.slice(0, 0, 1, 1)?;
        let differs = (!sizes.equal(first)?)?.reduce(ReduceOp::Max, &[0])?;
        first.asserting_not(differs, "the tensors of the sequence differ in shape")
    }

    fn position_of(&self, axis: i64, added: usize) -> Result<usize> {
        let rank = (self.sizes.len() + added) as i64;
        ensure!((-rank..rank).contains(&axis), "there is no axis {axis} among {rank}");
        Ok(axis.rem_euclid(rank) as usize)
    }

    /// The items along a new axis.
    pub(crate) fn stack(&self, axis: i64) -> Result<Var<'g>> {
        let axis = self.position_of(axis, 1)?;
        let shape = self.shape(|axis| self.common_size(axis))?;
        move_axis(self.shaped(self.elements, &[self.count()?], &shape)?, 0, axis)
    }

    /// The items joined along `axis`.
    pub(crate) fn concat(&self, axis: i64) -> Result<Var<'g>> {
        let axis = self.position_of(axis, 0)?;
        let lens = self.column(1 + axis)?;
        let mut shape = self.shape(|own| if own == axis { lens.sum(&[0]) } else { self.common_size(own) })?;
        if self.sizes[axis].is_some() {
            let stacked = move_axis(self.shaped(self.elements, &[self.count()?], &shape)?, 0, axis)?;
            shape[axis] = &shape[axis] * self.count()?;
            return stacked.reshape(shape);
        }
        if axis == self.major {
            return self.shaped(self.elements, &[], &shape);
        }
        // In the stored order, an item is `[outer, len, inner]`. Each position along the joined axis finds its item.
        let g = lens.builder();
        let order = stored_order(shape.len(), self.major);
        let place = order.iter().take_while(|&&own| own != axis).count();
        let outer = Size::product(order[..place].iter().map(|&own| &shape[own]));
        let inner = Size::product(order[place + 1..].iter().map(|&own| &shape[own]));
        let total = &shape[axis];
        let ends = lens.scan(BinaryOp::Add, 0)?;
        let ones = g.full(DType::I64, lens.shape(), 1)?;
        let marks = g.full(DType::I64, [total + 1], 0)?.scatter(0, ends, ones, Some(BinaryOp::Add))?;
        let items = marks.slice(0, 0, total, 1)?.scan(BinaryOp::Add, 0)?;
        let within = (g.iota(total)? - (ends - lens)?.gather(0, items))?;
        let rows = ((g.iota(&outer)?.unsqueeze(1)? * lens.gather(0, items))? + within)?;
        let starts = ((rows * inner.clone())? + self.starts()?.gather(0, items))?;
        let positions = (starts.reshape(shape![outer, total, 1])? + g.iota(inner))?;
        self.shaped(self.elements.gather(0, positions)?, &[], &shape)
    }
}

impl ListType {
    fn of(item: Var<'_>) -> Self {
        Self { dtype: item.dtype(), sizes: item.shape().iter().map(Size::known).collect(), major: 0 }
    }
}
