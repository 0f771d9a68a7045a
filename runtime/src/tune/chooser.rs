//! What a backend asks, as it binds each kernel.

use std::sync::OnceLock;

/// How each kernel of a schedule is to run. The default leaves all to the backend.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Choices {
    /// The candidate that is wanted, by the kernel's position.
    requests: Vec<Option<String>>,
    /// Where the candidates are to be listed, the names of each kernel's.
    offers: Vec<OnceLock<Vec<String>>>,
}

/// Picks one of a kernel's candidates.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chooser<'a> {
    request: Option<&'a str>,
    offers: Option<&'a OnceLock<Vec<String>>>,
}

impl Choices {
    /// Choices that ask for a candidate of each kernel, by its name. A kernel without one of that name takes its default.
    pub fn requesting(requests: Vec<Option<String>>) -> Self {
        Self { requests, offers: Vec::new() }
    }

    /// Choices that note what each of so many kernels offers.
    pub fn listing(kernels: usize) -> Self {
        Self { requests: Vec::new(), offers: vec![OnceLock::new(); kernels] }
    }

    /// The names of a kernel's candidates, once these [listing](Self::listing) choices have been bound. The default is first.
    pub fn offers(&self, kernel: usize) -> &[String] {
        self.offers.get(kernel).and_then(OnceLock::get).map_or(&[], Vec::as_slice)
    }

    /// The chooser for the kernel at this position of the schedule. [Duplicates](crate::schedule::Schedule::duplicate_of) get the
    /// same answer, so a backend need only ask for the first.
    pub fn of(&self, kernel: usize) -> Chooser<'_> {
        Chooser { request: self.requests.get(kernel).and_then(Option::as_deref), offers: self.offers.get(kernel) }
    }
}

impl Chooser<'_> {
    /// One of the candidates: `best`, unless tuning wants another. Ask once for a kernel.
    ///
    /// `others` lists them by promise, and may repeat some. A candidate's `name` is what caches and modules store.
    /// Neither is called unless there is tuning.
    pub fn pick<T>(self, best: T, others: impl FnOnce() -> Vec<T>, name: impl Fn(&T) -> String) -> T {
        if let Some(offers) = self.offers {
            let mut names = vec![name(&best)];
            for other in others().iter().map(name) {
                if !names.contains(&other) {
                    names.push(other);
                }
            }
            offers.get_or_init(|| names);
            return best;
        }
        let request = self.request.filter(|&request| name(&best) != request);
        request.and_then(|request| others().into_iter().find(|other| name(other) == request)).unwrap_or(best)
    }
}
