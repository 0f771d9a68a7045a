//! The links between the devices of one process, each of which has proved itself.

use std::sync::Arc;

use ferrule_runtime::graph::{Builder, DType, Tensor};
use ferrule_runtime::tune::Tune;
use ferrule_runtime::{Backend, DeviceLink, Error, Options, Result, Session};

/// The pattern spans several pages of any size.
const PATTERN_LEN: usize = 40_000;

/// A rank's link to each other rank. Where there is none, tensors pass through the host.
#[derive(Clone, Default)]
pub(crate) struct RankLinks(Arc<[Option<Box<dyn DeviceLink>>]>);

impl RankLinks {
    pub(crate) fn to(&self, receiver: usize) -> Option<&dyn DeviceLink> {
        self.0.get(receiver)?.as_deref()
    }
}

/// The links of each of these devices. One that fails its check is left out, with a warning.
pub(crate) fn connect(devices: &[&Arc<dyn Backend>], options: &Options) -> Result<Vec<RankLinks>> {
    let mut all = Vec::new();
    for (from, &sender) in devices.iter().enumerate() {
        let mut links = Vec::new();
        for (to, &receiver) in devices.iter().enumerate() {
            let Some(link) = sender.link_to(&**receiver).filter(|_| from != to) else {
                links.push(None);
                continue;
            };
            let way = format!("the link from rank {from} to rank {to} through {}", link.description());
            links.push(match check(&*link, sender, receiver, options) {
                Ok(()) => {
                    log::info!("{way} works");
                    Some(link)
                }
                Err(error) if error.kind().is_limit() => return Err(error),
                Err(error) => {
                    log::warn!("{way} has failed its check, so its tensors are downloaded and uploaded: {error}");
                    None
                }
            });
        }
        all.push(RankLinks(links.into()));
    }
    Ok(all)
}

/// Sends two patterns in the way that a split would. A driver may accept memory of another device, and then read zeros from it,
/// or what was there before.
fn check(
    link: &dyn DeviceLink,
    sender: &Arc<dyn Backend>,
    receiver: &Arc<dyn Backend>,
    options: &Options,
) -> Result<()> {
    let g = Builder::new();
    g.output("y", (g.input("x", DType::I32, [PATTERN_LEN])? + 1)?)?;
    let graph = g.finish();
    let mut options = options.clone();
    options.tune = Tune::Off;
    options.dump = None;
    let first = Session::new(graph.clone(), [sender.clone()], options.clone())?;
    let second = Session::new(graph, [receiver.clone()], options)?;
    for factor in [7919, -104] {
        let pattern = |offset: i32| Tensor::vector((0..PATTERN_LEN as i32).map(|i| i * factor + offset).collect());
        let queued = first.submit([("x", pattern(0))])?;
        let arrived = second.run([("x", link.send(&queued.outputs()[0])?)])?;
        queued.wait()?;
        if arrived[0] != pattern(2) {
            return Err(Error::device(receiver.device().id, "it has read other values than were sent"));
        }
    }
    Ok(())
}
