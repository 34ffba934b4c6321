//! Taking an owner's elements out without the wait that a deletion costs.
//!
//! Once a transaction has deleted anything, closing the socket waits for an RCU grace period: some
//! 12 ms. An element can instead be told to expire, which takes one tick of the kernel's clock.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::claims::Wanted;
use super::flows::Stale;
use super::layout::Loopback;
use super::observe::{Observed, observe};
use super::slot::Slot;
use super::{Error, Held, Reach, TABLE, classify, converge, plan};
use crate::netlink::nft::{Change, Element, Value, Verdict};
use crate::netlink::{self, Kernel};

const POLL: Duration = Duration::from_micros(200);
/// Many ticks of the slowest clock.
const PATIENCE: Duration = Duration::from_secs(1);

#[must_use = "the ports forward until it has been awaited"]
#[derive(Default)]
pub struct Release {
    /// The UDP flows to flush once the ports are gone.
    pub stale: BTreeSet<Stale>,
    last_to_expire: Option<Slot>,
}

/// Starts to take out what `owner` holds. Hold the node lock for this, and not for the wait.
pub fn release(kernel: &mut Kernel, owner: &str, held: Held<'_>) -> Result<Release, Error> {
    let (nothing, reach) = (Wanted::default(), Reach::Owner { owner, held });
    let observed = observe(kernel, &nothing, &reach).map_err(classify)?;
    let plan = plan::plan(&nothing, &reach, &observed, Loopback::Hidden);
    if plan.is_empty() {
        return Ok(Release::default());
    }
    // An older kernel accepts this and ignores it.
    if let Some((changes, last)) = expiry(&plan.deleted, observed)
        && kernel.netfilter()?.commit(TABLE, &changes).is_ok()
        && element(kernel, last)?.is_none_or(|element| element.expiring)
    {
        return Ok(Release {
            stale: plan.stale,
            last_to_expire: Some(last),
        });
    }
    Ok(Release {
        stale: converge(kernel, &[], &reach)?.stale,
        last_to_expire: None,
    })
}

impl Release {
    /// Returns once none of the ports forwards any more.
    pub fn wait(&self, kernel: &mut Kernel) -> netlink::Result<()> {
        let started = Instant::now();
        while let Some(slot) = self.last_to_expire.filter(|_| started.elapsed() < PATIENCE)
            && element(kernel, slot)?.is_some_and(|element| element.expiring)
        {
            sleep(POLL);
        }
        Ok(())
    }
}

/// `None` where an element refers to a chain: expired, it would pin that chain for a while yet.
fn expiry(slots: &[Slot], mut observed: Observed) -> Option<(Vec<Change>, Slot)> {
    let mut by_set = BTreeMap::<_, Vec<_>>::new();
    for slot in slots {
        let element = observed.elements.remove(slot)?;
        if matches!(
            element.value,
            Value::Verdict(Verdict::Goto(_) | Verdict::Jump(_))
        ) {
            return None;
        }
        by_set.entry(slot.set()).or_default().push((
            slot.key(),
            Element {
                expiring: true,
                ..element
            },
        ));
    }
    let last = *slots.iter().max_by_key(|slot| slot.set())?;
    let changes = by_set
        .into_iter()
        .map(|(set, elements)| Change::AddElements(set, elements));
    Some((changes.collect(), last))
}

fn element(kernel: &mut Kernel, slot: Slot) -> netlink::Result<Option<Element>> {
    let mut observed = Observed::default();
    observed.get(kernel.netfilter()?, [&slot])?;
    Ok(observed.elements.remove(&slot))
}
