//! `ferrule cache`.

use anyhow::Result;
use ferrule_api::runtime::cache::{Cache, Usage};
use serde_json::{Value, json};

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

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    let cache = Cache::from_env();
    let removed = (flags.clear || flags.action == Some(Action::Clear)).then(|| totals(&cache.usage()));
    if removed.is_some() {
        cache.clear()?;
    }
    let usage = cache.usage();
    let (entries, bytes) = totals(&usage);
    if json {
        let kind = |usage: &Usage| (usage.kind.to_string(), json!({"entries": usage.entries, "bytes": usage.bytes}));
        return Ok(text::json(json!({
            "folder": cache.folder().map(|folder| folder.to_string_lossy()),
            "entries": entries,
            "bytes": bytes,
            "limit_bytes": cache.limit(),
            "kinds": usage.iter().map(kind).collect::<Value>(),
            "removed_entries": removed.map(|(entries, _)| entries),
        }))?);
    }
    match (cache.folder(), removed) {
        (None, _) => say!("Nothing is cached: this user has no cache folder, and FERRULE_CACHE_DIR is not set"),
        (Some(folder), Some((entries, bytes))) => {
            say!("removed {entries} entries ({}) from {}", text::bytes(bytes), folder.display());
        }
        (Some(folder), None) => {
            say!("{}: {} of at most {}", folder.display(), text::bytes(bytes), text::bytes(cache.limit()));
            let rows =
                usage.iter().map(|usage| [usage.kind.to_string(), usage.entries.to_string(), text::bytes(usage.bytes)]);
            text::headed_table("<>>", ["kind", "entries", "size"], rows)?;
        }
    }
    Ok(())
}

fn totals(usage: &[Usage]) -> (usize, u64) {
    (usage.iter().map(|usage| usage.entries).sum(), usage.iter().map(|usage| usage.bytes).sum())
}
