//! A node to which random things happen, and what must be true of it afterwards.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use berth_tests::*;
use fastrand::Rng;
use serde_json::{Value, json};

const PORTS: [u16; 3] = [8080, 8081, 8082];
const MOST_PODS: usize = 6;
/// A little more than an ADD makes, so that most kills land and some come too late.
const SYSTEM_CALLS: usize = 140;
/// How much of its history a failure prints.
const TOLD_LINES: usize = 300;
/// For one try. A miss is tried again.
const ANSWER: Duration = Duration::from_millis(200);
/// How many pods end before a check looks for their traces.
const MOST_ENDED: usize = 16;

struct Member {
    sandbox: Sandbox,
    claims: Vec<(Proto, u16)>,
}

pub struct World<'a> {
    node: &'a Cluster,
    primary: StandIn,
    pub random: Rng,
    pub agent: Option<Agent>,
    /// Oldest first.
    live: Vec<Member>,
    /// Gone without a DEL, which may still come.
    vanished: Vec<Sandbox>,
    ended: Vec<Sandbox>,
    /// UDP flows as old as the node, one for each port.
    flows: Vec<Connection>,
    born: usize,
    history: History,
}

/// The latest things that happened, printed if the test fails.
struct History {
    seed: u64,
    steps: u64,
    lines: VecDeque<String>,
}

impl History {
    fn tell(&mut self, news: impl AsRef<str>) {
        if self.lines.len() == TOLD_LINES {
            self.lines.pop_front();
        }
        (self.lines).push_back(format!("{}: {}", self.steps, news.as_ref()));
    }
}

impl Drop for History {
    fn drop(&mut self) {
        if thread::panicking() {
            self.lines.iter().for_each(|line| println!("{line}"));
        }
        println!("BERTH_SEED={} BERTH_STEPS={}", self.seed, self.steps);
    }
}

impl<'a> World<'a> {
    pub fn new(node: &'a Cluster, seed: u64) -> Self {
        let mut primary = node.primary(Kind::CalicoVxlan);
        primary.finish();
        agent::configure(&json!({"routes": [{"dst": "10.71.0.0/16"}]}));
        let agent = Agent::start();
        eventually(|| agent.answers("/readyz", 200));
        // The node serves no port: a late answer would start a flow of its own, which berth leaves be.
        node.sysctl("ipv4/icmp_ratemask", "0");
        let flow = |port: &u16| node.client.connect(Proto::Udp, NODE, *port);
        Self {
            node,
            primary,
            random: Rng::with_seed(seed),
            agent: Some(agent),
            live: Vec::new(),
            vanished: Vec::new(),
            ended: Vec::new(),
            flows: PORTS.iter().map(flow).collect(),
            born: 0,
            history: History {
                seed,
                steps: 0,
                lines: VecDeque::new(),
            },
        }
    }

    pub fn pods(&self) -> usize {
        self.live.len()
    }

    /// Anything but a start or an end of the agent.
    pub fn step(&mut self) {
        self.history.steps += 1;
        let some = !self.live.is_empty();
        match self.random.u8(..18) {
            0..6 if self.live.len() < MOST_PODS => self.add(),
            0..9 if some => self.delete(),
            9 if some => self.vanish(),
            10 => self.collect(),
            11..13 => self.flush(),
            13..15 if some => self.flap_veth(),
            15 => self.flap_tunnel(),
            16 => self.rewrite_conflist(),

            _ => self.race(),
        }
        self.flows.iter().for_each(Connection::send);
    }

