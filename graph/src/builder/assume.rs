//! Comparing symbolic sizes.
//!
//! A comparison always has an answer. It is proved if possible. If not, it is evaluated on the builder's example, and
//! without an example the usual case is assumed. An answer that is not proved becomes a guard, which
//! [`Graph::bind`](crate::Graph::bind) checks in each call.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::Builder;
use crate::ir::NodeData;
use crate::size::{Guard, Relation, Symbol};
use crate::{Error, Result, Shape, Size};

/// A symbol is not substituted if that could make a size more complex than this. Each substitution in a chain might
/// square the complexity.
const MAX_SUBSTITUTED_COMPLEXITY: usize = 1024;

/// Symbols whose numbers of uses fall in one bucket of this width count as equally costly to substitute.
const USES_PER_BUCKET: usize = 256;

impl Builder {
    /// Whether two sizes are equal. If that cannot be decided, it is assumed and guarded, and from then on the two are
    /// one size.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let rows = g.symbol("rows");
    /// let columns = g.symbol("columns");
    /// g.output("y", g.input("x", DType::F32, shape![rows, columns])?)?;
    /// assert!(g.assume_equal(&rows, &columns));
    /// let graph = g.finish();
    /// assert!(graph.bind(&[Tensor::zeros(DType::F32, [2, 2])?]).is_ok());
    /// assert!(graph.bind(&[Tensor::zeros(DType::F32, [2, 3])?]).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn assume_equal(&self, a: impl Into<Size>, b: impl Into<Size>) -> bool {
        let a = self.simplify(&a.into());
        let b = self.simplify(&b.into());
        let equal = self.answer(&a, Relation::Equal, &b);
        if equal && a != b {
            self.equate(&a, &b);
        }
        equal
    }

    /// Whether two sizes differ. If that cannot be decided, it is assumed and guarded.
    pub fn assume_unequal(&self, a: impl Into<Size>, b: impl Into<Size>) -> bool {
        let a = self.simplify(&a.into());
        let b = self.simplify(&b.into());
        self.answer(&a, Relation::Unequal, &b) || !self.assume_equal(a, b)
    }

    /// Whether `a ≤ b`. If that cannot be decided, it is assumed and guarded.
    pub fn assume_at_most(&self, a: impl Into<Size>, b: impl Into<Size>) -> bool {
        self.answer(&self.simplify(&a.into()), Relation::AtMost, &self.simplify(&b.into()))
    }

    /// Specialises the graph on the value of a size, and returns that value. Use it where the graph's structure depends
    /// on the size. A guard then rejects calls with another value.
    ///
    /// # Errors
    /// [`Error::NeedsExample`] if the size is symbolic and the builder has no example.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let example = Example::from([("x".to_owned(), Tensor::vector(vec![1, 2, 3]))]);
    /// let g = Builder::for_example(&example);
    /// let x = g.input("x", DType::I32, [g.symbol("n")])?;
    /// assert_eq!(g.fix_size(&x.size(0)?)?, 3);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("specialise", "specialize"))]
    pub fn fix_size(&self, size: &Size) -> Result<i64> {
        let size = self.simplify(size);
        let value = size.known().or_else(|| self.size_in_example(&size));
        self.check_example()?;
        let value = value.ok_or(Error::NeedsExample)?;
        self.assume_equal(size, value);
        Ok(value)
    }

    /// `size`, simplified by the equalities that have been assumed since it was made.
    pub fn simplify(&self, size: &Size) -> Size {
        let substitutions = &self.0.borrow().substitutions.sizes;
        if substitutions.is_empty() {
            size.clone()
        } else {
            size.substitute(&|symbol| substitutions.get(&symbol.id).cloned())
        }
    }

    /// `shape` as an error message should show it: with the example's numbers for its symbols, if there is an example.
    pub fn display_shape(&self, shape: &[Size]) -> Shape<Size> {
        shape.iter().map(|size| self.display_size(size)).collect()
    }

    pub(super) fn display_size(&self, size: &Size) -> Size {
        let value = self.0.borrow().example.as_ref().and_then(|(_, sizes)| size.eval(sizes));
        value.map_or_else(|| size.clone(), Size::from)
    }

    pub(super) fn simplify_shape(&self, shape: &[Size]) -> Shape<Size> {
        shape.iter().map(|size| self.simplify(size)).collect()
    }

    /// The one size that stands for both, if they are equal.
    pub(super) fn unified(&self, a: &Size, b: &Size) -> Option<Size> {
        if a == b {
            return Some(a.clone());
        }
        if !self.assume_equal(a, b) {
            return None;
        }
        let a = self.simplify(a);
        let b = self.simplify(b);
        Some(if b.complexity() < a.complexity() { b } else { a })
    }

    /// Whether the relation `usual` holds. Adds a guard unless that is proved.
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
        // A symbol may be replaced only by symbols that are bound no later than itself.
        let time = |symbol: &Symbol| state.graph.deferred_symbols.get(&symbol.id);
        let replaceable = |size: &Size, by: &Size| -> Option<(Symbol, Size)> {
            let symbol = size.as_symbol()?;
            let is_sound = by.symbols().iter().all(|other| other != symbol && time(other) <= time(symbol));
            is_sound.then(|| (symbol.clone(), by.clone()))
        };
        let choices = [replaceable(a, b), replaceable(b, a)];
        state.substitutions.index_new_nodes(&state.graph.nodes);
        // Replace the later symbol, unless that rewrites many more types.
        let rank =
            |(symbol, _): &(Symbol, Size)| (Reverse(state.substitutions.uses(symbol) / USES_PER_BUCKET), symbol.id);
        let Some((old, new)) = choices.into_iter().flatten().max_by_key(rank) else { return };
        state.substitutions.insert(&old, new, &mut state.graph.nodes);
    }
}

/// The symbols that have been replaced by equal sizes, and an index of where the remaining symbols are used.
#[derive(Default)]
pub(super) struct Substitutions {
    /// The replacement of each symbol, by its id. No replacement contains a replaced symbol.
    sizes: HashMap<usize, Size>,
    /// The uses of each symbol, by its id.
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
    /// Indexes the symbols of the nodes that were added since the last call.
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

    /// Replaces `old` by `new` everywhere. All `nodes` must have been indexed.
    fn insert(&mut self, old: &Symbol, new: Size, nodes: &mut [NodeData]) {
        let max_complexity = |usage: &SymbolUse| match usage {
            SymbolUse::Node(position) => nodes[*position].ty.shape.iter().map(Size::complexity).max(),
            SymbolUse::Symbol(id) => self.sizes.get(id).map(Size::complexity),
        };
        let mut complexities = self.uses.get(&old.id).into_iter().flatten().filter_map(max_complexity);
        if new.complexity() > 1
            && complexities.any(|complexity| complexity * new.complexity() > MAX_SUBSTITUTED_COMPLEXITY)
        {
            return;
        }
        let mut uses = self.uses.remove(&old.id).unwrap_or_default();
        let replace = |size: &mut Size| *size = size.substitute(&|symbol| (symbol == old).then(|| new.clone()));
        for usage in &uses {
            match usage {
                SymbolUse::Node(position) => {
                    for size in nodes[*position].ty.shape.iter_mut() {
                        replace(size);
                    }
                }
                SymbolUse::Symbol(id) => {
                    if let Some(size) = self.sizes.get_mut(id) {
                        replace(size);
                    }
                }
            }
        }
        uses.insert(SymbolUse::Symbol(old.id));
        for symbol in Size::symbols_in([&new]) {
            self.uses.entry(symbol.id).or_default().extend(&uses);
        }
        self.sizes.insert(old.id, new);
    }
}
