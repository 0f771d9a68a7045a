use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn symbol(id: usize) -> Size {
    Size::of_symbol(Symbol { id, name: ["a", "b"][id].into() })
}

#[test]
fn equal_expressions_have_one_form() {
    let a = symbol(0);
    let b = symbol(1);
    let cases = [
        ((&a + &b) * (&a - &b), &a * &a - &b * &b),
        ((&a * 6 + 3) / 3, &a * 2 + 1),
        ((&a * 2 + 1) / 2, a.clone()),
        (&a * 4 / 6, &a * 2 / 3),
        (((&a - 1) / 2 + 1).div_ceil(2), (&a + 3) / 4),
        (a.min(i64::MAX), a.clone()),
        ((&a + &b).max(&b), &a + &b),
        (a.min(&b), b.min(&a)),
        (((&a - 16).max(0) - 16).max(0), (&a - 32).max(0)),
        ((a.min(9) + 1).min(5), (&a + 1).min(5)),
        (((&a + &b) * &a * 12).div_exact(&((&a + &b) * 4)).unwrap(), &a * 3),
    ];
    for (left, right) in cases {
        assert_eq!(left, right);
    }
    assert_eq!((&a * 2 - &b / 4 - 1).to_string(), "2·a - ⌊(b)/4⌋ - 1");
}

/// A size, and the same arithmetic done on the numbers that `a` and `b` stand for.
fn expressions(a: i64, b: i64) -> impl Strategy<Value = (Size, i64)> {
    let leaves = prop_oneof![Just((symbol(0), a)), Just((symbol(1), b)), (-7i64..8).prop_map(|n| (n.into(), n))];
    leaves.prop_recursive(4, 16, 2, |inner| {
        (0..7, inner.clone(), inner).prop_map(|(operator, (s, x), (t, y))| match operator {
            0 => (s + t, x + y),
            1 => (s - t, x - y),
            2 => (s * t, x * y),
            3 => (s / t, if y == 0 { 0 } else { (x as f64 / y as f64).floor() as i64 }),
            4 => (s.div_ceil(t), if y == 0 { 0 } else { (x as f64 / y as f64).ceil() as i64 }),
            5 => (Size::min(&s, t), x.min(y)),
            _ => (Size::max(&s, t), x.max(y)),
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn simplifying_keeps_the_value(
        (values, (size, expected)) in (0i64..9, 0i64..9).prop_flat_map(|(a, b)| (Just([a, b]), expressions(a, b)))
    ) {
        let mut bindings = Bindings::default();
        bindings.unify(&[symbol(0), symbol(1)], &values.map(|value| value as usize));
        prop_assert_eq!(size.eval(&bindings), Some(expected));
        prop_assert!(size.bounds().contains(&expected));
        prop_assert_eq!(size.substitute(&|symbol| Some(values[symbol.id].into())), expected);
    }
}
