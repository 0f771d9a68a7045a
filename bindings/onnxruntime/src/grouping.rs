//! Groups the nodes that we run into as few partitions as possible.
//!
//! A partition becomes one node, so no path may leave it and come back. Each node gets a stage: the most times that a
//! path to it passes from one of our nodes to another's. Our nodes of one stage are a partition. A path between two of
//! them never leaves it, since that would raise the stage, and the longest path shows that no fewer partitions will do.

/// The partition of each node that `is_ours`. Nodes are in topological order, and `sources` has those that each reads.
/// A number may have no nodes.
pub(crate) fn partition_numbers(sources: &[Vec<usize>], is_ours: &[bool]) -> Vec<Option<usize>> {
    let mut stages: Vec<usize> = Vec::with_capacity(sources.len());
    for (node, sources) in sources.iter().enumerate() {
        let after = |&source: &usize| stages[source] + usize::from(is_ours[source] && !is_ours[node]);
        stages.push(sources.iter().map(after).max().unwrap_or(0));
    }
    stages.into_iter().zip(is_ours).map(|(stage, is_ours)| is_ours.then_some(stage)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_through_another_provider_divides_partitions() {
        let diamond = [vec![], vec![0], vec![0], vec![1, 2]];
        assert_eq!(partition_numbers(&diamond, &[true, false, true, true]), [Some(0), None, Some(0), Some(1)]);
    }

    #[test]
    fn other_nodes_at_the_ends_divide_nothing() {
        let sources = [vec![], vec![], vec![0, 1], vec![2], vec![2]];
        let is_ours = [false, true, true, false, true];
        assert_eq!(partition_numbers(&sources, &is_ours), [None, Some(0), Some(0), None, Some(0)]);
    }
}
