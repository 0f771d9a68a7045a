//! The weight store: a device's packed weights, which all executables on it share.
//!
//! The variants of a model, the bodies of its branches and loops, and all sessions for it are compiled one by one. They
//! still hold each weight once, because a backend looks it up here before it packs it.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock, Weak};

use ferrule_graph::tensor_core::sync::Mutex;
use ferrule_graph::{Bindings, Node, Op};
use xxhash_rust::xxh3::Xxh3;

use crate::Budget;
use crate::schedule::{Buffer, Operand, Schedule, Storage};

/// No model can know it, and so none can be made to collide with another's weights.
static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));

/// The identity of a weight: a hash of its *recipe*, which is the tensors that it is made of and the steps that make
/// it. Finding it neither computes the weight nor reads a mapped file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId(u128);

impl WeightId {
    /// The identity of a buffer's contents, if it is a weight.
    pub fn of(buffer: &Buffer) -> Option<Self> {
        if !buffer.is_weight() {
            return None;
        }
        let mut hasher = Xxh3::with_seed(*SEED);
        match &buffer.storage {
            Storage::Constant(tensor) => tensor.identify(&mut hasher),
            Storage::Derived(recipe) => {
                for node in recipe.nodes() {
                    (node.ty(), node.inputs().map(Node::index).collect::<Vec<_>>()).hash(&mut hasher);
                    match node.op() {
                        Op::Constant(tensor) => tensor.identify(&mut hasher),
                        op => op.hash(&mut hasher),
                    }
                }
            }
            Storage::Input(_) | Storage::Output(_) | Storage::Scratch => {}
        }
        Some(Self(hasher.digest128()))
    }

    /// The identity of some operands together, such as the parts of quantised weights, if all are weights.
    pub fn of_operands(schedule: &Schedule, operands: &[Operand]) -> Option<Self> {
        let mut hasher = Xxh3::with_seed(*SEED);
        for operand in operands {
            (Self::of(&schedule.buffers[operand.buffer])?, operand.bind(&Bindings::default()).ok()?).hash(&mut hasher);
        }
        Some(Self(hasher.digest128()))
    }
}

/// Packed weights by their identity and by the backend's description of their `Packing`.
///
/// It keeps nothing alive: a weight is freed with the last executable that reads it. Weights are shared only under one
/// [`Budget`], so that each budget counts all that its sessions hold.
///
/// ```
/// use std::sync::Arc;
/// use ferrule_runtime::graph::{Builder, DType, Tensor};
/// use ferrule_runtime::schedule::Schedule;
/// use ferrule_runtime::{WeightId, WeightStore};
///
/// let g = Builder::new();
/// g.output("y", (g.input("x", DType::F32, [2])? * g.constant(Tensor::vector(vec![1.0f32, 2.0])))?)?;
/// let schedule = Schedule::new(&g.finish(), true, |_| false)?;
/// let id = schedule.buffers.iter().find_map(WeightId::of).unwrap();
///
/// let store = WeightStore::<&str, Vec<f32>>::default();
/// let packed = Arc::new(vec![2.0, 1.0]);
/// store.insert(id, "reversed", &packed);
/// assert_eq!(store.get(id, "reversed"), Some(packed));
/// assert_eq!(store.get(id, "reversed"), None, "its last user is gone");
/// # Ok::<(), ferrule_runtime::Error>(())
/// ```
pub struct WeightStore<Packing, Packed> {
    entries: Mutex<HashMap<Key<Packing>, Weak<Packed>>>,
}

type Key<Packing> = (WeightId, Packing, Option<Budget>);

impl<Packing, Packed> Default for WeightStore<Packing, Packed> {
    fn default() -> Self {
        Self { entries: Mutex::default() }
    }
}

impl<Packing: Eq + Hash, Packed> WeightStore<Packing, Packed> {
    /// The weight in this packing, if an executable still holds it.
    pub fn get(&self, id: WeightId, packing: Packing) -> Option<Arc<Packed>> {
        self.entries.lock().get(&(id, packing, Budget::current()))?.upgrade()
    }

    /// Offers a weight that has just been packed to later executables.
    pub fn insert(&self, id: WeightId, packing: Packing, packed: &Arc<Packed>) {
        let mut entries = self.entries.lock();
        if entries.len() == entries.capacity() {
            entries.retain(|_, packed| packed.strong_count() > 0);
            let live = entries.len();
            entries.reserve(live);
        }
        entries.insert((id, packing, Budget::current()), Arc::downgrade(packed));
    }
}
