//! Chooses a plan's kernels by the results that are known, after a search for those that are not.

use ferrule_graph::Bindings;

use super::problem::{Problem, problems};
use super::search::Search;
use super::{Choices, Tunable, Tune};
use crate::cache::Kind;
use crate::{Data, DeviceInfo, Options, Result};

/// The candidates that a quick search tries for each problem.
const QUICK_CANDIDATES: usize = 8;

pub(crate) struct Tuner {
    options: Options,
    /// What a result depends on besides its problem.
    device: String,
}

impl Tuner {
    pub(crate) fn new(device: &DeviceInfo, options: &Options) -> Self {
        let device = format!(
            "{} {} ({}) {:?}",
            env!("CARGO_PKG_VERSION"),
            device.name,
            device.features.join(", "),
            options.precision
        );
        Self { options: options.clone(), device }
    }

    /// The choices for `sizes`, after a search on `inputs` if the options ask for one.
    pub(crate) fn choose(&self, model: &dyn Tunable, sizes: &Bindings, inputs: &[Data]) -> Result<Choices> {
        let Options { tune, tunings, .. } = &self.options;
        if *tune == Tune::Off && tunings.is_empty() {
            return Ok(Choices::default());
        }
        let mut requests = vec![None; model.schedule().kernels.len()];
        let mut unknown = Vec::new();
        for problem in problems(model.schedule(), sizes, &self.device)? {
            match self.lookup(&problem.key) {
                Some(winner) => problem.request(&winner, &mut requests),
                None if *tune != Tune::Off => unknown.push(problem),
                None => {}
            }
        }
        if !unknown.is_empty() {
            let listing = Choices::listing(requests.len());
            drop(model.bind_with(sizes, &listing)?);
            let limit = if *tune == Tune::Quick { QUICK_CANDIDATES } else { usize::MAX };
            let candidates =
                |problem: &Problem| listing.offers(problem.kernels[0]).iter().take(limit).cloned().collect();
            let open: Vec<(Problem, Vec<String>)> = unknown
                .into_iter()
                .map(|problem| {
                    let names = candidates(&problem);
                    (problem, names)
                })
                .collect();
            let winners = Search { model, sizes, inputs, known: &requests, open: &open }.run(&self.options)?;
            // An interrupt spoils the trials.
            crate::tensor_core::limits::check()?;
            for ((problem, names), winner) in open.iter().zip(winners) {
                let winner = names.get(winner).map_or("", String::as_str);
                self.store(&problem.key, winner);
                problem.request(winner, &mut requests);
            }
        }
        Ok(Choices::requesting(requests))
    }

    /// The winner of a search that was at least as thorough as the options ask.
    fn lookup(&self, key: &str) -> Option<String> {
        let Options { tune, tunings, cache, .. } = &self.options;
        let winner = |entry: &str| match entry.split_once(": ")? {
            ("Quick", winner) if *tune <= Tune::Quick => Some(winner.to_owned()),
            (thoroughness, winner) => (thoroughness == "Exhaustive").then(|| winner.to_owned()),
        };
        if let Some(known) = tunings.get(key).and_then(|entry| winner(&entry)) {
            return Some(known);
        }
        if *tune == Tune::Off {
            return None;
        }
        let entry = String::from_utf8(cache.get(Kind::Tuning, key.as_bytes())?).ok()?;
        let cached = winner(&entry)?;
        tunings.store(key, entry);
        Some(cached)
    }

    fn store(&self, key: &str, winner: &str) {
        let entry = format!("{:?}: {winner}", self.options.tune);
        self.options.cache.put(Kind::Tuning, key.as_bytes(), entry.as_bytes());
        self.options.tunings.store(key, entry);
    }
}
