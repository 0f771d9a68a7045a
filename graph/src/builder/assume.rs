//! Questions about symbolic sizes.
//!
//! Each has an answer. It is proved if possible; if not, it is read off the example; without one, the usual case
//! is assumed. An answer that is not proved becomes a guard, which [`Graph::bind`](crate::Graph::bind) checks.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::Builder;
use crate::ir::NodeData;
use crate::size::{Guard, Relation, Symbol};
use crate::{Error, Result, Shape, Size};

/// A symbol stays where replacing it could make a size longer than this: each of a chain of them might square it.
const MAX_SUBSTITUTED_COMPLEXITY: usize = 1024;

const USES_PER_BUCKET: usize = 256;

impl Builder {
    /// Whether two sizes are equal, assuming that they are if nothing tells. From then on they are one size.
    pub fn assume_equal(&self, a: impl Into<Size>, b: impl Into<Size>) -> bool {
        let a = self.simplify(&a.into());
        let b = self.simplify(&b.into());
        let equal = self.answer(&a, Relation::Equal, &b);
        if equal && a != b {
            self.equate(&a, &b);
        }
        equal
    }

    /// Whether two sizes differ, assuming that they do if nothing tells.
    pub fn assume_unequal(&self, a: impl Into<Size>, b: impl Into<Size>) -> bool {
        let a = self.simplify(&a.into());
        let b = self.simplify(&b.into());
        self.answer(&a, Relation::Unequal, &b) || !self.assume_equal(a, b)
    }

    /// Whether `a ≤ b`, assuming so if nothing tells.
    pub fn assume_at_most(&self, a: impl Into<Size>, b: impl Into<Size>) -> bool {
        self.answer(&self.simplify(&a.into()), Relation::AtMost, &self.simplify(&b.into()))
    }

    /// The value of a size on which the graph's form depends. The graph will hold only for that value.
    ///
    /// # Errors
    /// [`Error::NeedsExample`] if the size is symbolic and the builder has no example.
    pub fn fix_size(&self, size: &Size) -> Result<i64> {
        let size = self.simplify(size);
        let value = size.known().or_else(|| self.size_in_example(&size)).ok_or(Error::NeedsExample)?;
        self.assume_equal(size, value);
        Ok(value)
    }

    /// `size` with what has been assumed equal since it was made taken into account.
    pub fn simplify(&self, size: &Size) -> Size {
        let substitutions = &self.0.borrow().substitutions.sizes;
        if substitutions.is_empty() {
            size.clone()
        } else {
            size.substitute(&|symbol| substitutions.get(&symbol.id).cloned())
        }
    }

    /// `shape` for a message: in numbers, where an example gives them.
    pub fn display_shape(&self, shape: &[Size]) -> Shape<Size> {
        shape.iter().map(|size| self.display_size(size)).collect()
    }

    pub(super) fn display_size(&self, size: &Size) -> Size {
        self.size_in_example(size).map_or_else(|| size.clone(), Size::from)
    }

    pub(super) fn simplify_shape(&self, shape: &[Size]) -> Shape<Size> {
        shape.iter().map(|size| self.simplify(size)).collect()
    }

    /// The one size that stands for both, if they are equal.
    pub(super) fn unified(&self, a: &Size, b: &Size) -> Option<Size> {
        if a == b {
            return Some(a.clone());
        }
        self.assume_equal(a, b).then(|| {
            let a = self.simplify(a);
            let b = self.simplify(b);
            if b.complexity() < a.complexity() { b } else { a }
        })
    }

    fn size_in_example(&self, size: &Size) -> Option<i64> {
        size.eval(&self.0.borrow().example.as_ref()?.1)
    }

    pub(super) fn answer(&self, left: &Size, usual: Relation, right: &Size) -> bool {
        if let Some(proved) = usual.decided(left, right) {
            return proved;
        }
        let seen =
            self.size_in_example(left).zip(self.size_in_example(right)).map(|(left, right)| usual.holds(left, right));
        let state = &mut *self.0.borrow_mut();
        let fact = |relation: Relation| (left.clone(), relation, right.clone());
        let holds = seen.unwrap_or_else(|| !state.assumed.contains(&fact(usual.negated())));
        let relation = if holds { usual } else { usual.negated() };
        if state.assumed.insert(fact(relation)) {
            let origin = state.origins.first().cloned();
            state.graph.guards.push(Guard { left: left.clone(), relation, right: right.clone(), origin });
        }
        holds
    }

