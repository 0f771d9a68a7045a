//! Budgets, and memory that runs out.

use ferrule_api::{Budget, ErrorKind::*};

use super::*;

const MB: usize = 1 << 20;

#[test]
fn a_call_over_the_budget_is_refused_and_all_memory_comes_back() -> Result<()> {
    for device in DEVICES {
        let budget = Budget::new(16 * MB);
        let outer = function(|x| x.unsqueeze(0)? * x.unsqueeze(1)?)?;
        let session = session(device, outer, |options| options.budget = Some(budget.clone()))?;
        assert_eq!(kind(session.run(ones(2100))), Some(OverBudget), "{device}");
        let outputs = session.run(ones(200))?;
        assert_eq!(outputs[0], Tensor::new([200, 200], vec![1.0f32; 200 * 200])?);
        drop(session);
        assert!(budget.used() >= 200 * 200 * 4, "{device} does not count its outputs");
        drop(outputs);
        assert_eq!(budget.used(), 0, "{device}");
    }
    Ok(())
}

#[test]
fn an_endless_loop_cannot_collect_more_than_the_budget() -> Result<()> {
    for device in DEVICES {
        let session = session(device, counter(true)?, |options| options.budget = Some(Budget::new(16 * MB)))?;
        assert_eq!(kind(session.run(passes(i64::MAX))), Some(OverBudget), "{device}");
        assert_eq!(*session.run(passes(3))?[1].shape(), [3, 16384]);
    }
    Ok(())
}
