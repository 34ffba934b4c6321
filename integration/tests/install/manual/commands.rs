//! Command lines, through the programs' own parsers.

use std::process::Command;

use berth_agent::commands::parser;
use berth_tests::Running;
use clap::error::ErrorKind;

use super::page::{Code, INLINE, snippets};
use crate::run;

/// What a reader would put in place of a word in capitals, where not every text will do.
const PLACEHOLDERS: [(&str, &str); 4] = [
    ("--cni NAME", "--cni calico"),
    ("--port PORT", "--port 8080"),
    ("completions SHELL", "completions bash"),
    ("preset=NAME", "preset=k3s"),
];

/// The shell text of the manual: scripts, what follows a prompt, a unit's commands, inline code.
fn scripts() -> Vec<(&'static Code, String)> {
    let after = |code: &'static Code, mark: &str| {
        let lines = code.text.lines().filter_map(|line| line.split_once(mark));
        Vec::from_iter(lines.map(|(_, rest)| rest)).join("\n")
    };
    let mut scripts = Vec::new();
    for language in ["sh", "console", "ini", INLINE] {
        scripts.extend(snippets(language).into_iter().map(|code| match language {
            "console" => (code, after(code, "$ ")),
            "ini" => (code, after(code, "=")),
            // Brackets mark what is optional.
            INLINE => (code, code.text.replace(['[', ']'], "")),
            _ => (code, code.text.clone()),
        }));
    }
    scripts
}

/// Every simple command, as words.
fn commands() -> Vec<(&'static Code, Vec<String>)> {
    let mut commands = Vec::new();
    for (code, script) in scripts() {
        let filled = (PLACEHOLDERS.iter()).fold(script.replace("\\\n", " "), |text, (from, to)| {
            text.replace(from, to)
        });
        for line in filled.lines() {
            let words = shlex::split(line);
            assert!(words.is_some() || code.language == INLINE, "{code}");
            let words = words.unwrap_or_default();
            let ends = |word: &String| ["&", "&&", "|", ";", "--"].contains(&word.as_str());
            for command in words.split(ends) {
                let words = command.iter().take_while(|word| !word.starts_with('>'));
                let words = words.skip_while(|word| *word == "sudo" || word.contains('='));
                commands.push((code, words.cloned().collect()));
            }
        }
    }
    commands
}

/// The arguments of each call of `program`, of which there must be some.
fn calls(program: &str) -> Vec<(&'static Code, Vec<String>)> {
    let arguments = |(code, words): (&'static Code, Vec<String>)| {
        let (first, rest) = words.split_first()?;
        (first.rsplit('/').next() == Some(program)).then(|| (code, rest.to_vec()))
    };
    let calls: Vec<_> = commands().into_iter().filter_map(arguments).collect();
    assert!(!calls.is_empty(), "the manual never runs {program}");
    calls
}

#[test]
fn bash_takes_every_script() {
    for code in snippets("sh") {
        let outcome = Running::start(Command::new("bash").arg("-n"), &code.text).wait();
        assert!(outcome.success(), "{code}\n{outcome}");
    }
}

#[test]
fn the_agent_takes_every_command_line() {
    // Prose leaves out the program's name, as in `status --cluster`.
    let short = commands().into_iter().filter(|(code, words)| {
        matches!(&words[..], [first, flag, ..] if code.language == INLINE
            && flag.starts_with("--") && parser().find_subcommand(first).is_some())
    });
    for (code, arguments) in calls("berth-agent").into_iter().chain(short) {
        let line = ["berth-agent".to_owned()].into_iter().chain(arguments);
        let Err(error) = parser().try_get_matches_from(line) else {
            continue;
        };
        let only_names_it = matches!(
            error.kind(),
            ErrorKind::MissingRequiredArgument
                | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        );
        assert!(
            !error.use_stderr() || (only_names_it && code.language == INLINE),
            "{code}\n{error}"
        );
    }
}

#[test]
fn the_manual_names_every_command_and_flag() {
    let all = [INLINE, "sh"].into_iter().flat_map(snippets);
    let words = all.flat_map(|code| code.text.split([' ', '\n', '[', ']', '=']));
    let words: Vec<_> = words.collect();
    let parser = parser();
    let commands = parser.get_subcommands();
    let mut names = Vec::from_iter(commands.map(|command| command.get_name().to_owned()));
    for command in parser.get_subcommands().chain([&parser]) {
        let flags = command.get_arguments().filter(|flag| !flag.is_hide_set());
        names.extend(flags.filter_map(|flag| Some(format!("--{}", flag.get_long()?))));
    }
    names.retain(|name| !words.contains(&name.as_str()));
    assert!(names.is_empty(), "the manual lacks {names:?}");
}

#[test]
fn make_knows_every_target() {
    for (code, arguments) in calls("make") {
        for target in arguments.iter().filter(|word| !word.contains('=')) {
            let outcome = run(&format!("make --dry-run {target}"));
            assert!(outcome.success(), "{code}\n{outcome}");
        }
    }
}

mod kubernetes {
    use super::calls;
    use crate::kubernetes_chart::template;

    #[test]
    fn the_chart_takes_every_value_that_helm_is_given() {
        for (code, arguments) in calls("helm") {
            let sets = arguments.windows(2).filter(|pair| pair[0] == "--set");
            let outcome = template(&Vec::from_iter(sets.map(|pair| pair.join(" "))).join(" "));
            assert!(outcome.success(), "{code}\n{outcome}");
        }
    }

    /// Without these words, Helm would reset every other value, or go back to a failed uninstall.
    #[test]
    fn an_upgrade_or_a_rollback_keeps_the_operators_values() {
        for (code, arguments) in calls("helm") {
            let needed = match &arguments[..] {
                [verb, _, ..] if verb == "upgrade" => "--reset-then-reuse-values",
                [verb, _, ..] if verb == "rollback" => "REVISION",
                _ => continue,
            };
            assert!(arguments.iter().any(|word| word == needed), "{code}");
        }
    }
}
