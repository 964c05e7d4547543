//! The kernel settings that have a bound. `tuning/90-hayase.conf` holds the same advice.

use super::host::{Host, HostChange};
use super::{Finding, Verdict};

/// 16 pipes of 1 MiB, and a broker takes only a quarter of the limit.
const PIPE_PAGES_PER_SHARD: u64 = 4 * 4096;

/// A bound on the last number in a setting's value.
#[derive(Clone, Copy)]
enum Bound {
    AtLeast(u64),
    AtMost(u64),
}

struct Rule {
    name: &'static str,
    bound: Bound,
    /// 0 means no limit, or that the same limit has been given in bytes.
    zero_is_good: bool,
    why: &'static str,
}

fn rules(shards: u64) -> [Rule; 10] {
    use Bound::{AtLeast, AtMost};
    let rule = |name, bound, why| Rule {
        name,
        bound,
        zero_is_good: false,
        why,
    };
    let unless_zero = |name, bound, why| Rule {
        zero_is_good: true,
        ..rule(name, bound, why)
    };
    let pipes =
        "Fetches pass through pipes, 16 of 1 MiB for each shard. Smaller ones take more calls.";
    let buffers = "This caps a connection's window, and so its rate over a long distance.";
    [
        rule("fs.pipe-max-size", AtLeast(1 << 20), pipes),
        unless_zero(
            "fs.pipe-user-pages-soft",
            AtLeast(shards * PIPE_PAGES_PER_SHARD),
            pipes,
        ),
        rule(
            "vm.dirty_background_ratio",
            AtMost(2),
            "Write-back starts late, so syncs find much to do and the disk works in bursts.",
        ),
        unless_zero(
            "vm.dirty_ratio",
            AtLeast(20),
            "Appends are held up as soon as this share of memory is dirty.",
        ),
        rule(
            "vm.dirty_expire_centisecs",
            AtMost(3000),
            "A record that nothing syncs can stay in memory this long, where a power cut loses it.",
        ),
        rule(
            "vm.swappiness",
            AtMost(10),
            "The broker's own memory may be swapped out to keep old log pages cached.",
        ),
        rule(
            "net.core.somaxconn",
            AtLeast(4096),
            "When many clients connect at once, those beyond this queue have to try again.",
        ),
        rule("net.ipv4.tcp_rmem", AtLeast(16 << 20), buffers),
        rule("net.ipv4.tcp_wmem", AtLeast(16 << 20), buffers),
        rule(
            "net.ipv4.tcp_slow_start_after_idle",
            AtMost(0),
            "A connection that has paused starts slowly again.",
        ),
    ]
}

impl Rule {
    fn check(&self, host: &Host) -> Option<Finding> {
        let file = format!("proc/sys/{}", self.name.replace('.', "/"));
        let from = host.value(&file)?;
        let (kept, last) = from.split_at(from.rfind(' ').map_or(0, |space| space + 1));
        let last: u64 = last.parse().ok()?;
        let wanted = match self.bound {
            _ if last == 0 && self.zero_is_good => last,
            Bound::AtLeast(least) => last.max(least),
            Bound::AtMost(most) => last.min(most),
        };
        if wanted == last {
            return Some(Finding::new(self.name, from, Verdict::Good));
        }
        let (found, to) = (from.clone(), format!("{kept}{wanted}"));
        let (why, changes) = (self.why, vec![HostChange { file, from, to }]);
        Some(Finding::new(
            self.name,
            found,
            Verdict::Fix { why, changes },
        ))
    }
}

pub(super) fn inspect(host: &Host) -> impl Iterator<Item = Finding> {
    let rules = rules(host.online_cores().len().max(1) as u64).into_iter();
    rules.map(|rule| {
        rule.check(host)
            .unwrap_or_else(|| Finding::unknown(rule.name))
    })
}
