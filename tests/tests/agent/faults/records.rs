//! Records that cannot be read.

use super::*;

#[test]
fn a_damaged_record_is_written_anew_from_the_cache_or_else_named() {
    isolated(|| {
        let node = node_with(Kind::CalicoVxlan);
        let agent = join();
        let web = run_pod(&node, "web", 8080);
        let record = files::tree(files::RECORDS).remove(0);
        let cached = files::read(web.cache_file());
        for (damage, cause) in files::DAMAGES {
            std::fs::remove_file(web.cache_file()).unwrap();
            damage(&record);
            eventually(|| names(&agent, "record-unreadable", cause));
            serves(&node, &web, 8080).unwrap();
            agent.answers("/readyz", 200).unwrap();

            files::replace(web.cache_file(), &cached);
            node.flush_ruleset();
            eventually(|| serves(&node, &web, 8080).and(is_well(&agent)));
        }
    });
}

#[test]
fn damage_to_the_agents_own_files_costs_only_what_they_held() {
    isolated(|| {
        node_with(Kind::CalicoVxlan);
        let own =
            ["sources.json", "timeline.json"].map(|name| format!("{}/{name}", files::STATE_DIR));
        join().stop();
        for (damage, _) in files::DAMAGES {
            own.iter().for_each(|path| damage(path.as_ref()));
            let agent = join();
            eventually(|| is_well(&agent));
            agent.stop();
            assert!(own.iter().all(|path| files::read(path).contains("bootId")));
        }
    });
}
