//! Data-parallel training: several replicas of a model, each with some rows of the batch.
//!
//! An all-reduce is an operator of the graph like any other, and its gradient is another all-reduce. So the loss, the
//! batch norms and the gradients are those of the whole batch, and every replica makes the same update.
//!
//! The gradients are summed in buckets, each as soon as the backward pass has made it, and beside the rest of that pass. So does
//! PyTorch's `DistributedDataParallel`.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use ferrule_runtime::graph::{DType, Error, Operator, Result, Shape, Size, Tensor, Type, Var};
use ferrule_runtime::{Communication, Data};

use crate::all_reduce::AllReduceThread;
use crate::error::ensure;
use crate::net::{Net, Phase};

/// The gradients make about so many buckets. Each cuts the backward pass, whose values must then be stored.
const BUCKETS: usize = 4;
const MIN_BUCKET_BYTES: usize = 1 << 20;

type AllReduce = dyn Fn(&Tensor) -> ferrule_runtime::Result<Tensor> + Send + Sync;

/// One of several trainers of a model. All must have the same description, and take their steps together.
#[derive(Clone)]
pub struct Replica {
    rank: usize,
    count: usize,
    all_reduce: Arc<AllReduce>,
    thread: Arc<AllReduceThread>,
}

impl Replica {
    /// Replica number `rank` of `count`. `all_reduce` must wait for a tensor from each, and give all of them the same
    /// sum. It is called on a thread of the replica's own.
    pub fn new(
        rank: usize,
        count: usize,
        all_reduce: impl Fn(&Tensor) -> ferrule_runtime::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { rank, count, all_reduce: Arc::new(all_reduce), thread: Arc::default() }
    }

    /// The all-reduce as an operator of the graph. `tag` identifies it, and its gradient has the negative tag.
    fn operator(&self, tag: i64) -> Operator {
        let forward = self.clone();
        let backward = self.clone();
        let start = move |inputs: &[Data]| {
            let tensor = inputs[0].to_host()?;
            forward.start_all_reduce(tag, tensor.dtype(), tensor.shape().clone(), move || Ok(tensor))
        };
        Operator::new("SumOverReplicas", |inputs| Ok(inputs[0].clone()))
            .with_kernel(Communication::on_host(start))
            .with_gradient(move |_, gradient| {
                Ok(vec![Some(gradient.builder().apply(&backward.operator(-tag), &[gradient])?)])
            })
    }

    /// The all-reduce of a flat bucket. Each of its `parts` has a length, and is either the next input or zeros.
    fn bucket_operator(&self, tag: i64, dtype: DType, parts: Vec<BucketPart>) -> Operator {
        let replica = self.clone();
        let len: usize = parts.iter().map(|part| part.len).sum();
        let start = move |inputs: &[Data]| {
            let mut inputs = inputs.iter();
            let mut flat = Vec::new();
            for &BucketPart { len, is_given } in &parts {
                flat.push(match if is_given { inputs.next() } else { None } {
                    Some(input) => input.to_host()?.reshape([len])?,
                    None => Tensor::zeros(dtype, [len])?,
                });
            }
            replica.start_all_reduce(tag, dtype, [len].into(), move || Ok(Tensor::concat(&flat, 0)?))
        };
        Operator::new("SumOverReplicas", move |_| Ok(Type::new(dtype, [Size::from(len)])))
            .with_kernel(Communication::on_host(start))
    }

    /// Sums the tags first, so that replicas notice if they are at different all-reduces.
    fn start_all_reduce(
        &self,
        tag: i64,
        dtype: DType,
        shape: Shape,
        operand: impl FnOnce() -> ferrule_runtime::Result<Tensor> + Send + 'static,
    ) -> ferrule_runtime::Result<Data> {
        let sum = self.all_reduce.clone();
        let expected = Tensor::scalar(tag * self.count as i64);
        self.thread.start(dtype, shape, move || {
            if sum(&Tensor::scalar(tag))? != expected {
                let reason = "the replicas are out of step: they need the same description, on one kind of device";
                return Err(ferrule_runtime::Error::Input(reason.into()));
            }
            sum(&operand()?)
        })
    }
}

struct BucketPart {
    len: usize,
    is_given: bool,
}

/// The number of elements of a parameter, or of its gradient.
fn elements(value: Var<'_>) -> usize {
    value.ty().elements().unwrap_or(0) as usize
}