    fn create(&mut self) -> Member {
        let (mut claims, mut mappings) = (Vec::new(), Vec::new());
        for _ in 0..self.random.usize(..4) {
            let claim = (
                Proto::BOTH[self.random.usize(..2)],
                PORTS[self.random.usize(..PORTS.len())],
            );
            let host_ip = ["", "", "0.0.0.0", NODE][self.random.usize(..4)];
            if !claims.contains(&claim) {
                claims.push(claim);
                mappings.push(mapping(claim.0.name(), host_ip, claim.1));
            }
        }
        self.born += 1;
        let name = format!("pod{}", self.born);
        self.history
            .tell(format!("{name} asks for {}", Value::from(mappings.clone())));
        // Addresses come round again soon, as they do in a small block.
        let taken = |address: &String| {
            self.live
                .iter()
                .any(|member| member.sandbox.address() == address)
        };
        let mut addresses =
            (0..).map(|offset| format!("10.244.0.{}", 10 + (self.born + offset) % 12));
        let address = addresses.find(|address| !taken(address)).unwrap();
        let spec = self.node.pod(&name).address(&address).ports(mappings);
        let sandbox = Runtime::default().create(spec);
        Member { sandbox, claims }
    }

    /// Perhaps runs berth's part of `verb` and kills it on the way.
    fn perhaps_kill(&mut self, verb: &str, sandbox: &Sandbox) -> bool {
        let (wanted, calls) = (self.random.u8(..3) == 0, self.random.usize(..SYSTEM_CALLS));
        if wanted {
            self.history
                .tell(format!("  its {verb} is killed after {calls} system calls"));
            let call = sandbox
                .calls(verb, &Runtime::default().chain().unwrap())
                .remove(0);
            call.set("prevResult", sandbox.result.clone())
                .killed_after(calls);
        }
        wanted
    }

    fn add(&mut self) {
        let member = self.create();
        if self.perhaps_kill("ADD", &member.sandbox) {
            member.sandbox.stop();
            self.ended.push(member.sandbox);
        } else {
            member.sandbox.add().unwrap();
            self.live.push(member);
        }
    }

    /// An ADD, the oldest pod's DEL and a flush, all at once.
    fn race(&mut self) {
        let new = self.create();
        let old = (!self.live.is_empty()).then(|| self.live.remove(0).sandbox);
        self.history
            .tell("  beside a flush and the oldest pod's DEL");
        let node = self.node;
        let jobs: [&(dyn Fn() + Sync); 3] = [
            &|| drop(new.sandbox.add().unwrap()),
            &|| old.iter().for_each(Sandbox::stop),
            &|| node.flush_ruleset(),
        ];
        in_parallel(jobs, |job| job());
        self.live.push(new);
        self.ended.extend(old);
    }

    fn take_any(&mut self) -> Sandbox {
        self.live
            .remove(self.random.usize(..self.live.len()))
            .sandbox
    }

    fn delete(&mut self) {
        let sandbox = self.take_any();
        self.history.tell(format!("{} stops", sandbox.name));
        self.perhaps_kill("DEL", &sandbox);
        sandbox.stop();
        self.ended.push(sandbox);
    }

    fn vanish(&mut self) {
        let sandbox = self.take_any();
        self.history
            .tell(format!("{} vanishes, leaving its cache file", sandbox.name));
        sandbox.unplug();
        self.vanished.push(sandbox);
    }

    fn collect(&mut self) {
        self.history
            .tell("GC, then late DELs for the pods that vanished");
        let chain = Runtime::default().chain().unwrap();
        let valid = |member: &Member| json!({"containerID": member.sandbox.id, "ifname": "eth0"});
        let valid: Vec<_> = self.live.iter().map(valid).collect();
        let conf = json!({"cniVersion": "1.1.0", "name": chain["name"], "type": "berth"});
        Call::new("GC", conf)
            .set("cni.dev/valid-attachments", valid)
            .ok();
        for sandbox in self.vanished.drain(..) {
            sandbox
                .calls("DEL", &chain)
                .remove(0)
                .env("CNI_NETNS", "")
                .ok();
            self.ended.push(sandbox);
        }
    }

    fn flush(&mut self) {
        let script =
            ["flush ruleset", "table inet berth; flush table inet berth"][self.random.usize(..2)];
        self.history.tell(script);
        self.node.nft(script);
    }

    fn flap_veth(&mut self) {
        let sandbox = &self.live[self.random.usize(..self.live.len())].sandbox;
        let veth = &sandbox.veth;
        let back = if self.random.bool() { "up" } else { "down" };
        self.history.tell(format!(
            "{}'s veth goes down, and is left {back}",
            sandbox.name
        ));
        self.node
            .ip(&format!("link set {veth} down; link set {veth} {back}"));
    }

