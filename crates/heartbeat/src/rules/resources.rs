//! Capacity and allocatable.

use ferrolet_backend::{ApiQuantity, NodeDescription, ResourceList};
use ferrolet_formats::Quantity;

use crate::Reservation;

const HUGE_PAGES: &str = "hugepages-";

/// The backend's capacity, beside the extended resources that others have patched into the `current` one. What the backend
/// `withdrew` since its last description goes, and so do huge page sizes that the machine no longer has.
pub fn capacity(
    description: &NodeDescription,
    current: &ResourceList,
    withdrew: impl Fn(&str) -> bool,
) -> ResourceList {
    let foreign = current.iter().filter(|(name, _)| !name.starts_with(HUGE_PAGES) && !withdrew(name));
    foreign.chain(&description.capacity).map(|(name, amount)| (name.clone(), amount.clone())).collect()
}

/// What pods may request: the capacity less what is unhealthy or reserved, and for memory also less the huge pages.
pub fn allocatable(
    capacity: &ResourceList,
    unhealthy: &ResourceList,
    reserved: &[(String, Reservation)],
) -> ResourceList {
    // Both the backend's amounts and the server's have been validated.
    let parse = |amount: &ApiQuantity| Quantity::parse(&amount.0).unwrap_or_default();
    let left = |name: &str, total: Quantity| {
        let reservations = reserved.iter().filter(|(resource, _)| resource == name).map(|(_, r)| amount_of(*r, total));
        let huge_pages = capacity.iter().filter(|(other, _)| name == "memory" && other.starts_with(HUGE_PAGES));
        let taken =
            reservations.chain(huge_pages.map(|(_, amount)| parse(amount))).chain(unhealthy.get(name).map(parse));
        taken.fold(total, Quantity::saturating_sub).max(Quantity::default())
    };
    capacity.iter().map(|(name, total)| (name.clone(), ApiQuantity(left(name, parse(total)).to_string()))).collect()
}

fn amount_of(reservation: Reservation, total: Quantity) -> Quantity {
    match reservation {
        Reservation::Amount(amount) => amount,
        #[expect(clippy::cast_possible_truncation, reason = "rounds down, as GetThresholdQuantity does")]
        Reservation::Fraction(fraction) => Quantity::binary((total.value() as f64 * fraction) as i64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(text: &str) -> ResourceList {
        let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        pairs.map(|(name, amount)| (name.to_owned(), ApiQuantity(amount.to_owned()))).collect()
    }

    #[test]
    fn allocatable_is_what_is_left() {
        let amount = |name: &str, text| (name.to_owned(), Reservation::Amount(Quantity::parse(text).unwrap()));
        let tenth = ("ephemeral-storage".to_owned(), Reservation::Fraction(0.1));
        for (capacity, reserved, expected) in [
            ("cpu=2 pods=110 a.io/gpu=4", vec![], "cpu=2 pods=110 a.io/gpu=4"),
            ("cpu=2", vec![amount("cpu", "100m"), amount("cpu", "400m"), amount("pid", "9")], "cpu=1500m"),
            ("memory=4Gi hugepages-2Mi=1Gi", vec![amount("memory", "100Mi")], "memory=2972Mi hugepages-2Mi=1Gi"),
            ("ephemeral-storage=10Gi", vec![tenth], "ephemeral-storage=9Gi"),
            ("a.io/faulty=4", vec![], "a.io/faulty=3"),
            ("memory=1Gi", vec![amount("memory", "2Gi")], "memory=0"),
        ] {
            assert_eq!(allocatable(&list(capacity), &list("a.io/faulty=1"), &reserved), list(expected), "{capacity}");
        }
    }

    #[test]
    fn capacity_keeps_only_foreign_resources() {
        let description = NodeDescription { capacity: list("cpu=4"), ..NodeDescription::default() };
        let current = list("cpu=2 a.io/dongle=1 b.io/ours=1 hugepages-1Gi=1Gi");
        assert_eq!(capacity(&description, &current, |name| name == "b.io/ours"), list("cpu=4 a.io/dongle=1"));
    }
}
