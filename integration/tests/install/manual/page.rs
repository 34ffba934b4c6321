//! The Markdown files, as their code, links and headings.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::LazyLock;

use berth_tests::files::tree;
use berth_tests::isolate::repository;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use crate::read;

/// The language of code within a line.
pub const INLINE: &str = "inline";

pub static PAGES: LazyLock<Vec<Page>> = LazyLock::new(|| {
    let docs = tree(repository().join("docs"));
    let docs = docs.iter().filter_map(|file| {
        let path = file.strip_prefix(repository()).ok()?.to_str()?;
        path.ends_with(".md").then_some(path)
    });
    let others = ["README.md", "CHANGELOG.md"];
    docs.chain(others).map(Page::read).collect()
});

#[derive(Default)]
pub struct Page {
    /// From the top of the repository.
    pub path: String,
    pub code: Vec<Code>,
    pub links: Vec<String>,
    pub anchors: BTreeSet<String>,
}

#[derive(Clone, Default)]
pub struct Code {
    /// `PATH:LINE`.
    place: String,
    /// The anchor of the heading above.
    pub section: String,
    pub language: String,
    pub text: String,
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.text)
    }
}

/// All of the manual's code in one language, of which there must be some.
pub fn snippets(language: &str) -> Vec<&'static Code> {
    let all = PAGES.iter().flat_map(|page| &page.code);
    let found: Vec<_> = all.filter(|code| code.language == language).collect();
    assert!(!found.is_empty(), "the manual has no {language}");
    found
}

impl Page {
    pub fn at(path: &Path) -> Option<&'static Self> {
        let path = path.canonicalize().ok()?;
        let root = repository().canonicalize().ok()?;
        PAGES.iter().find(|page| root.join(&page.path) == path)
    }

    fn read(path: &str) -> Self {
        let source = read(path);
        let mut page = Self {
            path: path.to_owned(),
            ..Self::default()
        };
        // `words` is the text since the last heading or block began.
        let (mut section, mut language, mut words) = <(String, String, String)>::default();
        for (event, range) in Parser::new_ext(&source, Options::ENABLE_TABLES).into_offset_iter() {
            let code = |language: &str, text: &str| Code {
                place: format!("{path}:{}", source[..range.start].split('\n').count()),
                section: section.clone(),
                language: language.to_owned(),
                text: text.to_owned(),
            };
            match event {
                Event::Start(Tag::Heading { .. }) => words.clear(),
                Event::End(TagEnd::Heading(_)) => {
                    section = anchor(&words);
                    page.anchors.insert(section.clone());
                }
                Event::Start(Tag::CodeBlock(kind)) => {
                    words.clear();
                    language = match kind {
                        CodeBlockKind::Fenced(language) => language.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                }
                Event::End(TagEnd::CodeBlock) => page.code.push(code(&language, &words)),
                Event::Code(text) => {
                    page.code.push(code(INLINE, &text));
                    words.push_str(&text);
                }
                Event::Text(text) => words.push_str(&text),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                _ => {}
            }
        }
        page
    }
}

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = |c: char| c.is_alphanumeric() || "-_ ".contains(c);
    let heading = heading.to_lowercase().replace(|c| !kept(c), "");
    heading.replace(' ', "-")
}
