//! Reading the value of `--shape`.

use ferrule_api::Shape;

/// One `--shape` flag. An empty name stands for the model's only input.
pub(crate) type Shapes = Vec<(String, Shape)>;

/// Commas separate the inputs, and may also separate the sizes, as in `a=1,3,b=(2, 4)`.
pub(crate) fn parse(text: &str) -> Result<Shapes, String> {
    let mut items: Vec<(&str, Vec<&str>)> = Vec::new();
    for piece in text.split(',') {
        match (piece.rsplit_once('='), items.last_mut()) {
            (Some((name, sizes)), _) => items.push((name.trim(), vec![sizes])),
            (None, Some((_, pieces))) => pieces.push(piece),
            (None, None) => items.push(("", vec![piece])),
        }
    }
    let mut shapes = Shapes::new();
    for (name, pieces) in items {
        let sizes = pieces.join(",");
        match shape(sizes.trim()) {
            Some(shape) if !text.trim().is_empty() => shapes.push((name.into(), shape)),
            _ => return Err(format!("{sizes:?} is not a shape such as input=1x3x224x224")),
        }
    }
    Ok(shapes)
}

fn shape(text: &str) -> Option<Shape> {
    let inside = |[open, close]: [char; 2]| Some(text.strip_prefix(open)?.strip_suffix(close)?.trim_end_matches(','));
    let sizes = inside(['[', ']']).or(inside(['(', ')'])).unwrap_or(text);
    let separators: &[char] = if sizes.contains(',') { &[','] } else { &['x', 'X', '×'] };
    match sizes {
        "" => Some(Shape::scalar()),
        _ => sizes.split(separators).map(|size| size.trim().parse().ok()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_have_optional_names_and_may_be_scalars() {
        let expected: Shapes = vec![("a:0".into(), [1, 0].into()), ("b".into(), Shape::scalar())];
        for text in ["a:0=1x0,b=", "a:0=1,0,b=", "a:0=(1, 0), b=()"] {
            assert_eq!(parse(text).as_ref(), Ok(&expected), "{text}");
        }
        assert_eq!(parse("(7,)"), Ok(vec![(String::new(), [7].into())]));
    }

    #[test]
    fn sizes_may_be_written_as_other_tools_print_them() {
        for text in ["1x3x224", "1,3,224", "[1, 3, 224]", "(1,3,224)", "1X3X224", "1 × 3 × 224"] {
            assert_eq!(parse(text), Ok(vec![(String::new(), [1, 3, 224].into())]), "{text}");
        }
    }

    #[test]
    fn what_is_unclear_is_refused() {
        for bad in ["", "a", "a=1x", "a=-1", "a=1,", "1x2,3x4", "[1,2", "a=99999999999999999999"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
