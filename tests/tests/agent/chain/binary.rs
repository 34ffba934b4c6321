//! The plugin's binary: restored, and upgraded under load.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use berth_tests::isolate::{BIN, PATH};

use super::*;

const RELEASE: &str = "/opt/release";

fn installed_from(folder: &str) -> Result<()> {
    let executable = fs::metadata(INSTALLED)?.permissions().mode() & 0o100 != 0;
    let same = fs::read(INSTALLED)? == fs::read(Path::new(folder).join("berth"))?;
    ensure!(executable && same, "another file is installed");
    Ok(())
}

/// Puts both programs into [`RELEASE`] as a package manager would. Each release differs from the
/// last by bytes at the end of the file, which the loader ignores.
fn release(number: usize) {
    for name in ["berth", "berth-agent"] {
        let mut program = fs::read(Path::new(BIN).join(name)).unwrap();
        program.extend(vec![0; number]);
        let new = Path::new(RELEASE).join("new");
        files::write(&new, program);
        fs::set_permissions(&new, fs::Permissions::from_mode(0o755)).unwrap();
        fs::rename(new, Path::new(RELEASE).join(name)).unwrap();
    }
}

fn start_released_agent() -> Agent {
    let mut command = Command::new(Path::new(RELEASE).join("berth-agent"));
    command.args(agent::command(&["run"]).get_args());
    // A child that another thread has forked may hold the new file open for a moment.
    eventually(|| {
        Ok(Command::new(command.get_program())
            .arg("--version")
            .output()?)
    });
    Agent::start_with(command.env_clear().env("PATH", PATH))
}

#[test]
fn it_is_put_back_whatever_happens_to_it_or_its_folder() {
    isolated(|| {
        let node = flannel_node();
        let _agent = Agent::start();
        eventually(|| chains("flannel berth"));
        let mut pod = Runtime::default().run(node.pod("first"));
        let mishaps: [fn() -> std::io::Result<()>; 5] = [
            || fs::remove_file(INSTALLED),
            || fs::write(INSTALLED, ""),
            || fs::set_permissions(INSTALLED, fs::Permissions::from_mode(0o644)),
            || fs::rename(BIN_DIR, "/opt/cni/moved"),
            || {
                fs::create_dir("/opt/cni/next")?;
                symlink("next", "/opt/cni/link")?;
                let exchange = nix::fcntl::RenameFlags::RENAME_EXCHANGE;
                let here = nix::fcntl::AT_FDCWD;
                Ok(nix::fcntl::renameat2(
                    here,
                    "/opt/cni/link",
                    here,
                    BIN_DIR,
                    exchange,
                )?)
            },
        ];
        for (number, mishap) in mishaps.into_iter().enumerate() {
            mishap().unwrap();
            eventually(|| installed_from(BIN));
            pod.stop();
            pod = Runtime::default().run(node.pod(&format!("web{number}")).ports([tcp(8080)]));
            node.client.expect(&pod, NODE, 8080);
        }
    });
}

#[test]
fn a_chain_never_names_a_binary_that_cannot_be_had() {
    isolated(|| {
        Node::boot();
        sample("flannel");
        release(0);
        let source = Path::new(RELEASE).join("berth");
        let whole = fs::read(&source).unwrap();
        files::write(&source, &whole[..whole.len() / 8]);
        let agent = start_released_agent();
        let why = eventually(|| finding(&agent.status()?, "binary-not-installed"));
        assert!(why.contains("not a working plugin"), "{why}");
        chains("flannel portmap").unwrap();

        files::write(&source, whole);
        eventually(|| chains("flannel berth"));
        installed_from(RELEASE).unwrap();

        fs::remove_file(source).unwrap();
        fs::remove_file(INSTALLED).unwrap();
        eventually(|| chains("flannel portmap"));
    });
}

#[test]
fn an_upgrade_under_load_fails_no_add_and_drops_no_connection() {
    isolated(|| {
        let node = flannel_node();
        release(0);
        let mut agent = Some(start_released_agent());
        eventually(|| chains("flannel berth"));
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        let connection = node.client.connect(Proto::Tcp, NODE, 8080);

        let churned = Runtime::default().create(node.pod("churn").ports([tcp(9000)]));
        let mut rounds = 0;
        let load = || {
            churned.add().unwrap();
            node.client.expect(&churned, NODE, 9000);
            for call in churned.calls("DEL", &chains("flannel berth").unwrap()) {
                fs::remove_file(churned.cache_file()).unwrap();
                call.ok();
            }
            connection.expect(&web);
            node.client.expect(&web, NODE, 8080);
            rounds += 1;
        };
        meanwhile(load, || {
            for number in 1..4 {
                if number == 2 {
                    agent.take().unwrap().stop();
                }
                release(number);
                // Dropping an agent kills it.
                drop(agent.take());
                agent = Some(start_released_agent());
                eventually(|| installed_from(RELEASE));
            }
        });
        assert!(rounds > 0);
        connection.expect(&web);
    });
}
