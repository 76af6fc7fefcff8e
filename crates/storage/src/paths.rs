//! Paths in a container or an image, with `.` and `..` resolved by their text alone. `..` cannot leave the root.

use std::path::{Component, Path, PathBuf};

/// The path from the root, without a leading slash.
pub fn clean_relative(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => drop(cleaned.pop()),
            _ => {}
        }
    }
    cleaned
}

/// The path as a process in the container would name it.
pub fn clean_absolute(path: &str) -> PathBuf {
    Path::new("/").join(clean_relative(Path::new(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dots_are_resolved_inside_the_root() {
        for (path, relative) in [("", ""), ("/", ""), ("./a//b/", "a/b"), ("/a/../../b/.", "b"), ("a/..", "")] {
            assert_eq!(clean_relative(Path::new(path)).to_str(), Some(relative));
            assert_eq!(clean_absolute(path).to_str(), Some(&*format!("/{relative}")));
        }
    }
}
