//! Shape overrides: axes that the model declares as fixed and the caller has made dynamic ("freed"), and how the
//! model's constants follow them.
//!
//! An exporter that traces fixed sizes writes them into constants, such as the target of a Reshape or the end of a
//! Slice. Such a constant is interpreted at the declared sizes, where the model is known to be right, and the same
//! operation is applied to the symbolic sizes. If that is ambiguous, it is an error.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use ferrule_graph::{Builder, Dim, Error, Result, Shape, Size};

use crate::error::invalid;
use crate::file::Body;

/// The freed axes, each as an input's name and an axis.
pub(crate) type FreedAxes = BTreeSet<(String, usize)>;

pub(crate) struct Overrides {
    symbols: HashMap<(String, usize), Size>,
    /// Has the same symbols, each assumed to be its declared size.
    as_declared: Builder,
    /// The axes that a Reshape has merged into each size, unless it has been made in two ways.
    merged: RefCell<HashMap<Size, Option<Vec<Size>>>>,
}

impl Overrides {
    /// Makes the first symbols of `g`, which are the ones that it keeps when it finds two equal.
    pub(super) fn new(g: &Builder, main: &Body, freed: &FreedAxes) -> Self {
        let mut symbols = HashMap::new();
        let as_declared = Builder::new();
        for port in main.inputs.iter().map(|input| &input.port) {
            for (axis, dim) in port.shape.iter().flatten().enumerate() {
                let key = (port.name.clone(), axis);
                if let (Dim::Fixed(size), true) = (dim, freed.contains(&key)) {
                    let name = format!("{}[{axis}]", port.name);
                    as_declared.assume_equal(as_declared.symbol(&name), size);
                    symbols.insert(key, g.symbol(&name));
                }
            }
        }
        Self { symbols, as_declared, merged: RefCell::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.symbols.is_empty()
    }

    pub(super) fn symbol(&self, input: &str, axis: usize) -> Option<Size> {
        self.symbols.get(&(input.into(), axis)).cloned()
    }

    /// What `size` is without the override.
    pub(crate) fn declared(&self, size: &Size) -> Size {
        self.as_declared.simplify(size)
    }

    /// Whether `size` depends on an override.
    pub(crate) fn is_freed(&self, size: &Size) -> bool {
        self.declared(size) != *size
    }

    /// `size` if the model has written `constant` for it, and else the constant.
    pub(crate) fn follow(&self, constant: &Size, size: &Size) -> Size {
        if self.declared(size) == *constant { size.clone() } else { constant.clone() }
    }

    /// The error for a constant that cannot follow.
    pub(crate) fn ambiguous(&self, what: impl std::fmt::Display) -> Error {
        invalid!("cannot follow the shape override: {what}; export the model with dynamic axes")
    }

    /// The shape that splits and merges the axes of `input` as `target` does at the declared sizes.
    pub(crate) fn reshape(&self, input: &[Size], target: Vec<Size>) -> Result<Vec<Size>> {
        if !input.iter().any(|size| self.is_freed(size)) {
            return Ok(target);
        }
        let unmerged: Vec<Size> = input.iter().flat_map(|size| self.unmerged(size)).collect();
        let carried =
            [&unmerged[..], input].into_iter().find_map(|axes| ReshapeMapping::new(self, axes, &target)?.carry());
        let Some((shape, merges)) = carried else {
            let from = input.iter().map(|size| self.declared(size)).collect::<Shape<Size>>();
            let to = Shape::from(target);
            return Err(self.ambiguous(format_args!("reshaping {from} to {to} has a freed size built into it")));
        };
        for axes in &merges {
            self.note_merge(axes);
        }
        Ok(shape)
    }

    /// Remembers that `axes` have become one, so that a later Reshape may take them apart again.
    pub(crate) fn note_merge(&self, axes: &[Size]) {
        let whole = Size::product(axes);
        let parts: Vec<Size> = axes.iter().filter(|size| **size != 1).flat_map(|size| self.unmerged(size)).collect();
        if parts.len() > 1 && self.is_freed(&whole) {
            let mut merged = self.merged.borrow_mut();
            let known = merged.entry(whole).or_insert(Some(parts.clone()));
            if known.as_ref() != Some(&parts) {
                *known = None;
            }
        }
    }

    fn unmerged(&self, size: &Size) -> Vec<Size> {
        self.merged.borrow().get(size).cloned().flatten().unwrap_or_else(|| vec![size.clone()])
    }
}

/// One Reshape, at the freed sizes and at the declared ones.
struct ReshapeMapping<'a> {
    overrides: &'a Overrides,
    input: &'a [Size],
    /// As written: it may hold −1, and sizes that the model has computed.
    target: &'a [Size],
    from: Vec<Size>,
    to: Vec<Size>,
    result: Vec<Size>,
    merges: Vec<Vec<Size>>,
}

