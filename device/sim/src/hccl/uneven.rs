//! The V collectives, whose parts differ in size. None of them works in place.

use super::dtype::Dtype;
use super::launch::{Launch, Target, byte_len, refuse_on};
use super::reduction::Reduction;
use crate::abi::In;
use crate::acl::block::Span;
use crate::acl::ordering::Uses;
use crate::chip::Chip;
use crate::error::{Result, hccl};
use crate::settings::SETTINGS;

/// A buffer with a part for each rank. Counts and offsets are in elements.
pub(crate) struct Parts {
    pub(crate) base: usize,
    pub(crate) counts: In<u64>,
    pub(crate) offsets: In<u64>,
    pub(crate) dtype: u32,
}

impl Parts {
    fn resolve(&self, launch: &Launch) -> Result<Vec<Span>> {
        let dtype = Dtype::movable(self.dtype)?;
        let resolve = |(count, offset)| match count {
            0 => Ok(Span::empty()),
            _ => {
                let (start, len) = (byte_len(offset, dtype)?, byte_len(count, dtype)?);
                Ok(launch.buffer(self.base, start + len)?.slice(start, len))
            }
        };
        let (counts, offsets) =
            (self.counts.to_vec(launch.size)?, self.offsets.to_vec(launch.size)?);
        counts.into_iter().zip(offsets).map(resolve).collect()
    }

    /// For the operations in which all ranks pass the same arrays, and one small buffer of
    /// `count` elements. Gives the parts, that buffer and a description, unless all is empty.
    fn shared(
        &self,
        launch: &Launch,
        own: usize,
        count: u64,
    ) -> Result<Option<(Vec<Span>, Span, String)>> {
        let (counts, offsets) =
            (self.counts.to_vec(launch.size)?, self.offsets.to_vec(launch.size)?);
        let entry = counts[launch.rank];
        require!(
            count == entry,
            hccl::PARA,
            "the count is {count}, but this rank's entry is {entry}"
        );
        if counts.iter().all(|&count| count == 0) {
            return Ok(None);
        }
        check_topology(&launch.hosts)?;
        let parts = self.resolve(launch)?;
        let own = match parts[launch.rank].len {
            0 => Span::empty(),
            len => launch.buffer(own, len)?,
        };
        let dtype = Dtype::movable(self.dtype)?;
        Ok(Some((parts, own, format!("{counts:?} x {dtype} at {offsets:?}"))))
    }
}

fn check_topology(hosts: &[String]) -> Result {
    refuse_on(Chip::Ascend910)?;
    let ranks_on = |host| hosts.iter().filter(|&other| other == host).count();
    let problem = match SETTINGS.chip {
        Chip::A3 if ranks_on(&hosts[0]) < hosts.len() => "A3 supports this only within one host",
        Chip::A2 if hosts.iter().any(|host| ranks_on(host) != ranks_on(&hosts[0])) => {
            "A2 supports this only with equally many ranks on each host"
        }
        _ => return Ok(()),
    };
    Err(failure!(hccl::NOT_SUPPORT, "{problem}"))
}

/// Checks that no output overlaps an input or another output.
pub(super) fn disjoint_uses(reads: &[Span], writes: &[Span]) -> Result<Uses> {
    let mut sorted: Vec<_> = writes.iter().filter(|span| span.len > 0).collect();
    sorted.sort_by_key(|span| span.range().start);
    require!(
        !sorted.windows(2).any(|pair| pair[0].overlaps(pair[1])),
        hccl::PARA,
        "two outputs overlap"
    );
    let is_written = |read: &Span| {
        let next = sorted.partition_point(|write| write.range().end <= read.range().start);
        sorted.get(next).is_some_and(|write| write.overlaps(read))
    };
    require!(!reads.iter().any(is_written), hccl::PARA, "an input and an output overlap");
    Ok(Uses { reads: reads.to_vec(), writes: writes.to_vec() })
}

pub(crate) fn all_gather(send: usize, count: u64, recv: Parts, target: Target) -> Result {
    let launch = Launch::begin(target)?;
    let Some((parts, send, arguments)) = recv.shared(&launch, send, count)? else { return Ok(()) };
    let uses = disjoint_uses(std::slice::from_ref(&send), &parts)?;
    launch.collective(&arguments, uses, move |all| {
        parts[all.rank].copy_from(&send);
        all.round(|_| Some(send.clone()), |peer| Some(parts[peer].clone()))
    })
}

pub(crate) fn reduce_scatter(
    send: Parts,
    recv: usize,
    count: u64,
    op: u32,
    target: Target,
) -> Result {
    let launch = Launch::begin(target)?;
    let Some((parts, recv, arguments)) = send.shared(&launch, recv, count)? else { return Ok(()) };
    let dtype = Dtype::movable(send.dtype)?;
    let reduction = Reduction { dtype, op: dtype.uneven_op(op)? };
    for span in parts.iter().chain([&recv]) {
        reduction.check_aligned(span.clone())?;
    }
    let uses = disjoint_uses(&parts, std::slice::from_ref(&recv))?;
    launch.collective(&format!("{arguments}, {:?}", reduction.op), uses, move |all| {
        reduction.scatter(all, |rank| parts[rank].clone(), &recv)
    })
}

pub(crate) fn all_to_all(send: Parts, recv: Parts, target: Target) -> Result {
    let launch = Launch::begin(target)?;
    require!(send.base == 0 || send.base != recv.base, hccl::PARA, "the input is the output");
    require!(send.dtype == recv.dtype, hccl::PARA, "the two sides differ in type");
    let dtype = Dtype::movable(send.dtype)?;
    let (send, recv) = (send.resolve(&launch)?, recv.resolve(&launch)?);
    let (sent, received) = (send[launch.rank].len, recv[launch.rank].len);
    require!(
        sent == received,
        hccl::PARA,
        "the rank sends itself {sent} bytes and expects {received}"
    );
    let uses = disjoint_uses(&send, &recv)?;
    if launch.expansion.gathers_counts(&launch.hosts) {
        launch
            .collective(&dtype.to_string(), Uses::default(), |all| all.round(|_| None, |_| None))?;
        launch.synchronize()?;
    }
    launch.collective(&dtype.to_string(), uses, move |all| {
        recv[all.rank].copy_from(&send[all.rank]);
        all.round(|peer| Some(send[peer].clone()), |peer| Some(recv[peer].clone()))
    })
}
