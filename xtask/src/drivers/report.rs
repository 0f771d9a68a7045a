//! The registers and spills of dumped kernels.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{files, shell};

/// What the drivers of AMD, Intel, Adreno and Apple call the two figures. Each counts in units of its own.
const REGISTERS: &[&str] = &["VGPRs", "Max live registers", "Registers used", "GPRs"];
const SPILLS: &[&str] = &["Spilled VGPRs", "Spills", "STP Count"];

pub(super) struct Kernel {
    pub(super) name: String,
    /// The first case of the catalogue that has it.
    pub(super) case: String,
    pub(super) path: PathBuf,
    registers: u64,
    pub(super) spills: u64,
}

/// The kernels in a folder with a dump for each case.
pub(super) fn read(dumps: &Path) -> Result<Vec<Kernel>> {
    let file_name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut kernels = Vec::new();
    for case in files::children(dumps) {
        for path in files::children(case.join("kernels")) {
            if path.extension() != Some("spv".as_ref()) {
                continue;
            }
            let failure = || format!("the driver tells too little of {}", path.display());
            let statistics = fs::read_to_string(path.with_extension("txt")).with_context(failure)?;
            kernels.push(Kernel {
                name: file_name(&path).split('-').next().unwrap_or_default().into(),
                case: file_name(&case),
                registers: greatest(&statistics, REGISTERS).with_context(failure)?,
                spills: greatest(&statistics, SPILLS).with_context(failure)?,
                path,
            });
        }
    }
    Ok(kernels)
}

/// A driver may compile a kernel for several sizes of subgroup, each with figures of its own.
fn greatest(statistics: &str, names: &[&str]) -> Option<u64> {
    let figures = statistics.lines().filter_map(|line| line.split_once(": "));
    figures.filter(|(name, _)| names.contains(name)).filter_map(|(_, value)| value.parse().ok()).max()
}

/// A row for each kind of kernel, with the worst of its variants.
pub(super) fn print(kernels: &[Kernel]) {
    let mut kinds = BTreeMap::<&str, Vec<&Kernel>>::new();
    for kernel in kernels {
        kinds.entry(&kernel.name).or_default().push(kernel);
    }
    shell::say(format!("{:26} variants  registers  spills", "kernel"));
    for (name, variants) in kinds {
        let registers = variants.iter().map(|kernel| kernel.registers).max().unwrap_or(0);
        let Some(worst) = variants.iter().max_by_key(|kernel| kernel.spills) else { continue };
        let case = if worst.spills > 0 { format!("  in {}", worst.case) } else { String::new() };
        shell::say(format!("{name:26} {:8} {registers:10} {:7}{case}", variants.len(), worst.spills));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_is_the_greatest_of_its_name() {
        let statistics = "Spills: 0\nFills: 90\nSpills: 12\nPre-Sched VGPRs: 40\n";
        assert_eq!(greatest(statistics, SPILLS), Some(12));
        assert_eq!(greatest(statistics, REGISTERS), None);
    }
}
