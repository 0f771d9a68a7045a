//! Writing JSON, one object a line. Each command defines its objects as structs.

use std::io;

use serde::{Serialize, Serializer};

use crate::text;

/// Prints `object` on one line. Characters that would control a terminal are escaped.
pub(crate) fn print(object: &impl Serialize) -> io::Result<()> {
    let mut line = String::new();
    for character in serde_json::to_string(object)?.chars() {
        if text::controls_terminal(character) {
            line += &format!("\\u{:04x}", u32::from(character));
        } else {
            line.push(character);
        }
    }
    text::print_line(line)
}

/// An object whose keys are data, such as the names of a model's outputs. They keep their order.
pub(crate) struct OrderedMap<V>(Vec<(String, V)>);

impl<K: ToString, V> FromIterator<(K, V)> for OrderedMap<V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self(entries.into_iter().map(|(key, value)| (key.to_string(), value)).collect())
    }
}

impl<V: Serialize> Serialize for OrderedMap<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // A model may list one output twice, but an object has each key once.
        let mut seen = std::collections::HashSet::new();
        serializer.collect_map(self.0.iter().filter(|(key, _)| seen.insert(key)).map(|(key, value)| (key, value)))
    }
}
