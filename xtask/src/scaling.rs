//! How time and memory grow with the number of nodes.

use anyhow::Result;

use crate::shell::{self, Run};
use crate::zoo::Zoo;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    zoo: Zoo,
    /// For xtask/scripts/scaling.py: kinds of graph, --nodes SMALL LARGE, --command 'run --device vulkan', --limit SECONDS
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub(crate) fn run(Options { zoo, arguments }: &Options) -> Result<()> {
    shell::build_ferrule()?;
    let mut script = zoo.script("scaling.py")?;
    script.arg("--dir").arg(shell::target().join("scaling")).arg(shell::ferrule().get_program()).args(arguments).run()
}
