//! Links, anchors and paths into the repository.

use berth_tests::files::names;
use berth_tests::isolate::repository;

use super::page::{INLINE, PAGES, Page, snippets};

/// The pages and anchors that a page's relative links lead to.
fn targets(page: &Page) -> impl Iterator<Item = (&str, std::path::PathBuf, Option<&str>)> {
    let relative = page.links.iter().filter(|link| !link.contains("://"));
    relative.map(|link| {
        let mut parts = link.splitn(2, '#');
        let own = repository().join(&page.path);
        let file = match parts.next().unwrap() {
            "" => own,
            file => own.with_file_name(file),
        };
        (link.as_str(), file, parts.next())
    })
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in PAGES.iter() {
        for (link, file, anchor) in targets(page) {
            let has = |anchor| Page::at(&file).is_some_and(|page| page.anchors.contains(anchor));
            if !file.exists() || !anchor.is_none_or(has) {
                broken.push(format!("{}: {link}", page.path));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_links_every_page() {
    let readme = Page::at(&repository().join("README.md")).unwrap();
    let linked = targets(readme).filter_map(|(_, file, _)| Page::at(&file));
    let linked: Vec<_> = linked.chain([readme]).map(|page| &page.path).collect();
    let all = PAGES.iter().map(|page| &page.path);
    let missing: Vec<_> = all.filter(|path| !linked.contains(path)).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn every_path_into_the_repository_exists() {
    let mut folders = names(repository());
    folders.retain(|name| !["target", "dist"].contains(&name.as_str()));
    let mut missing = Vec::new();
    for code in [INLINE, "sh"].into_iter().flat_map(snippets) {
        let is_pattern = |c: char| c.is_uppercase() || "*{".contains(c);
        let paths = code.text.split_whitespace().filter(|word| {
            let top = word.split_once('/').map(|(top, _)| top.to_owned());
            top.is_some_and(|top| folders.contains(&top)) && !word.contains(is_pattern)
        });
        let paths = paths.filter(|path| !repository().join(path).exists());
        missing.extend(paths.map(|path| format!("{path} in {code}")));
    }
    assert!(missing.is_empty(), "{missing:#?}");
}