/// Consecutive values that make a bucket, the last ones first, as the backward pass makes them.
fn buckets(values: &[Var<'_>], dtype: DType) -> Vec<Range<usize>> {
    let total: usize = values.iter().copied().map(elements).sum();
    let min_len = (total / BUCKETS).max(MIN_BUCKET_BYTES / dtype.bytes());
    let mut buckets = Vec::new();
    let mut end = values.len();
    let mut len = 0;
    for (start, &value) in values.iter().enumerate().rev() {
        len += elements(value);
        if len >= min_len || start == 0 {
            buckets.push(start..end);
            end = start;
            len = 0;
        }
    }
    buckets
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

    fn next_tag(&self) -> i64 {
        self.all_reduces.set(self.all_reduces.get() + 1);
        self.all_reduces.get()
    }

    /// The sums of values with the types of `like`, of which this replica has those that are `given`, and zeros for the others.
    /// It starts once `after` has been computed too.
    fn sum_bucket<'g>(
        &self,
        like: &[Var<'g>],
        given: &[Option<Var<'g>>],
        after: Option<Var<'g>>,
        dtype: DType,
    ) -> Result<Vec<Var<'g>>> {
        let part = |(&like, given): (&Var<'g>, &Option<Var<'g>>)| BucketPart {
            len: elements(like),
            is_given: given.is_some(),
        };
        let operator = self.replica.bucket_operator(self.next_tag(), dtype, like.iter().zip(given).map(part).collect());
        let mut inputs = given.iter().flatten().map(|value| value.cast(dtype)).collect::<Result<Vec<_>>>()?;
        inputs.extend(after);
        let bucket = like[0].builder().apply(&operator, &inputs)?;
        let mut sums = Vec::new();
        let mut start = 0;
        for &value in like {
            sums.push(bucket.slice(0, start, elements(value), 1)?.reshape(value.shape())?.cast(value.dtype())?);
            start += elements(value);
        }
        Ok(sums)
    }
}

impl<'g> Net<'g> {
    /// The sum of a value over all replicas. Without replicas, that is the value itself.
    pub fn all_reduce(&self, value: Var<'g>) -> Result<Var<'g>> {
        let Some(context) = self.replica_context() else { return Ok(value) };
        Ok(self.only_in_training(self.g.apply(&context.replica.operator(context.next_tag()), &[value])?, value))
    }

    /// Sums gradients, in the order of their parameters, over all replicas. The buckets have the type `dtype`.
    pub(crate) fn all_reduce_gradients(&self, mut values: Vec<Var<'g>>, dtype: DType) -> Result<Vec<Var<'g>>> {
        let Some(context) = self.replica_context() else { return Ok(values) };
        for bucket in buckets(&values, dtype) {
            let own = &mut values[bucket];
            let given: Vec<_> = own.iter().copied().map(Some).collect();
            let sums = context.sum_bucket(own, &given, None, dtype)?;
            own.copy_from_slice(&sums);
        }
        Ok(values)
    }

    /// For each of the `parameters`, whether this replica keeps its optimiser's state when that is sharded. The largest go first,
    /// each to the replica that has least. `None` without replicas.
    pub(crate) fn owned(&self, parameters: &[Var<'g>]) -> Option<Vec<bool>> {
        let Replica { rank, count, .. } = self.replica_context()?.replica;
        let mut by_size: Vec<usize> = (0..parameters.len()).collect();
        by_size.sort_by_key(|&position| std::cmp::Reverse(elements(parameters[position])));
        let mut loads = vec![0; count];
        let mut is_owned = vec![false; parameters.len()];
        for position in by_size {
            let owner = (0..count).min_by_key(|&owner| loads[owner])?;
            loads[owner] += elements(parameters[position]);
            is_owned[position] = owner == rank;
        }
        Some(is_owned)
    }

    /// The next value of each of the `parameters`, which just one replica has `updated`. It is exchanged `after` that is known.
    pub(crate) fn share_updates(
        &self,
        parameters: &[Var<'g>],
        updated: &[Option<Var<'g>>],
        after: Var<'g>,
        dtype: DType,
    ) -> Result<Vec<Var<'g>>> {
        let context = self.replica_context().ok_or_else(|| Error::Invalid("only replicas share updates".into()))?;
        context.sum_bucket(parameters, updated, Some(after), dtype)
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
