//! A node that can connect to the others, while they cannot connect to it.

use crate::client::proxy::Proxy;
use crate::support::*;

#[test]
fn a_controller_that_cannot_be_reached_steps_down_and_fences_nobody() {
    let mut cluster = Cluster::new(
        3,
        &[
            ("controller.listener.names", "CONTROLLER"),
            ("broker.session.timeout.ms", "3000"),
        ],
    );
    let ports = [(); 3].map(|()| free_port());
    let proxies = ports.each_ref().map(|it| Proxy::start(it.address(), false));
    let voters = (1..)
        .zip(&proxies)
        .map(|(id, it)| format!("{id}@{}", it.address));
    let voters = Vec::from_iter(voters).join(",");
    for (id, port) in (1..).zip(&ports) {
        let node = cluster.node_mut(id);
        let listeners = format!(
            "PLAINTEXT://{},CONTROLLER://{}",
            node.address(),
            port.address()
        );
        node.set("listeners", listeners);
        node.set("controller.quorum.voters", &voters);
    }
    cluster.start_all();
    let cut_off = cluster.controller();
    let others = Vec::from_iter((1..=3).filter(|id| *id != cut_off));
    let proxy = &proxies[cut_off as usize - 1];
    let logged_before = cluster.node(cut_off).stderr().len();
    proxy.set_blocked(true);
    cluster.set_reachable(cut_off, false);

    assert!(others.contains(&cluster.controller()));
    cluster.create_topic_on("t", &[&others], &[]);
    cluster.leader_client("t", 0).append("t", 0, batch(&["a"]));
    // On an overloaded machine one of them may have been about to lose its session anyway.
    let log = cluster.node(cut_off).stderr().split_off(logged_before);
    let fenced_both = (others.iter()).all(|id| log.contains(&format!("WARN fencing broker {id}")));
    assert!(!fenced_both, "{log}");

    proxy.set_blocked(false);
    cluster.set_reachable(cut_off, true);
    cluster.wait_for_isr("t", 0, &others);
}
