//! Text as words and numbers.

use fastrand::Rng;

use super::edges;

/// Replaces a number by an edge, or a word by one of the donor's, or repeats or removes a few.
pub(super) fn mutate(text: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut tokens = tokens(text);
    let numbers: Vec<_> = (0..tokens.len()).filter(|&at| tokens[at][0].is_ascii_digit()).collect();
    let start = rng.choice(0..tokens.len())?;
    let run = start..tokens.len().min(start + rng.usize(1..5));
    match (rng.u8(..8), rng.choice(numbers)) {
        (0..4, Some(at)) => tokens[at] = edges::integer(1, rng).to_string().into(),
        (4, Some(at)) => tokens[at] = format!("{:e}", edges::float(rng)).to_lowercase().into(),
        (5, _) => drop(tokens.drain(run)),
        (6, _) => tokens[start] = tokens[run].concat().repeat(1 << rng.u8(1..9)),
        _ => tokens[start] = rng.choice(self::tokens(donor))?,
    }
    Some(tokens.concat())
}

fn tokens(text: &[u8]) -> Vec<Vec<u8>> {
    let is_word = |c: &u8| c.is_ascii_alphabetic() || *c == b'_';
    let belong = |a: &u8, b: &u8| is_word(a) && is_word(b) || a.is_ascii_digit() && b.is_ascii_digit();
    text.chunk_by(belong).map(Vec::from).collect()
}