impl<'a> ReshapeMapping<'a> {
    fn new(overrides: &'a Overrides, input: &'a [Size], target: &'a [Size]) -> Option<Self> {
        let declared = |shape: &[Size]| shape.iter().map(|size| overrides.declared(size)).collect::<Vec<_>>();
        let from = declared(input);
        let mut to = declared(target);
        if let Some(open) = to.iter().position(|size| *size == -1) {
            to[open] = Size::product(&from).div_exact(&-Size::product(&to))?;
        }
        Some(Self { overrides, input, target, from, to, result: target.into(), merges: Vec::new() })
    }

    /// Walks both shapes: a run of axes of size 1, then the shortest runs that hold the same elements, and so on.
    fn carry(mut self) -> Option<(Vec<Size>, Vec<Vec<Size>>)> {
        if self.follows_by_itself() {
            return Some((self.result, self.merges));
        }
        let mut i = 0;
        let mut j = 0;
        loop {
            let ones = |shape: &[Size], at: usize| at..at + shape[at..].iter().take_while(|size| **size == 1).count();
            let units = ones(&self.from, i);
            let slots = ones(&self.to, j);
            let placed = self.place_units(units.clone(), slots.clone());
            // A freed leading axis that has no place of its own joins the next, as a batch joins the rows.
            let joins_next = slots.is_empty() && self.to.len() > j + 1 && (i == 0 || self.target[j] == -1);
            if !placed && !joins_next {
                return None;
            }
            let start = if placed { units.end } else { i };
            if units.end == self.from.len() || slots.end == self.to.len() {
                let is_complete = placed && units.end == self.from.len() && slots.end == self.to.len();
                return if is_complete { Some((self.result, self.merges)) } else { None };
            }
            (i, j) = self.group_ends(units.end, slots.end)?;
            self.place_group(start..i, slots.end..j)?;
        }
    }

    /// Whether the model has computed the target from its sizes, so that none is built in.
    fn follows_by_itself(&self) -> bool {
        self.target.iter().all(|size| *size != -1) && Size::product(self.target) == Size::product(self.input)
    }

    fn group_ends(&self, i: usize, j: usize) -> Option<(usize, usize)> {
        let mut end_i = i + 1;
        let mut end_j = j + 1;
        loop {
            let a = Size::product(self.from.get(i..end_i)?);
            let b = Size::product(self.to.get(j..end_j)?);
            if a == b {
                return Some((end_i, end_j));
            }
            if a.estimate() < b.estimate() {
                end_i += 1;
            } else {
                end_j += 1;
            }
        }
    }

    /// Finds a place for each freed axis that was declared as 1.
    fn place_units(&mut self, units: Range<usize>, slots: Range<usize>) -> bool {
        if units.len() == slots.len() {
            self.result[slots].clone_from_slice(&self.input[units]);
            return true;
        }
        let freed: Vec<usize> = units.filter(|&i| self.input[i] != 1).collect();
        let computed = slots.clone().find(|&j| self.target[j].known().is_none());
        let place = match freed[..] {
            [] => None,
            [_] if computed.is_some() => computed,
            [only] if slots.len() == 1 || (only == 0 && !slots.is_empty()) => Some(slots.start),
            _ => return false,
        };
        for j in slots {
            self.result[j] = if place == Some(j) { self.input[freed[0]].clone() } else { Size::ONE };
        }
        true
    }

    fn place_group(&mut self, axes: Range<usize>, places: Range<usize>) -> Option<()> {
        let parts = &self.input[axes];
        let written = &self.target[places.clone()];
        let elements = Size::product(parts);
        let is_freed = |size: &Size| self.overrides.is_freed(size);
        if !is_freed(&elements) {
            self.result[places.clone()].clone_from_slice(&self.to[places]);
        } else if written.len() == 1 {
            self.merges.push(parts.into());
            self.result[places.start] = elements;
        } else if !written.iter().any(is_freed) {
            let open = written.iter().position(|size| *size == -1)?;
            let fixed = -Size::product(written);
            self.result[places.start + open] = elements.div_exact(&fixed)?;
            // The last axis then holds what is left of the first, and all the others.
            if open + 1 == written.len()
                && let Some(rest) = parts[0].div_exact(&fixed)
            {
                self.merges.push([&[rest], &parts[1..]].concat());
            }
        }
        Some(())
    }
}
