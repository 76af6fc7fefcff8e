//! The tree, on a directory that stands in for the cgroup file system.
