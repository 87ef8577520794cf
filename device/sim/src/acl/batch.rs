//! `aclrtMemcpyBatch`: many blocking copies, all to the device or all to the host.

use super::block::{Place, Span};
use super::copy::Transfer;
use crate::abi::{In, Out};
use crate::error::{Result, acl};
use crate::settings::Quirk;
use crate::state;

const MOST_COPIES: usize = 4096;

pub(crate) struct Copies {
    pub(crate) to: In<usize>,
    pub(crate) room: In<usize>,
    pub(crate) from: In<usize>,
    pub(crate) len: In<usize>,
    pub(crate) count: usize,
}

pub(crate) struct Attributes {
    pub(crate) values: In<Attribute>,
    /// The first copy that each is for.
    pub(crate) starts: In<usize>,
    pub(crate) count: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Attribute {
    to: Location,
    from: Location,
    reserved: [u8; 16],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Location {
    id: u32,
    kind: u32,
}

impl Location {
    fn describes(self, span: &Span) -> bool {
        match span.block.place {
            Place::Device(device) => (self.kind, self.id as usize) == (1, device),
            _ => self.kind == 0,
        }
    }
}

/// `failed` names a copy only if its attribute or its direction is wrong.
pub(crate) fn copy(copies: Copies, attributes: Attributes, failed: Out<usize>) -> Result {
    failed.set(usize::MAX)?;
    let count = copies.count;
    require!((1..=MOST_COPIES).contains(&count), acl::BAD_PARAMETER, "a batch of {count} copies");
    let starts = attributes.starts.to_vec(attributes.count)?;
    require!(
        starts.first() == Some(&0)
            && starts.is_sorted_by(|a, b| a < b)
            && starts.iter().all(|&start| start < count),
        acl::BAD_PARAMETER,
        "the attributes' first copies must ascend from 0, within the batch"
    );
    let attributes = attributes.values.to_vec(attributes.count)?;
    require!(
        attributes.iter().all(|attribute| attribute.reserved == [0; 16]),
        acl::BAD_PARAMETER,
        "an attribute's reserved bytes are not 0"
    );

    let (state, mut checked) = (state::lock(), Vec::<Transfer>::with_capacity(count));
    for index in 0..count {
        let entry = |array: In<usize>| array.field::<usize>(index * size_of::<usize>());
        let (to, len) = ((entry(copies.to)?, entry(copies.room)?), entry(copies.len)?);
        require!(len > 0, acl::BAD_PARAMETER, "copy {index} is empty");
        let copy = Transfer::check(&state, to, entry(copies.from)?, len)?;
        let attribute = attributes[starts.partition_point(|&start| start <= index) - 1];
        check_direction(&copy, attribute, checked.first())
            .or_else(|error| failed.set(index).and(Err(error)))?;
        copy.check_no_peers_memory()?;
        copy.check_host_access(&state);
        checked.push(copy);
    }
    drop(state);
    // No order is promised.
    checked
        .iter()
        .rev()
        .try_for_each(|copy| copy.run().map(|()| copy.to.garble(Quirk::GarbledBatch)))
}

fn check_direction(copy: &Transfer, attribute: Attribute, first: Option<&Transfer>) -> Result {
    require!(
        matches!(copy.kind(), 1 | 2) && first.is_none_or(|first| first.kind() == copy.kind()),
        acl::BAD_PARAMETER,
        "a batch goes either from host to device, or from device to host"
    );
    require!(
        attribute.to.describes(&copy.to) && attribute.from.describes(&copy.from),
        acl::BAD_PARAMETER,
        "an attribute names another place than its copy's"
    );
    Ok(())
}
