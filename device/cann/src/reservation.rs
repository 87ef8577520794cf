//! Keeps communicators and the datasystem from using HCCL on one device at the same time.
//!
//! HCCL takes one call at a time on each device. Communicators share a lock for that, but the
//! datasystem's calls wait for peers, so they cannot. Instead each communicator holds a
//! [`HcclReservation`], and the transport holds a [`HcclUse`] for as long as the datasystem may call
//! HCCL. A reservation keeps new uses out, and its holder waits for the old ones to end.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

/// By each device's index among the visible ones.
static HOLDERS: Mutex<BTreeMap<u32, Holders>> = Mutex::new(BTreeMap::new());
static USE_ENDED: Condvar = Condvar::new();

#[derive(Default)]
struct Holders {
    reservations: usize,
    uses: usize,
}

fn with_holders<T>(device_index: u32, visit: impl FnOnce(&mut Holders) -> T) -> T {
    visit(HOLDERS.lock().entry(device_index).or_default())
}

/// Keeps the transport from beginning to use HCCL on a device, until this is dropped.
#[derive(Debug)]
pub struct HcclReservation(u32);

impl HcclReservation {
    /// Reserves the device at this index among the visible ones. Reservations may overlap.
    pub fn new(device_index: u32) -> Self {
        with_holders(device_index, |holders| holders.reservations += 1);
        Self(device_index)
    }

    /// Whether the device at this index has any reservation.
    pub fn exists(device_index: u32) -> bool {
        with_holders(device_index, |holders| holders.reservations > 0)
    }

    /// Waits until the device has no [`HcclUse`], and returns `false` at the deadline. After `true`
    /// it gets none while this lives.
    #[must_use]
    pub fn wait_for_uses(&self, deadline: Instant) -> bool {
        let is_used = |all: &mut BTreeMap<u32, Holders>| all.entry(self.0).or_default().uses > 0;
        let mut all = HOLDERS.lock();
        USE_ENDED.wait_while_until(&mut all, is_used, deadline);
        !is_used(&mut all)
    }
}

impl Drop for HcclReservation {
    fn drop(&mut self) {
        with_holders(self.0, |holders| holders.reservations -= 1);
    }
}

/// Makes a new communicator on a device wait, until this is dropped.
#[derive(Debug)]
pub struct HcclUse(u32);

impl HcclUse {
    /// For a new offer or fetch. Gives `None` if the device is reserved.
    pub fn begin(device_index: u32) -> Option<Self> {
        Self::take_if(device_index, |holders| holders.reservations == 0)
    }

    /// For a step of a transfer that has begun, whose peer would be left waiting without it. Gives
    /// `None` only if a reservation has nothing left to wait for.
    pub fn join(device_index: u32) -> Option<Self> {
        Self::take_if(device_index, |holders| holders.reservations == 0 || holders.uses > 0)
    }

    fn take_if(device_index: u32, may: impl FnOnce(&Holders) -> bool) -> Option<Self> {
        with_holders(device_index, |holders| {
            may(holders).then(|| {
                holders.uses += 1;
                Self(device_index)
            })
        })
    }
}

impl Drop for HcclUse {
    fn drop(&mut self) {
        with_holders(self.0, |holders| holders.uses -= 1);
        USE_ENDED.notify_all();
    }
}

#[test]
fn a_device_is_reserved_until_its_last_reservation_is_dropped() {
    let [first, second, _other] = [3, 3, 4].map(HcclReservation::new);
    drop(first);
    assert_eq!([2, 3, 4].map(HcclReservation::exists), [false, true, true]);
    drop(second);
    assert_eq!([2, 3, 4].map(HcclReservation::exists), [false, false, true]);
}

#[test]
fn a_reservation_lets_a_use_finish_and_then_admits_none() {
    let (early, reservation) = (HcclUse::begin(7), HcclReservation::new(7));
    let step = HcclUse::join(7);
    assert!(early.is_some() && step.is_some() && HcclUse::begin(7).is_none());
    drop(early);
    assert!(!reservation.wait_for_uses(Instant::now()));
    drop(step);
    assert!(reservation.wait_for_uses(Instant::now()) && HcclUse::join(7).is_none());
}