    fn flap_tunnel(&mut self) {
        self.history.tell("the tunnel is made anew");
        self.node.ip(&format!("link del {}", self.primary.device()));
        for step in [Step::Link, Step::Address, Step::Routes] {
            self.primary.take(step);
        }
    }

    fn rewrite_conflist(&mut self) {
        self.history.tell("the primary rewrites its conflist");
        let mut conf = files::fixture("conflists/calico/10-calico.conflist");
        conf["plugins"][0]["mtu"] = self.random.u16(1300..1500).into();
        let write = [files::write, files::replace][self.random.usize(..2)];
        write(self.primary.conflist(), conf.to_string());
    }

    pub fn toggle_agent(&mut self) {
        self.history.steps += 1;
        let gently = self.random.bool();
        let (news, next) = match self.agent.take() {
            None => ("starts", Some(Agent::start())),
            Some(agent) if gently => {
                agent.stop();
                ("stops", None)
            }
            Some(_) => ("is killed", None),
        };
        self.history.tell(format!("the agent {news}"));
        self.agent = next;
    }

    /// Whether the answer is that of the newest live claimant, or else of the node.
    fn judge(&self, claim: (Proto, u16), answer: io::Result<Answer>) -> Result<()> {
        let newest = (self.live.iter()).rfind(|member| member.claims.contains(&claim));
        let wanted = newest.map_or(&self.node.name, |member| &member.sandbox.name);
        let who = match &answer {
            Ok(answer) => Some(&answer.who),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Some(&self.node.name),
            Err(_) => None,
        };
        ensure!(
            who == Some(wanted),
            "{claim:?}: wanted {wanted}, got {answer:?}"
        );
        Ok(())
    }

    pub fn check(&mut self) {
        self.history.tell("check");
        self.agent.get_or_insert_with(Agent::start);
        eventually(|| {
            for (port, proto) in PORTS
                .into_iter()
                .flat_map(|port| Proto::BOTH.map(|proto| (port, proto)))
            {
                let answer = self.node.client.ask_within(ANSWER, proto, NODE, port);
                self.judge((proto, port), answer)?;
            }
            for Member { sandbox, .. } in &self.live {
                sandbox.reaches(&self.node.client, Proto::Tcp, REMOTE, POD_PORT)?;
                let route = sandbox.route_to(REMOTE);
                ensure!(
                    route["dst"] == "10.71.0.0/16",
                    "{} has only {route}",
                    sandbox.name
                );
            }
            Ok(())
        });
        for (flow, port) in self.flows.iter().zip(PORTS) {
            eventually(|| {
                self.judge((Proto::Udp, port), flow.ask_within(ANSWER))
                    .context("on the old flow")
            });
        }
        if self.ended.len() >= MOST_ENDED {
            eventually(|| self.ended_are_forgotten());
            for sandbox in self.ended.drain(..) {
                // Only a pod that vanished has left them.
                sandbox
                    .cache_files()
                    .iter()
                    .for_each(|file| drop(fs::remove_file(file)));
            }
        }
    }

    /// By name alone, because their addresses may be other pods' by now.
    fn ended_are_forgotten(&self) -> Result<()> {
        let traces = format!("{}{:?}", self.node.ruleset(), files::names(files::RECORDS));
        for sandbox in &self.ended {
            let is_named = traces.contains(&sandbox.id[..12]);
            ensure!(!is_named, "{} is still in {traces}", sandbox.name);
        }
        Ok(())
    }

    pub fn end(mut self) {
        while !self.live.is_empty() {
            self.delete();
        }
        self.check();
        for sandbox in self.ended.iter().chain(&self.vanished) {
            eventually(|| sandbox.is_forgotten());
        }
        self.agent.take().unwrap().stop();
        agent::run(&["uninstall"]).text();
        assert!(!self.node.ruleset().contains("berth"));
        assert_eq!(files::tree(files::STATE_DIR), [] as [std::path::PathBuf; 0]);
        assert_eq!(Runtime::default().configs(), ["10-calico.conflist"]);
    }
}