    /// Replaces a symbol by the size that it equals in every type, so that passes see equal shapes as equal.
    fn equate(&self, a: &Size, b: &Size) {
        let state = &mut *self.0.borrow_mut();
        // A symbol may only give way to others that are bound no later than itself.
        let time = |symbol: &Symbol| state.graph.deferred_symbols.get(&symbol.id);
        let replaceable = |size: &Size, by: &Size| -> Option<(Symbol, Size)> {
            let symbol = size.as_symbol()?;
            let is_sound = by.symbols().iter().all(|other| other != symbol && time(other) <= time(symbol));
            is_sound.then(|| (symbol.clone(), by.clone()))
        };
        let choices = [replaceable(a, b), replaceable(b, a)];
        state.substitutions.index_new_nodes(&state.graph.nodes);
        // The later symbol gives way, unless that rewrites many more types.
        let rank =
            |(symbol, _): &(Symbol, Size)| (Reverse(state.substitutions.uses(symbol) / USES_PER_BUCKET), symbol.id);
        let Some((old, new)) = choices.into_iter().flatten().max_by_key(rank) else { return };
        state.substitutions.insert(&old, new, &mut state.graph.nodes);
    }
}

/// The symbols that are assumed equal to other sizes, and where the others stand.
#[derive(Default)]
pub(super) struct Substitutions {
    /// By the symbol's id. No size here holds such a symbol.
    sizes: HashMap<usize, Size>,
    /// What holds each symbol, by its id.
    uses: HashMap<usize, HashSet<SymbolUse>>,
    /// The number of nodes that `uses` covers.
    indexed: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum SymbolUse {
    /// The type of the node at this position.
    Node(usize),
    /// The size that stands for the symbol with this id.
    Symbol(usize),
}

impl Substitutions {
    /// Notes the symbols of the nodes that are new.
    fn index_new_nodes(&mut self, nodes: &[NodeData]) {
        for (position, node) in nodes.iter().enumerate().skip(self.indexed) {
            for symbol in Size::symbols_in(&node.ty.shape) {
                self.uses.entry(symbol.id).or_default().insert(SymbolUse::Node(position));
            }
        }
        self.indexed = nodes.len();
    }

    fn uses(&self, symbol: &Symbol) -> usize {
        self.uses.get(&symbol.id).map_or(0, HashSet::len)
    }

    /// All `nodes` must have been filed.
    fn insert(&mut self, old: &Symbol, new: Size, nodes: &mut [NodeData]) {
        let longest = |user: &SymbolUse| match user {
            SymbolUse::Node(position) => nodes[*position].ty.shape.iter().map(Size::complexity).max(),
            SymbolUse::Symbol(id) => self.sizes.get(id).map(Size::complexity),
        };
        let mut lengths = self.uses.get(&old.id).into_iter().flatten().filter_map(longest);
        if new.complexity() > 1 && lengths.any(|length| length * new.complexity() > MAX_SUBSTITUTED_COMPLEXITY) {
            return;
        }
        let mut uses = self.uses.remove(&old.id).unwrap_or_default();
        let replace = |size: &mut Size| *size = size.substitute(&|symbol| (symbol == old).then(|| new.clone()));
        for user in &uses {
            match user {
                SymbolUse::Node(position) => nodes[*position].ty.shape.iter_mut().for_each(replace),
                SymbolUse::Symbol(id) => self.sizes.get_mut(id).into_iter().for_each(replace),
            }
        }
        uses.insert(SymbolUse::Symbol(old.id));
        for symbol in Size::symbols_in([&new]) {
            self.uses.entry(symbol.id).or_default().extend(&uses);
        }
        self.sizes.insert(old.id, new);
    }
}
