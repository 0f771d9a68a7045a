//! Collective communication (all-reduce, all-gather, reduce-scatter, broadcast) and point-to-point messages: between
//! threads or, with the feature `mpi`, between processes.
//!
//! ```
//! use ferrule_parallel::collective::{Collectives, threads};
//! use ferrule_runtime::graph::Tensor;
//!
//! let ranks = threads(3).into_iter().map(|world| {
//!     std::thread::spawn(move || world.all_reduce(&Tensor::vector(vec![world.rank() as i32, 10])))
//! });
//! for rank in ranks.collect::<Vec<_>>() {
//!     assert_eq!(rank.join().unwrap()?, Tensor::vector(vec![3, 30]));
//! }
//! # Ok::<(), ferrule_runtime::Error>(())
//! ```

mod endpoint;
mod mailbox;
#[cfg(feature = "mpi")]
mod mpi;
mod subgroup;
mod tensors;
mod traffic;
mod turns;

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::tensor_core::split_range;
use ferrule_runtime::{Error, Result};

pub(crate) use self::endpoint::named_threads;
pub use self::endpoint::{Endpoint, threads};
pub(crate) use self::mailbox::PeerError;
#[cfg(feature = "mpi")]
pub use self::mpi::Mpi;
pub(crate) use self::subgroup::Subgroup;
use self::tensors::{concat, slice, sum};
pub(crate) use self::traffic::{Traffic, all_reduce_traffic};
pub(crate) use self::turns::Abandoned;

/// Up to this size, latency matters more than bandwidth, so an all-reduce sends whole tensors in one step.
const MAX_ONE_STEP_BYTES: usize = 64 << 10;

/// One rank's communicator. All ranks must make the same collective calls in the same order.
///
/// Sums are taken in the order of the ranks, so every rank gets the same bits.
pub trait Collectives: Send + Sync {
    /// This rank's number.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Sends a tensor to a rank, which may be this one. It does not wait for the receiver.
    fn send(&self, to: usize, tensor: &Tensor) -> Result<()>;

    /// The next tensor from a rank. If any rank has failed, or that one has ended, the error names it.
    fn receive(&self, from: usize) -> Result<Tensor>;

    /// Gives every rank the tensor of the rank `root`. The other ranks' tensors are ignored.
    fn broadcast(&self, root: usize, tensor: &Tensor) -> Result<Tensor> {
        if self.rank() == root {
            for to in 0..self.size() {
                self.send(to, tensor)?;
            }
        }
        self.receive(root)
    }

    /// All ranks' tensors, concatenated along an axis. Their sizes along it may differ.
    fn all_gather(&self, tensor: &Tensor, axis: usize) -> Result<Tensor> {
        concat(&all_to_all(self, |_| Ok(tensor.clone()))?, axis)
    }

    /// This rank's slice, along an axis, of the sum of all ranks' tensors. Earlier ranks get the longer slices.
    fn reduce_scatter(&self, tensor: &Tensor, axis: usize) -> Result<Tensor> {
        let len = tensor.shape().get(axis).copied().unwrap_or(0);
        sum(&all_to_all(self, |to| slice(tensor, axis, split_range(len, self.size(), to)))?)
    }

    /// The sum of all ranks' tensors.
    fn all_reduce(&self, tensor: &Tensor) -> Result<Tensor> {
        all_reduce_by_sends(self, tensor)
    }
}

/// Whether an all-reduce of so many bytes sends whole tensors in one step. Otherwise it is a reduce-scatter and an all-gather.
fn takes_one_step(bytes: usize, ranks: usize) -> bool {
    ranks <= 2 || bytes <= MAX_ONE_STEP_BYTES
}

fn all_reduce_by_sends(group: &(impl Collectives + ?Sized), tensor: &Tensor) -> Result<Tensor> {
    if takes_one_step(tensor.bytes().len(), group.size()) {
        return sum(&all_to_all(group, |_| Ok(tensor.clone()))?);
    }
    let shard = group.reduce_scatter(&tensor.reshape([tensor.len()])?, 0)?;
    Ok(group.all_gather(&shard, 0)?.reshape(tensor.shape())?)
}

/// Sends each rank the tensor that `for_rank` gives, and returns what each has sent to this one.
///
/// Its own tensor is not sent, since that could overtake the sum of an all-reduce that is under way.
pub(crate) fn all_to_all(
    group: &(impl Collectives + ?Sized),
    for_rank: impl Fn(usize) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let rank = group.rank();
    for to in (0..group.size()).filter(|&to| to != rank) {
        group.send(to, &for_rank(to)?)?;
    }
    (0..group.size()).map(|from| if from == rank { for_rank(rank) } else { group.receive(from) }).collect()
}

/// Whether it is a device's error with a cause of this type.
pub(crate) fn is_caused_by<Cause: std::error::Error + 'static>(error: &Error) -> bool {
    matches!(error, Error::Device { cause, .. } if cause.is::<Cause>())
}

#[cfg(test)]
mod tests;
