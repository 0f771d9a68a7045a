//! Data-parallel training: several replicas of a model, each with some rows of the batch.
//!
//! An all-reduce is an operator of the graph like any other, and its gradient is another all-reduce. So the loss, the
//! batch norms and the gradients are those of the whole batch, and every replica makes the same update.

use std::cell::Cell;
use std::sync::Arc;

use ferrule_runtime::graph::{DType, Error, Operator, Result, Size, Tensor, Var};

use crate::error::ensure;
use crate::net::{Net, Phase};

type AllReduce = dyn Fn(&Tensor) -> ferrule_runtime::Result<Tensor> + Send + Sync;

/// One of several trainers of a model. All must have the same description, and take their steps together.
#[derive(Clone)]
pub struct Replica {
    rank: usize,
    count: usize,
    all_reduce: Arc<AllReduce>,
}

impl Replica {
    /// Replica number `rank` of `count`. `all_reduce` must wait for a tensor from each, and give all of them the same
    /// sum.
    pub fn new(
        rank: usize,
        count: usize,
        all_reduce: impl Fn(&Tensor) -> ferrule_runtime::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { rank, count, all_reduce: Arc::new(all_reduce) }
    }

    /// The all-reduce as an operator of the graph. `tag` identifies it, and its gradient has the negative tag.
    fn operator(&self, tag: i64) -> Operator {
        let forward = self.clone();
        let backward = self.clone();
        Operator::new("SumOverReplicas", |inputs| Ok(inputs[0].clone()))
            .with_function(move |inputs: &[Tensor]| forward.checked_all_reduce(tag, &inputs[0]))
            .with_gradient(move |_, gradient| {
                Ok(vec![Some(gradient.builder().apply(&backward.operator(-tag), &[gradient])?)])
            })
    }

    /// Sums the tags first, so that replicas notice if they are at different all-reduces.
    fn checked_all_reduce(&self, tag: i64, tensor: &Tensor) -> Result<Tensor> {
        let sum = |tensor: &Tensor| (self.all_reduce)(tensor).map_err(|error| Error::Invalid(error.to_string()));
        let are_in_step = sum(&Tensor::scalar(tag))? == Tensor::scalar(tag * self.count as i64);
        ensure!(are_in_step, "the replicas are out of step: they need the same description, on one kind of device");
        sum(tensor)
    }
}

/// A replica, while its graph is being built.
pub(crate) struct ReplicaContext<'g> {
    replica: Replica,
    /// The number of all-reduces so far.
    all_reduces: Cell<i64>,
    /// The batch size of every replica, once it has been needed.
    batch_sizes: Cell<Option<Var<'g>>>,
}

impl ReplicaContext<'_> {
    pub(crate) fn new(replica: Replica) -> Result<Self> {
        ensure!(replica.rank < replica.count, "there is no replica {} among {}", replica.rank, replica.count);
        Ok(Self { replica, all_reduces: Cell::new(0), batch_sizes: Cell::new(None) })
    }
}

impl<'g> Net<'g> {
    /// The sum of a value over all replicas. Without replicas, that is the value itself.
    pub fn all_reduce(&self, value: Var<'g>) -> Result<Var<'g>> {
        let Some(context) = self.replica_context() else { return Ok(value) };
        let tag = context.all_reduces.get() + 1;
        context.all_reduces.set(tag);
        Ok(self.only_in_training(self.g.apply(&context.replica.operator(tag), &[value])?, value))
    }

    /// Sums each value over all replicas in one [`all_reduce`](Self::all_reduce), of a flat bucket of type `dtype`.
    pub(crate) fn all_reduce_bucket(&self, values: Vec<Var<'g>>, dtype: DType) -> Result<Vec<Var<'g>>> {
        if self.replica_context().is_none() {
            return Ok(values);
        }
        let flat = values
            .iter()
            .map(|value| value.cast(dtype)?.reshape([Size::product(&value.shape())]))
            .collect::<Result<Vec<_>>>()?;
        let bucket = self.all_reduce(self.g.concat(&flat, 0)?)?;
        let mut sums = Vec::new();
        let mut start = Size::ZERO;
        for value in values {
            let len = Size::product(&value.shape());
            sums.push(bucket.slice(0, &start, &len, 1)?.reshape(value.shape())?.cast(value.dtype())?);
            start = start + len;
        }
        Ok(sums)
    }

    /// The fraction of the whole batch that this replica has.
    pub(crate) fn batch_fraction(&self, dtype: DType) -> Result<Var<'g>> {
        let Some(sizes) = self.batch_sizes()? else { return self.g.scalar(dtype, 1) };
        sizes.slice(0, self.rank(), 1, 1)?.sum(&[0])?.cast(dtype)? / sizes.sum(&[0])?.cast(dtype)
    }

    /// For a tensor of this local shape, the position of its first element in the whole batch's tensor, as `U32`.
    pub(crate) fn first_element(&self, shape: &[Size]) -> Result<Option<Var<'g>>> {
        let Some(sizes) = self.batch_sizes()? else { return Ok(None) };
        let elements_per_row = Size::product(shape).div_exact(&self.local_batch_size()?).unwrap_or(Size::ZERO);
        let earlier_rows = sizes.slice(0, 0, self.rank(), 1)?.sum(&[0])?;
        (earlier_rows.cast(DType::U32)? * elements_per_row).map(Some)
    }

    /// This replica's rank, or 0 without replicas.
    pub(crate) fn rank(&self) -> usize {
        self.replica_context().map_or(0, |context| context.replica.rank)
    }

    fn replica_context(&self) -> Option<&ReplicaContext<'g>> {
        if let Phase::Training { replica, .. } = &self.shared.phase { replica.as_ref() } else { None }
    }

    fn local_batch_size(&self) -> Result<Size> {
        let size = self.shared.batch_size.borrow().as_ref().map(|size| self.g.simplify(size));
        size.ok_or_else(|| Error::Invalid("a replica needs a batch, which `Net::input` declares".into()))
    }

    /// A vector with the batch size of every replica, or `None` without replicas.
    fn batch_sizes(&self) -> Result<Option<Var<'g>>> {
        let Some(ReplicaContext { replica, batch_sizes, .. }) = self.replica_context() else { return Ok(None) };
        if batch_sizes.get().is_none() {
            let one_hot = Tensor::from_fn(DType::I32, [replica.count], |rank| i64::from(rank == replica.rank))?;
            batch_sizes.set(Some(self.all_reduce((self.g.constant(one_hot) * self.local_batch_size()?)?)?));
        }
        Ok(batch_sizes.get())
    }
}
