//! The node's processes. Their arguments and environment hold secrets, so only named values get out.

use std::path::PathBuf;
use std::{env, fs, io};

/// One of these runs on every node that has pods.
const RUNTIMES: [&str; 6] = [
    "kubelet",
    "containerd",
    "crio",
    "dockerd",
    "k3s",
    "kubelite",
];

pub struct Process {
    pub pid: u32,
    /// The program's file name.
    pub name: String,
    arguments: Vec<String>,
}

impl Process {
    pub fn new(pid: u32, command_line: &str) -> Option<Self> {
        // A program that sets its own title, as k3s and BIRD do, separates the words with spaces.
        let mut words = command_line
            .split(['\0', ' '])
            .filter(|word| !word.is_empty());
        let mut name = words.next()?.rsplit('/').next()?;
        let mut arguments: Vec<_> = words.collect();
        // The kernel puts a script's interpreter first, and hyperkube is any component by its first argument.
        if name.starts_with("python") || name == "hyperkube" {
            let program = arguments.iter().position(|word| !word.starts_with('-'))?;
            name = arguments.remove(program).rsplit('/').next()?;
        }
        Some(Self {
            pid,
            name: name.to_owned(),
            arguments: arguments.into_iter().map(str::to_owned).collect(),
        })
    }

    /// Any user can give a process any name and arguments.
    pub fn is_root(&self) -> bool {
        let status = fs::read_to_string(self.file("status")).unwrap_or_default();
        status.lines().any(|line| line.starts_with("Uid:\t0\t"))
    }

    pub fn has_argument(&self, wanted: impl Fn(&str) -> bool) -> bool {
        self.arguments.iter().any(|argument| wanted(argument))
    }

    /// The last value given for `--name`.
    pub fn flag(&self, name: &str) -> Option<&str> {
        flag(self.arguments.iter().map(String::as_str), name)
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        let all = fs::read(self.file("environ")).ok()?;
        let all = String::from_utf8_lossy(&all);
        all.split('\0')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
            .map(str::to_owned)
    }

    /// A file in the process's folder of `/proc`.
    pub fn file(&self, name: &str) -> PathBuf {
        PathBuf::from(format!("/proc/{}/{name}", self.pid))
    }
}

/// The last value among `words` of `--name=value` or `--name value`.
pub fn flag<'a>(mut words: impl Iterator<Item = &'a str>, name: &str) -> Option<&'a str> {
    let mut found = None;
    while let Some(word) = words.next() {
        match word
            .strip_prefix("--")
            .and_then(|word| word.strip_prefix(name))
        {
            Some("") => found = words.next(),
            Some(rest) => found = rest.strip_prefix('=').or(found),
            None => {}
        }
    }
    found
}

/// Every process of the node, leaving out those known to be in another network namespace.
pub fn list() -> io::Result<Vec<Process>> {
    let own = fs::read_link("/proc/thread-self/ns/net")?;
    let mut processes = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        let Ok(pid) = entry.file_name().to_string_lossy().parse() else {
            continue;
        };
        if fs::read_link(entry.path().join("ns/net")).is_ok_and(|namespace| namespace != own) {
            continue;
        }
        // One that ends meanwhile has no command line.
        let command_line = fs::read(entry.path().join("cmdline")).unwrap_or_default();
        processes.extend(Process::new(pid, &String::from_utf8_lossy(&command_line)));
    }
    let sees_node = processes
        .iter()
        .any(|process| RUNTIMES.iter().any(|name| process.name.starts_with(name)));
    if env::var_os("KUBERNETES_SERVICE_HOST").is_some() && !sees_node {
        return Err(io::Error::other(
            "this pod cannot see the node's processes: use `kubectl debug node`",
        ));
    }
    Ok(processes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_the_program_and_finds_its_flags_however_they_are_written() {
        for line in [
            "/usr/bin/kube-proxy\0--cluster-cidr=a\0--cluster-cidr-x=b\0",
            "kube-proxy --cluster-cidr b --cluster-cidr a",
            "/hyperkube\0kube-proxy\0--cluster-cidr\0a",
            "/usr/bin/python3\0-s\0/usr/sbin/kube-proxy\0--cluster-cidr=a",
        ] {
            let process = Process::new(1, line).unwrap();
            assert_eq!(
                (process.name.as_str(), process.flag("cluster-cidr")),
                ("kube-proxy", Some("a")),
                "{line:?}"
            );
        }
        assert!(Process::new(2, "").is_none());
    }
}
