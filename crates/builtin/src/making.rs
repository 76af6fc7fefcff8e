//! What is being made, and so is not listed yet. The work goes on after its call has timed out, and the next try must
//! not make a twin.

use std::collections::BTreeSet;

use ferrolet_backend::{Error, Result};
use parking_lot::Mutex;

#[derive(Default)]
pub struct Making(Mutex<BTreeSet<String>>);

/// Dropped once the thing is listed or undone.
pub struct Reservation<'a> {
    making: &'a Making,
    what: String,
}

impl Making {
    pub fn begin(&self, what: String) -> Result<Reservation<'_>> {
        if !self.0.lock().insert(what.clone()) {
            return Err(Error::Unavailable(format!("{what} is still being made")));
        }
        Ok(Reservation { making: self, what })
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.making.0.lock().remove(&self.what);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_thing_is_not_made_twice_at_once() {
        let making = Making::default();
        let (first, _other) = (making.begin("a".into()).unwrap(), making.begin("b".into()).unwrap());
        for _ in 0..2 {
            assert!(matches!(making.begin("a".into()), Err(Error::Unavailable(_))));
        }
        drop(first);
        assert!(making.begin("a".into()).is_ok());
    }
}
