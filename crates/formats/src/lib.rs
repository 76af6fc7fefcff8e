//! Kubernetes' text formats: quantities, durations, image references, names, and YAML or JSON documents.
//!
//! Everything here is a plain function of its input, and reads and prints as the Go original does.

pub mod document;
mod duration;
mod go;
mod image;
pub mod names;
pub mod prometheus;
mod quantity;

pub use duration::{DurationError, GoDuration};
pub use go::{fnv1a32, go_quote};
pub use image::{ImageRef, ImageRefError};
pub use quantity::{Quantity, QuantityError};
