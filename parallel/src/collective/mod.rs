//! How ranks talk: between threads, or with the feature `mpi` between processes.
//!
//! ```
//! use ferrule_parallel::collective::{Collectives, threads};
//! use ferrule_runtime::graph::Tensor;
//!
//! let ranks = threads(3).into_iter().map(|all| {
//!     std::thread::spawn(move || all.all_reduce(&Tensor::vector(vec![all.rank() as i32, 10])))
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
#[cfg(feature = "mpi")]
mod progress;
mod subgroup;
pub(crate) mod tensors;

use ferrule_runtime::Result;
use ferrule_runtime::graph::Tensor;
use ferrule_runtime::tensor_core::split_range;

pub(crate) use self::endpoint::named_threads;
pub use self::endpoint::{Endpoint, threads};
#[cfg(feature = "mpi")]
pub use self::mpi::Mpi;
pub(crate) use self::subgroup::{Group, Traffic};
use self::tensors::{join, part, sum};

/// Up to this size, one round of messages beats less traffic.
const SMALL_BYTES: usize = 16 << 10;

/// One rank's view of a group. All ranks must make the same collective calls in the same order.
///
/// Sums are taken in the order of the ranks, so that each gets the same bits.
pub trait Collectives: Send + Sync {
    /// This rank's number.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Sends a tensor to a rank, which may be this one. It does not wait for the receiver.
    fn send(&self, to: usize, tensor: &Tensor) -> Result<()>;

    /// The next tensor from a rank. If any rank has failed, or that one has ended, the error names it.
    fn receive(&self, from: usize) -> Result<Tensor>;

    /// The tensor of the rank `root`. The others' are ignored.
    fn broadcast(&self, root: usize, tensor: &Tensor) -> Result<Tensor> {
        if self.rank() == root {
            for to in 0..self.size() {
                self.send(to, tensor)?;
            }
        }
        self.receive(root)
    }

    /// All ranks' tensors, joined along an axis in which they may differ.
    fn all_gather(&self, tensor: &Tensor, axis: usize) -> Result<Tensor> {
        join(&exchange(self, |_| Ok(tensor.clone()))?, axis)
    }

    /// This rank's share, along an axis, of the sum of all ranks' tensors. Earlier ranks get the longer shares.
    fn reduce_scatter(&self, tensor: &Tensor, axis: usize) -> Result<Tensor> {
        let len = tensor.shape().get(axis).copied().unwrap_or(0);
        sum(&exchange(self, |to| part(tensor, axis, split_range(len, self.size(), to)))?)
    }

    /// The sum of all ranks' tensors.
    fn all_reduce(&self, tensor: &Tensor) -> Result<Tensor> {
        if self.size() <= 2 || tensor.bytes().len() <= SMALL_BYTES {
            return sum(&exchange(self, |_| Ok(tensor.clone()))?);
        }
        let own = self.reduce_scatter(&tensor.reshape([tensor.len()])?, 0)?;
        Ok(self.all_gather(&own, 0)?.reshape(tensor.shape())?)
    }
}

/// Sends each rank its tensor, and gives what each has sent here.
pub(crate) fn exchange(
    all: &(impl Collectives + ?Sized),
    for_rank: impl Fn(usize) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    for to in 0..all.size() {
        all.send(to, &for_rank(to)?)?;
    }
    (0..all.size()).map(|from| all.receive(from)).collect()
}

#[cfg(test)]
mod tests;
