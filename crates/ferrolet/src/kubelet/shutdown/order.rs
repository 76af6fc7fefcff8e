//! The order in which a shutdown stops pods (`groupByPriority`).

use std::{collections::BTreeMap, time::Duration};

/// Sorts pods, given with their priorities, into groups that stop one after another, each within its period. A pod joins
/// the highest group that its priority reaches, or else the lowest. Groups without pods take no time.
pub fn groups<T>(
    periods: &BTreeMap<i32, Duration>,
    pods: impl IntoIterator<Item = (i32, T)>,
) -> Vec<(Duration, Vec<T>)> {
    let mut groups = BTreeMap::new();
    for (priority, pod) in pods {
        if let Some((floor, period)) = periods.range(..=priority).next_back().or(periods.first_key_value()) {
            groups.entry(floor).or_insert_with(|| (*period, Vec::new())).1.push(pod);
        }
    }
    groups.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_stop_in_order_of_rising_priority() {
        let periods = [(0, 30), (1000, 20), (5000, 10)].map(|(floor, seconds)| (floor, Duration::from_secs(seconds)));
        for (priorities, expected) in [
            (vec![], vec![]),
            (vec![5000, 1000, 0], vec![(30, vec![0]), (20, vec![1000]), (10, vec![5000])]),
            (vec![999, i32::MIN, 4999], vec![(30, vec![999, i32::MIN]), (20, vec![4999])]),
            (vec![i32::MAX], vec![(10, vec![i32::MAX])]),
        ] {
            let found = groups(&periods.into(), priorities.iter().map(|priority| (*priority, *priority)));
            let found: Vec<_> = found.into_iter().map(|(period, pods)| (period.as_secs(), pods)).collect();
            assert_eq!(found, expected, "{priorities:?}");
        }
    }
}
