//! Pod semantics as pure functions.
