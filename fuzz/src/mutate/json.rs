//! JSON as a tree, whose parts are changed or replaced by others that stand under the same keys.

use fastrand::Rng;
use serde_json::Value;

use super::edges;

pub(super) fn mutate(text: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut root: Value = serde_json::from_slice(text).ok()?;
    let donor: Value = serde_json::from_slice(donor).ok()?;
    // Sizes are shared by all the nodes that have them, so changing one tends to leave a graph sound.
    let only = ["known", "op", "", ""][rng.usize(..4)];
    let is_wanted = |place: &Place| !place.keys.contains(&"origins") && (only.is_empty() || place.keys.contains(&only));
    let chosen = rng.choice(places(&root).into_iter().filter(is_wanted).collect::<Vec<_>>());
    let Place { pointer, keys, .. } = chosen.or_else(|| rng.choice(places(&root)))?;
    let alike: Vec<_> = places(&donor).into_iter().filter(|other| other.keys.last() == keys.last()).collect();
    let alike = rng.choice(alike).map(|other| other.value.clone());
    match (root.pointer_mut(&pointer)?, rng.u8(..4)) {
        (Value::Number(number), _) => *number = edges::integer(number.as_i64().unwrap_or(0), rng).into(),
        (Value::Bool(truth), _) => *truth = !*truth,
        (Value::String(text), _) if text.parse::<f64>().is_ok() => *text = edges::integer(0, rng).to_string(),
        (Value::Array(items), 0) => drop(items.remove(rng.choice(0..items.len())?)),
        (Value::Array(items), 1) => items.push(rng.choice(&*items)?.clone()),
        (Value::String(old), 0) => {
            // Every occurrence, so that a whole graph changes its type.
            let old = format!("{old:?}");
            let new = alike?.to_string();
            return Some(String::from_utf8_lossy(text).replace(&old, &new).into());
        }
        (value, _) => *value = alike?,
    }
    serde_json::to_vec(&root).ok()
}

struct Place<'a> {
    pointer: String,
    /// Those of the objects around it.
    keys: Vec<&'a str>,
    value: &'a Value,
}

fn places(root: &Value) -> Vec<Place<'_>> {
    let mut all = vec![Place { pointer: String::new(), keys: Vec::new(), value: root }];
    let mut next = 0;
    while let Some(Place { pointer, keys, value }) = all.get(next) {
        let items = value.as_array().into_iter().flatten().enumerate().map(|(i, item)| (i.to_string(), None, item));
        let fields = value.as_object().into_iter().flatten().map(|(key, item)| (key.clone(), Some(&key[..]), item));
        let inner: Vec<_> = items
            .chain(fields)
            .map(|(step, key, value)| Place {
                pointer: format!("{pointer}/{step}"),
                keys: keys.iter().copied().chain(key).collect(),
                value,
            })
            .collect();
        all.extend(inner);
        next += 1;
    }
    all
}
