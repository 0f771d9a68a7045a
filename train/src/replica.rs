//! Training on several devices, each with some rows of the batch.
//!
//! A sum over the replicas is an operator of the graph like any other, whose gradient is again such a sum. So the loss, the
//! batch norms and the gradients are those of the whole batch, and every replica makes the same update.

use std::cell::Cell;
use std::sync::Arc;

use ferrule_runtime::graph::{DType, Error, Operator, Result, Size, Tensor, Var};

use crate::error::ensure;
use crate::net::{Net, Purpose};

type Sum = dyn Fn(&Tensor) -> ferrule_runtime::Result<Tensor> + Send + Sync;

/// One of several trainers of a model. All must be described alike, and take their steps together.
#[derive(Clone)]
pub struct Replica {
    rank: usize,
    count: usize,
    sum: Arc<Sum>,
}

impl Replica {
    /// Number `rank` of `count`. `sum` waits for a tensor from each, and gives all the same sum.
    pub fn new(
        rank: usize,
        count: usize,
        sum: impl Fn(&Tensor) -> ferrule_runtime::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { rank, count, sum: Arc::new(sum) }
    }

    /// The sum as an operator. Its `tag` goes ahead, so that replicas which are not at the same sum notice.
    fn operator(&self, tag: i64) -> Operator {
        let own = self.clone();
        let backwards = self.clone();
        let exchange = move |inputs: &[Tensor]| {
            let sum = |tensor: &Tensor| (own.sum)(tensor).map_err(|error| Error::Invalid(error.to_string()));
            let agree = sum(&Tensor::scalar(tag))? == Tensor::scalar(tag * own.count as i64);
            ensure!(agree, "the replicas are out of step: they need the same description, on one kind of device");
            sum(&inputs[0])
        };
        Operator::new("SumOverReplicas", |inputs| Ok(inputs[0].clone())).with_function(exchange).with_gradient(
            move |_, gradient| Ok(vec![Some(gradient.builder().apply(&backwards.operator(-tag), &[gradient])?)]),
        )
    }
}

/// A replica, while its graph is built.
pub(crate) struct Exchanges<'g> {
    replica: Replica,
    made: Cell<i64>,
    /// The rows of each replica, once they are needed.
    rows: Cell<Option<Var<'g>>>,
}

impl Exchanges<'_> {
    pub(crate) fn new(replica: Replica) -> Result<Self> {
        ensure!(replica.rank < replica.count, "there is no replica {} among {}", replica.rank, replica.count);
        Ok(Self { replica, made: Cell::new(0), rows: Cell::new(None) })
    }
}

impl<'g> Net<'g> {
    /// The sum of a value over all replicas, which without any is the value itself.
    pub fn all_reduce(&self, value: Var<'g>) -> Result<Var<'g>> {
        let Some(exchanges) = self.exchanges() else { return Ok(value) };
        exchanges.made.set(exchanges.made.get() + 1);
        self.g.apply(&exchanges.replica.operator(exchanges.made.get()), &[value])
    }

    /// Like [`all_reduce`](Self::all_reduce) for each value, in one exchange.
    pub(crate) fn totals(&self, values: Vec<Var<'g>>, dtype: DType) -> Result<Vec<Var<'g>>> {
        if self.exchanges().is_none() {
            return Ok(values);
        }
        let flat = values
            .iter()
            .map(|value| value.cast(dtype)?.reshape([Size::product(&value.shape())]))
            .collect::<Result<Vec<_>>>()?;
        let all = self.all_reduce(self.g.concat(&flat, 0)?)?;
        let mut start = Size::ZERO;
        let part = |value: Var<'g>| {
            let len = Size::product(&value.shape());
            start = &start + &len;
            all.slice(0, &start - &len, len, 1)?.reshape(value.shape())?.cast(value.dtype())
        };
        values.into_iter().map(part).collect()
    }

    /// This replica's share of the batch's rows.
    pub(crate) fn share(&self, dtype: DType) -> Result<Var<'g>> {
        let Some((rank, rows)) = self.rows_of_each()? else { return self.g.scalar(dtype, 1) };
        rows.slice(0, rank, 1, 1)?.sum(&[0])?.cast(dtype)? / rows.sum(&[0])?.cast(dtype)
    }

    /// How many elements of a tensor that has this shape here lie with earlier replicas, as `U32`.
    pub(crate) fn first_element(&self, shape: &[Size]) -> Result<Option<Var<'g>>> {
        let Some((rank, rows)) = self.rows_of_each()? else { return Ok(None) };
        let each = Size::product(shape).div_exact(&self.own_rows()?).unwrap_or(Size::ZERO);
        (rows.slice(0, 0, rank, 1)?.sum(&[0])?.cast(DType::U32)? * each).map(Some)
    }

    /// This replica's number, which is 0 without any.
    pub(crate) fn rank(&self) -> usize {
        self.exchanges().map_or(0, |exchanges| exchanges.replica.rank)
    }

    fn exchanges(&self) -> Option<&Exchanges<'g>> {
        if let Purpose::Training { exchanges, .. } = &self.purpose { exchanges.as_ref() } else { None }
    }

    fn own_rows(&self) -> Result<Size> {
        let rows = self.rows.borrow().as_ref().map(|rows| self.g.simplify(rows));
        rows.ok_or_else(|| Error::Invalid("a replica needs a batch, which `Net::input` declares".into()))
    }

    /// This replica's rank, and the number of rows of each.
    fn rows_of_each(&self) -> Result<Option<(usize, Var<'g>)>> {
        let Some(Exchanges { replica, rows, .. }) = self.exchanges() else { return Ok(None) };
        if rows.get().is_none() {
            let is_own = Tensor::from_fn(DType::I32, [replica.count], |rank| i64::from(rank == replica.rank))?;
            rows.set(Some(self.all_reduce((self.g.constant(is_own) * self.own_rows()?)?)?));
        }
        Ok(rows.get().map(|rows| (replica.rank, rows)))
    }
}
