//! `ferrule cache`.

use anyhow::Result;
use ferrule_api::runtime::cache::{Cache, Usage};
use serde::Serialize;

use crate::json::{self, OrderedMap};
use crate::text::{self, say};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// What to do [default: show]
    action: Option<Action>,
    /// The same as the action clear
    #[arg(long, conflicts_with = "action")]
    clear: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    /// Show the folder and what it holds
    Show,
    /// Remove all compiled kernels and tuning results
    Clear,
}

#[derive(Serialize)]
struct CacheJson {
    folder: Option<String>,
    entries: usize,
    bytes: u64,
    limit_bytes: u64,
    kinds: OrderedMap<Totals>,
    removed_entries: Option<usize>,
}

#[derive(Clone, Copy, Serialize)]
struct Totals {
    entries: usize,
    bytes: u64,
}

impl Totals {
    fn of(usage: &[Usage]) -> Self {
        Self { entries: usage.iter().map(|kind| kind.entries).sum(), bytes: usage.iter().map(|kind| kind.bytes).sum() }
    }
}

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    let cache = Cache::from_env();
    let mut removed = None;
    if flags.clear || flags.action == Some(Action::Clear) {
        removed = Some(Totals::of(&cache.usage()));
        cache.clear()?;
    }
    let usage = cache.usage();
    let totals = Totals::of(&usage);
    if json {
        json::print(&CacheJson {
            folder: cache.folder().map(|folder| folder.to_string_lossy().into()),
            entries: totals.entries,
            bytes: totals.bytes,
            limit_bytes: cache.limit(),
            kinds: usage
                .iter()
                .map(|usage| (usage.kind, Totals { entries: usage.entries, bytes: usage.bytes }))
                .collect(),
            removed_entries: removed.map(|removed| removed.entries),
        })?;
        return Ok(());
    }
    match (cache.folder(), removed) {
        (None, _) => say!("Nothing is cached: this user has no cache folder, and FERRULE_CACHE_DIR is not set"),
        (Some(folder), Some(Totals { entries, bytes })) => {
            say!("removed {entries} entries ({}) from {}", text::bytes(bytes), folder.display());
        }
        (Some(folder), None) => {
            say!("{}: {} of at most {}", folder.display(), text::bytes(totals.bytes), text::bytes(cache.limit()));
            let rows =
                usage.iter().map(|usage| [usage.kind.to_string(), usage.entries.to_string(), text::bytes(usage.bytes)]);
            text::headed_table("<>>", ["kind", "entries", "size"], rows)?;
        }
    }
    Ok(())
}
