//! Operators on strings.

use ferrule_graph::{DType, Pattern, Result, Size, Tensor, Text, Tokenizer, Var};

use super::ml::encoders::find;
use super::slicing::positions;
use super::{Operator, many, one};
use crate::error::{ensure, invalid};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("StringConcat", |c| c.input(0)?.text(Text::Join, Some(c.input(1)?))),
    one("RegexFullMatch", |c| {
        let pattern = Pattern::new(c.optional_text("pattern")?.unwrap_or_default())?;
        c.input(0)?.text(Text::Matches(pattern), None)
    }),
    many("StringSplit", split),
    one("StringNormalizer", normalize),
    one("com.microsoft.Tokenizer", tokenize),
];

fn split<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let delimiter = c.optional_text("delimiter")?.unwrap_or_default().into();
    let limit = usize::try_from(c.int("maxsplit", -1)?).map_or(usize::MAX, |splits| splits + 1);
    let (tokens, counts) = c.input(0)?.tokenize(Tokenizer::Delimited { delimiter, limit }, "")?;
    Ok(vec![tokens, counts])
}

/// Removes stop words and changes the case, by Unicode's rules in every locale. If none is left, there is one empty
/// string.
fn normalize<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    c.ignore(&["locale"]);
    let x = c.input(0)?;
    ensure!(x.rank() == 1 || (x.rank() == 2 && c.g.assume_equal(x.size(0)?, 1)), "it needs one row of strings");
    let is_case_sensitive = c.flag("is_case_sensitive", false)?;
    let mut words = x.flatten(0, -1)?;
    if let Some(stop_words @ [_, ..]) = c.texts("stopwords")? {
        let folded = |word: &String| if is_case_sensitive { word.clone() } else { word.to_lowercase() };
        let stop_words = Tensor::from_strings([stop_words.len()], stop_words.iter().map(folded))?;
        let compared = if is_case_sensitive { words } else { words.text(Text::Lowercase, None)? };
        let kept = words.gather(0, find(&stop_words, compared)?.less(0)?.nonzero()?)?;
        words = c.g.concat(&[kept, c.g.string("")?.unsqueeze(0)?], 0)?.slice(0, 0, kept.size(0)?.max(1), 1)?;
    }
    let actions = [("NONE", None), ("LOWER", Some(&Text::Lowercase)), ("UPPER", Some(&Text::Uppercase))];
    if let Some(change) = c.choice("case_change_action", &actions)? {
        words = words.text(change.clone(), None)?;
    }
    if x.rank() == 2 { words.unsqueeze(0) } else { Ok(words) }
}

fn tokenize<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let min_chars = c.count("mincharnum", Some(1))?;
    let tokenizer = match (c.optional_text("tokenexp")?, c.texts("separators")?.unwrap_or_default()) {
        (Some("."), _) => Tokenizer::Matching { pattern: Pattern::new("(?s).")?, min_chars },
        (Some(source), _) if !source.is_empty() => Tokenizer::Matching { pattern: Pattern::new(source)?, min_chars },
        (_, [only]) if only.is_empty() => Tokenizer::Matching { pattern: Pattern::new("(?s).")?, min_chars },
        (_, []) => return Err(invalid!("it needs separators or a tokenexp")),
        (_, sources) => {
            let patterns = sources.iter().map(|source| Pattern::new(source)).collect::<Result<_>>()?;
            Tokenizer::Separated { patterns, min_chars }
        }
    };
    let padding = c.optional_text("pad_value")?.unwrap_or_default();
    let (tokens, counts) = c.input(0)?.tokenize(tokenizer, padding)?;
    if !c.flag("mark", false)? {
        return Ok(tokens);
    }
    // ASCII's marks for the start and the end of a text go around the tokens, before the padding.
    let column = |text: &str| c.g.string(text)?.broadcast_to([&counts.shape()[..], &[Size::ONE]].concat());
    let wider = c.g.concat(&[column("\x02")?, tokens, column(padding)?], -1)?;
    let is_end = positions(wider, -1)?.equal((counts.cast(DType::I64)? + 1)?.unsqueeze(-1))?;
    is_end.select(c.g.string("\x03")?, wider)
}
