//! Allocating and freeing, and turning a client's address into bytes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::block::{Block, Origin, Place, Span};
use super::ordering::History;
use crate::abi::Out;
use crate::control::Limit;
use crate::error::{Result, acl};
use crate::settings::SETTINGS;
use crate::state::{self, State};

/// Linux maps nothing here unless asked to, so the host faults on a device address.
const DEVICE_ADDRESSES: Range<usize> = 1 << 52..1 << 53;
const DEFAULT_MEMORY_MB: u64 = 64 << 10;
/// The bits of an allocation policy that are hints on top of the page policy, 0 to 7.
const POLICY_HINTS: u32 = 0x100 | 0x1000 | 0x10_0000;

pub(crate) struct Allocation {
    pub(crate) block: Arc<Block>,
    pub(crate) history: History,
}

pub(crate) fn is_device_address(address: usize) -> bool {
    DEVICE_ADDRESSES.contains(&address)
}

/// Never reused, different in each process, and aligned to no more than the promised 64 bytes.
pub(super) fn fresh_device_address(size: usize) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(64);
    let base = DEVICE_ADDRESSES.start + ((std::process::id() as usize % 1024) << 41);
    base + NEXT.fetch_add(size.next_multiple_of(128) + 128, Ordering::Relaxed)
}

fn memory_total() -> u64 {
    SETTINGS.limit(Limit::MemoryMb).unwrap_or(DEFAULT_MEMORY_MB).saturating_mul(1 << 20)
}

impl State {
    fn memory_free(&self, device: usize) -> u64 {
        let taken = SETTINGS.limit(Limit::TakenMb).unwrap_or(0).saturating_mul(1 << 20);
        memory_total().saturating_sub(taken).saturating_sub(self.devices[device].memory_used)
    }

    pub(crate) fn check_memory(&self, device: usize, bytes: u64) -> Result {
        match self.memory_free(device) {
            free if free >= bytes => Ok(()),
            free => Err(failure!(
                acl::OUT_OF_MEMORY,
                "EL0004: device {device} is out of memory: {bytes} bytes wanted, {free} free"
            )),
        }
    }

    fn block_at(&self, address: usize) -> Option<&Arc<Block>> {
        let (start, allocation) = self.allocations.range(..=address).next_back()?;
        (address - start < allocation.block.size).then_some(&allocation.block)
    }

    /// The bytes at an address of any kind.
    pub(crate) fn resolve(&self, address: usize, len: usize) -> Result<Span> {
        let Some(block) = self.block_at(address) else {
            require!(
                !is_device_address(address),
                acl::BAD_PARAMETER,
                "device address {address:#x} is freed or was never allocated"
            );
            return Block::lent(address, len);
        };
        let (offset, size) = (address - block.address, block.size);
        match Span::within(block, offset, len) {
            Some(span) => Ok(span),
            // Only its first pages are registered.
            None if matches!(block.origin, Origin::Registered(_)) => Block::lent(address, len),
            None => Err(misuse!(
                acl::BAD_PARAMETER,
                "{len} bytes at offset {offset} overrun a buffer of {size}"
            )),
        }
    }

    /// The bytes at an address that must be on `device`.
    pub(crate) fn resolve_on(&self, device: usize, address: usize, len: usize) -> Result<Span> {
        let span = self.resolve(address, len)?;
        match span.block.place {
            Place::Device(owner) if owner == device => Ok(span),
            Place::Device(owner) => Err(misuse!(
                acl::BAD_PARAMETER,
                "{address:#x} is on device {owner}, not on device {device}"
            )),
            _ => Err(misuse!(acl::BAD_PARAMETER, "{address:#x} is host memory, not device memory")),
        }
    }

    /// The whole of the block that starts at `address`.
    pub(super) fn starting_at(&self, address: usize) -> Option<Span> {
        let block = &self.allocations.get(&address)?.block;
        Span::within(block, 0, block.size)
    }

