//! Keeps the manual's links whole: each leads to a file and a heading that exist, and the README names every page.

use std::fs;
use std::path::Path;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The pages under `docs`, by their paths from the root.
fn manual() -> Vec<String> {
    let entries = fs::read_dir(Path::new(ROOT).join("docs")).expect("the manual's directory");
    let paths = entries.map(|entry| format!("docs/{}", entry.expect("a page").file_name().display()));
    paths.filter(|path| path.ends_with(".md")).collect()
}

/// The lines outside code blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2).flat_map(str::lines)
}

fn relative_links(page: &str) -> impl Iterator<Item = &str> {
    let outside_code = prose(page).flat_map(|line| line.split('`').step_by(2));
    let targets = outside_code.flat_map(|text| text.split("](").skip(1)).filter_map(|rest| rest.split_once(')'));
    targets.map(|(target, _)| target).filter(|target| !target.contains("://"))
}

/// Each heading's anchor, as GitHub makes it.
fn anchors(page: &str) -> impl Iterator<Item = String> {
    prose(page).filter(|line| line.starts_with('#')).map(|line| {
        let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.chars().filter(|it| it.is_alphanumeric() || matches!(it, '-' | '_')).collect()
    })
}

#[test]
fn links_lead_somewhere() {
    let mut broken = Vec::new();
    for name in manual().into_iter().chain(["README.md".into(), "CHANGELOG.md".into()]) {
        let page = Path::new(ROOT).join(&name);
        for link in relative_links(&read(&page)) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !(target.exists() && (anchor.is_empty() || anchors(&read(&target)).any(|it| it == anchor))) {
                broken.push(format!("{name}: {link}"));
            }
        }
    }
    assert!(broken.is_empty(), "broken links: {broken:#?}");
}

#[test]
fn readme_links_to_every_page() {
    let readme = read(&Path::new(ROOT).join("README.md"));
    let mut missing = manual();
    missing.retain(|page| relative_links(&readme).all(|link| link != page));
    assert!(missing.is_empty(), "the README leaves out {missing:?}");
}
