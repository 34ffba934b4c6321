//! `status --cluster` and `uninstall --cluster`.

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

use crate::config::{Flags, Mode};
use crate::kube::Access;
use crate::kube::marks::{LEFT, MODE_LABEL};
use crate::kube::removal::{Outcome, Removal, Stage};
use crate::kube::survey::{Member, Scope, Verdict};
use crate::output::{exit_code, printable, table};

#[derive(clap::Args)]
pub struct ScopeArgs {
    /// Every node of a Kubernetes cluster, in place of this one
    #[arg(long)]
    pub cluster: bool,

    /// With --cluster: the agents' namespace [default: any]
    #[arg(long, short, value_name = "NAME", requires = "cluster")]
    namespace: Option<String>,

    #[command(flatten)]
    access: Access,
}

#[derive(clap::Args)]
pub struct UninstallArgs {
    #[command(flatten)]
    pub scope: ScopeArgs,

    /// With --cluster: how long to wait for the nodes
    #[arg(long, value_name = "DURATION", requires = "cluster")]
    #[arg(default_value = "3m", value_parser = humantime::parse_duration)]
    timeout: Duration,

    /// With --cluster: go on past nodes that are down or fail, and say what was left where
    #[arg(long, requires = "cluster")]
    force: bool,
}

impl ScopeArgs {
    fn with_scope<T>(
        &self,
        work: impl AsyncFnOnce(Scope) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(async {
            let client = self.access.client().await?;
            work(Scope {
                client,
                namespace: self.namespace.clone(),
            })
            .await
        })
    }
}

pub fn status(args: &ScopeArgs, flags: &Flags) -> anyhow::Result<ExitCode> {
    let (members, agents_missing) =
        args.with_scope(async |scope| Ok((scope.members().await?, scope.agents_missing().await?)))?;
    let nodes: Vec<Row> = members.iter().map(Row::of).collect();
    let installed = nodes.iter().any(|row| row.state != Verdict::NotInstalled);
    let good = installed && agents_missing == 0 && nodes.iter().all(|row| row.good);
    flags.output.print(&Overview {
        good,
        installed,
        agents_missing,
        nodes,
    })?;
    Ok(exit_code(good))
}

pub fn uninstall(args: &UninstallArgs, flags: &Flags) -> anyhow::Result<ExitCode> {
    let UninstallArgs { timeout, force, .. } = *args;
    let outcome = args.scope.with_scope(async |scope| {
        Removal {
            scope,
            timeout,
            force,
        }
        .run()
        .await
    })?;
    flags.output.print(&outcome)?;
    Ok(exit_code(
        outcome.reached == Stage::Done && (force || outcome.left.is_empty()),
    ))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Overview {
    good: bool,
    installed: bool,
    /// Nodes that the DaemonSet selects and has no pod for.
    agents_missing: u32,
    nodes: Vec<Row>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    name: String,
    state: Verdict,
    good: bool,
    reasons: Vec<String>,
    mode: Option<Mode>,
    primary: Option<String>,
    paths: Option<usize>,
    paths_ready: Option<usize>,
    version: Option<String>,
}

impl Row {
    fn of(member: &Member) -> Self {
        let (state, reasons) = member.verdict();
        let report = member
            .report()
            .filter(|_| matches!(state, Verdict::Reported(_)));
        let report = report.as_ref();
        Self {
            name: member.name.clone(),
            state,
            good: member.is_good(),
            reasons,
            mode: report.map(|report| report.mode),
            primary: report.and_then(|report| report.primary.clone()),
            paths: report.map(|report| report.paths),
            paths_ready: report.map(|report| report.paths_ready),
            version: report.map(|report| report.agent.clone()),
        }
    }

    fn cells(&self) -> [String; 7] {
        let paths = self
            .paths_ready
            .zip(self.paths)
            .map(|(ready, all)| format!("{ready}/{all}"));
        [
            Some(self.name.clone()),
            Some(self.state.to_string()),
            self.mode.map(|mode| mode.to_string()),
            self.primary.clone(),
            paths,
            self.version.clone(),
            Some(self.reasons.join("; ")),
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
    }
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = [
            "NODE", "STATE", "MODE", "PRIMARY", "PATHS", "VERSION", "REASON",
        ];
        f.write_str(&table(header, self.nodes.iter().map(Row::cells)))?;
        match self.agents_missing {
            0 if self.installed => return Ok(()),
            0 => writeln!(
                f,
                "\nNo node has an agent. If berth is installed, see why with:"
            )?,
            missing => writeln!(
                f,
                "\nThe DaemonSet has no pod for {missing} of the nodes that it selects. See why with:"
            )?,
        }
        writeln!(
            f,
            "  kubectl describe daemonset --all-namespaces --selector app.kubernetes.io/name=berth"
        )
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (node, left) in self.left.iter().chain(&self.skipped) {
            writeln!(f, "{} is not handed back:", printable(node))?;
            left.iter()
                .try_for_each(|each| writeln!(f, "  {}", printable(each)))?;
        }
        let (done, all) = (
            self.handed_back.len(),
            self.handed_back.len() + self.left.len() + self.skipped.len(),
        );
        match self.reached {
            Stage::Refused => writeln!(
                f,
                "Nothing was changed. Bring those nodes back, or go on with --force."
            ),
            Stage::HandingBack => {
                writeln!(
                    f,
                    "Handed back {done} of {all} nodes; agents that still run keep trying. Run this again, or add --force."
                )?;
                writeln!(
                    f,
                    "To keep berth instead: kubectl label nodes --all {MODE_LABEL}-"
                )
            }
            Stage::Done if all == 0 => {
                writeln!(f, "No Node carries berth's marks, and no agent runs.")
            }
            Stage::Done => {
                writeln!(
                    f,
                    "Handed back {done} of {all} nodes. The agents are removed."
                )?;
                if done < all {
                    writeln!(
                        f,
                        "To finish on the others, run `berth-agent uninstall` on each, then: kubectl annotate node NAME {LEFT}-"
                    )?;
                }
                Ok(())
            }
        }
    }
}
