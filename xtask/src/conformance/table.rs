//! The page of operators.

use std::collections::BTreeMap;

use super::CaseResult;

const INTRODUCTION: &str = "\
# Operators

How many of ONNX's own node tests pass, by the operator that each is about. `cargo xtask conformance` writes this
page, with the version of `onnx` in [requirements.txt](../xtask/scripts/requirements.txt). Vulkan runs with `--strict`,
so nothing counts that falls back to the CPU. [Each failure is listed](../xtask/known-failures) with its reason.
[What each operator costs](operator-costs.md) is measured at realistic sizes.

| Operator | Tests | CPU | Vulkan |
| --- | --: | --: | --: |
";

/// `operators` gives each case's operator, and `by_device` the results of the CPU and of Vulkan.
pub(super) fn render(operators: &BTreeMap<String, String>, by_device: [&[CaseResult]; 2]) -> String {
    let mut rows = BTreeMap::<&str, [usize; 3]>::new();
    for operator in operators.values() {
        rows.entry(operator).or_default()[0] += 1;
    }
    for (column, results) in (1..).zip(by_device) {
        let passed = results.iter().filter(|result| result.status == "pass");
        for result in passed {
            rows.entry(&operators[&result.case]).or_default()[column] += 1;
        }
    }
    let totals = [0, 1, 2].map(|column| rows.values().map(|row| row[column]).sum());
    let mut page = INTRODUCTION.to_owned();
    for (name, [tests, cpu, vulkan]) in [("**All**", totals)].into_iter().chain(rows) {
        page += &format!("| {name} | {tests} | {cpu} | {vulkan} |\n");
    }
    page
}

#[cfg(test)]
mod tests {
    use super::super::known::tests::results;
    use super::*;

    #[test]
    fn passes_are_counted_by_operator_and_device() {
        let operators = [("a", "Relu"), ("b", "Add"), ("c", "Add")].map(|(case, name)| (case.into(), name.into()));
        let page = render(&operators.into(), [&results(&["pass"; 3]), &results(&["wrong", "pass", "unsupported"])]);
        assert!(page.ends_with("| **All** | 3 | 3 | 1 |\n| Add | 2 | 2 | 1 |\n| Relu | 1 | 1 | 0 |\n"), "{page}");
    }
}
