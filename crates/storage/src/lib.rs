//! A pod's files on the node: its directories, the files of its volumes, and its containers' logs.
//!
//! Nothing here mounts anything or needs root, so any backend can use it; [`Directories`] is ready-made storage for
//! one. Whatever works inside a volume takes the pod for hostile: it follows no link and enters no mount. That needs
//! Linux 5.6.
//!
//! Functions that are not `async` block. Call them through [`blocking`].

mod directories;
mod error;
mod fd;
mod files;
mod layout;
pub mod logs;
mod mounts;
mod ownership;
mod parallel;
mod paths;
mod remove;
mod sub_path;
mod termination;
mod turns;
mod walk;
mod writer;

pub use directories::{Directories, Owners, UserOf};
pub use error::{During, FileError, Result, if_present};
pub use fd::descriptor_path;
pub use files::{blocking, list_dir, make_dirs, read_or_set_aside, replace_file};
pub use layout::{Plugin, PodDir, PodDirs, VolumeDir, element};
pub use mounts::{WantedMount, mount_error, nested_mount_points, wanted_mounts};
pub use ownership::FsGroup;
pub use paths::{clean_absolute, clean_relative};
pub use remove::remove_tree;
pub use sub_path::{SubPath, pin_without_links};
pub use termination::termination_message;
pub use turns::{Turn, Turns};
pub use walk::{Visitor, walk};
pub use writer::write_files;
