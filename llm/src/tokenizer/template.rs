//! Chat templates: Jinja, in the environment that transformers gives them.

use ferrule_runtime::{Error, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind, Value, context};
use serde::{Deserialize, Serialize};

/// The instructions that a template may run, so that one which loops for ever ends.
const FUEL: u64 = 20_000_000;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// `system`, `user` or `assistant`, or another that the template knows.
    pub role: String,
    /// The text.
    pub content: String,
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system".into(), content: content.into() }
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user".into(), content: content.into() }
    }

    /// What the model has answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant".into(), content: content.into() }
    }
}

pub(super) fn render(source: &str, messages: &[Message], bos_token: &str, eos_token: &str) -> Result<String> {
    let invalid = |reason: String| minijinja::Error::new(ErrorKind::InvalidOperation, reason);
    let failed = |error: minijinja::Error| Error::Input(format!("the chat template failed: {error}"));
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |reason: String| Err::<String, _>(invalid(reason)));
    environment.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|error| invalid(error.to_string()))
    });
    environment.add_filter("tojson", move |value: Value, _: Kwargs| {
        serde_json::to_string(&value).map_err(|error| invalid(error.to_string()))
    });
    let variables = context! { messages => Serde(messages), add_generation_prompt => true, bos_token, eos_token };
    environment.render_str(&without_generation_tags(source), variables).map_err(failed)
}

/// `generation` is a block of transformers' own, which only marks the assistant's part for training.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n");
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{% ", " %}"), ("{%- ", " %}"), ("{% ", " -%}"), ("{%- ", " -%}")] {
            source = source.replace(&format!("{open}{tag}{close}"), &format!("{open}{plain}{close}"));
        }
    }
    source
}