    /// Waits for no stream, and tells whether queued work still needs the block. That work fails.
    pub(super) fn remove_allocation(&mut self, whole: &Span, verb: &str) -> bool {
        let is_needed = self.check_host_access(whole, verb, true);
        whole.block.is_freed.store(true, Ordering::SeqCst);
        self.allocations.remove(&whole.block.address);
        is_needed
    }

    pub(super) fn add_allocation(&mut self, Span { block, .. }: Span) -> usize {
        let address = block.address;
        self.allocations.insert(address, Allocation { block, history: History::default() });
        address
    }
}

pub(crate) fn allocate_device(new: Out<usize>, size: usize, policy: u32) -> Result {
    new.check()?;
    let mut state = state::lock();
    let device = state.context()?.device;
    require!(size > 0, acl::NULL_POINTER, "the size is 0");
    require!(policy & !POLICY_HINTS < 8, acl::BAD_PARAMETER, "{policy:#x} is no policy");
    let footprint = SETTINGS.chip.footprint(size);
    state.check_memory(device, footprint)?;
    let span = Block::allocate(size, Place::Device(device), Some(fresh_device_address(size)))?;
    state.devices[device].memory_used += footprint;
    new.set(state.add_allocation(span))
}

pub(crate) fn allocate_pinned(new: Out<usize>, size: usize) -> Result {
    new.check()?;
    state::lock().context()?;
    require!(size > 0, acl::NULL_POINTER, "the size is 0");
    let span = Block::allocate(size, Place::Pinned, None)?;
    new.set(state::lock().add_allocation(span))
}

pub(crate) fn free_device(address: usize) -> Result {
    let mut state = state::lock();
    let place = Place::Device(state.context()?.device);
    free(&mut state, address, place)
}

pub(crate) fn free_pinned(address: usize) -> Result {
    let mut state = state::lock();
    state.context()?;
    free(&mut state, address, Place::Pinned)
}

/// Waits for no stream. Work that still needs the buffer finds garbage, and then fails.
fn free(state: &mut State, address: usize, place: Place) -> Result {
    require!(address != 0, acl::NULL_POINTER, "the address is null");
    let is_own = |whole: &Span| matches!(whole.block.origin, Origin::Allocated(_));
    let Some(whole) = state.starting_at(address).filter(is_own) else {
        return Err(misuse!(acl::BAD_PARAMETER, "{address:#x} is not the start of a live buffer"));
    };
    let found = whole.block.place;
    require!(found == place, acl::BAD_PARAMETER, "the buffer is {found:?}, not {place:?}");
    require!(!state.is_exported(address), acl::BAD_PARAMETER, "the buffer is still exported");
    if state.remove_allocation(&whole, "frees") {
        whole.spoil();
    }
    if let Place::Device(device) = place {
        state.devices[device].memory_used -= SETTINGS.chip.footprint(whole.len);
    }
    Ok(())
}

pub(crate) fn free_all(state: &mut State, device: usize) {
    let place = Place::Device(device);
    let owned = state.allocations.iter().filter(|(_, allocation)| allocation.block.place == place);
    for address in owned.map(|(&address, _)| address).collect::<Vec<_>>() {
        _ = free(state, address, place);
    }
}

pub(crate) fn info(kind: u32, free: Out<u64>, total: Out<u64>) -> Result {
    let state = state::lock();
    let device = state.context()?.device;
    require!(kind < 18, acl::BAD_PARAMETER, "{kind} is no kind of memory");
    free.set(state.memory_free(device)).and(total.set(memory_total()))
}

/// Fills an `aclrtPtrAttributes`: id, kind of place, page size and reserved words.
pub(crate) fn attributes(address: usize, attributes: Out<[u32; 7]>) -> Result {
    let state = state::lock();
    state.context()?;
    // Asking about any address is allowed.
    let span = state.resolve(address, 0).map_err(|error| failure!(error.code, "{}", error.text))?;
    let (id, kind) = match span.block.place {
        Place::Pinned => (0, 0),
        Place::Device(device) => (device as u32, 1),
        Place::Pageable | Place::Scratch => (0, 2),
    };
    attributes.set([id, kind, 4096, 0, 0, 0, 0])
}
