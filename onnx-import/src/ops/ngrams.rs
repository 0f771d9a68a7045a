//! TfIdfVectorizer: counts n-grams by walking down a trie of them from every position, one level at a time.

use std::collections::HashMap;

use ferrule_graph::{BinaryOp, DType, Result, Size, Tensor, Var, limits, shape};

use super::ml::encoders::find;
use super::ml::{floats, list};
use super::{Operator, one};
use crate::error::{ensure, invalid};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[one("TfIdfVectorizer", vectorize)];

/// The nodes of a trie that are equally far from its root.
#[derive(Default)]
struct Level {
    /// For each node, its parent times the size of the pool, plus its token.
    keys: Vec<i64>,
    /// For each node, the column of the n-gram that ends there, or −1.
    columns: Vec<i64>,
}

/// A token is the last position in the `pool` that holds it, as [`find`] gives it.
fn trie(pool: &Tensor, starts: &[i64], columns: &[i64]) -> Result<Vec<Level>> {
    let last_positions: HashMap<_, i64> = pool.scalars().zip(0..).collect();
    let tokens: Vec<i64> = pool.scalars().map(|token| last_positions[&token]).collect();
    let mut levels: Vec<Level> = starts.iter().map(|_| Level::default()).collect();
    let mut nodes = HashMap::new();
    let mut columns = columns.iter();
    for (last, &start) in starts.iter().enumerate() {
        let end = starts.get(last + 1).map_or(tokens.len(), |&end| end as usize);
        let own = tokens.get(start as usize..end).filter(|own| own.len() % (last + 1) == 0);
        for ngram in own.ok_or_else(|| invalid!("ngram_counts does not fit the pool"))?.chunks(last + 1) {
            let mut node = 0;
            for (depth, (level, token)) in levels.iter_mut().zip(ngram).enumerate() {
                let key = (node * tokens.len()) as i64 + token;
                node = *nodes.entry((depth, key)).or_insert_with(|| {
                    level.keys.push(key);
                    level.columns.push(-1);
                    level.keys.len() - 1
                });
            }
            levels[last].columns[node] = *columns.next().ok_or_else(|| invalid!("ngram_indexes is too short"))?;
        }
    }
    Ok(levels)
}

fn vectorize<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    ensure!(matches!(x.rank(), 1 | 2), "it needs one or more rows of tokens, not {}", c.g.display_shape(&x.shape()));
    let pool = list(c, &["pool_strings", "pool_int64s"])?;
    let columns = c.ints("ngram_indexes")?.unwrap_or_default();
    ensure!(columns.iter().all(|&column| (0..1 << 31).contains(&column)), "an index of an n-gram is out of range");
    let width = columns.iter().max().map_or(0, |last| last + 1);
    let shortest = c.count("min_gram_length", None)?;
    let mut levels = trie(&pool, c.ints("ngram_counts")?.unwrap_or_default(), columns)?;
    levels.truncate(c.count("max_gram_length", None)?);
    levels.retain(|level| !level.keys.is_empty());
    let max_skip = c.required_int("max_skip_count")?;
    let max_step = if levels.len() > 1 { max_skip.saturating_add(1) } else { 1 };
    ensure!((1..=limits::MAX_UNROLLED_ITERATIONS).contains(&max_step), "max_skip_count cannot be {max_skip}");

    let rows = if x.rank() == 1 { x.unsqueeze(0)? } else { x };
    let len = rows.size(1)?;
    let padding = [(Size::ZERO, Size::ZERO), (Size::ZERO, (levels.len() as i64 * max_step).into())];
    let tokens = find(&pool, rows)?.pad(&padding, -1)?;
    let mut found = vec![tokens.slice(1, 0, 0, 1)?];
    for step in 1..=max_step {
        let mut nodes = c.g.size(0)?;
        for (depth, level) in levels.iter().enumerate() {
            let next = tokens.slice(1, depth as i64 * step, &len, 1)?;
            let keys = next.greater_or_equal(0)?.select(((nodes * pool.len() as i64)? + next)?, -1)?;
            nodes = find(&Tensor::vector(level.keys.clone()), keys)?;
            if depth + 1 >= shortest && (depth > 0 || step == 1) {
                found.push(c.g.constant(Tensor::vector([&level.columns[..], &[-1]].concat())).gather(0, nodes)?);
            }
        }
    }
    // What is not found, at −1, is counted in one more column.
    let found = c.g.concat(&found, 1)?;
    let zeros = c.g.full(DType::F32, shape![rows.size(0)?, width + 1], 0)?;
    let ones = c.g.full(DType::F32, found.shape(), 1)?;
    let counts = zeros.scatter_elements(1, found, ones, Some(BinaryOp::Add))?.slice(1, 0, width, 1)?;
    let weights = floats(c, "weights")?.map_or_else(|| c.g.scalar(DType::F32, 1), Ok)?;
    let result = match c.choice("mode", &[("TF", None), ("IDF", Some(1.0)), ("TFIDF", Some(f64::INFINITY))])? {
        Some(most) => (counts.minimum(most)? * weights)?,
        None => counts,
    };
    if x.rank() == 1 { result.squeeze(&[0]) } else { Ok(result) }
}
