//! Scripts for shells.

use crate::Folder;

#[test]
fn each_shell_learns_commands_and_flags() {
    let folder = Folder::new();
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        folder.ferrule(&format!("completions {shell}")).prints(&["inspect", "micro-batches"]);
    }
    assert_eq!(folder.ferrule("completions fish --json").succeeds().json()[0]["shell"], "fish");
    assert_eq!(folder.ferrule("completions cmd").status, Some(2));
}
