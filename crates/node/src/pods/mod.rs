//! The node's pods as a whole: where they come from, and which have a task.

mod cell;
mod directory;
mod manager;
mod mirrors;
mod sources;
mod statics;
mod table;

pub(crate) use cell::{PodCell, Published, Report, Wish};
pub(crate) use directory::Directory;
pub(crate) use mirrors::create_mirror;
pub(crate) use sources::manage;
pub(crate) use table::PodTable;
