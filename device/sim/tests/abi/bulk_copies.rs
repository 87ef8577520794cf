//! Registered host memory, batches and strided copies.

use crate::client::*;
use crate::job::on_device;

const PINNED: u32 = 0x1000_0000;

#[repr(align(4096))]
struct Pages([u8; 8192]);

#[test]
fn registered_memory_is_pinned_until_it_is_unregistered() {
    on_device(|| {
        let (mut pages, buffer, stream) = (Pages([0; 8192]), upload(&[5_u8]), new_stream());
        let start = pages.0.as_mut_ptr();
        misused!(107_000, "starts no page", aclrtHostRegisterV2(start as usize + 64, 64, PINNED));
        misused!(107_000, "bad flags", aclrtHostRegisterV2(start, 8192, 8));
        misused!(507_911, "starts no range", aclrtHostUnregister(start));
        ok!(aclrtHostRegisterV2(start, 8192, PINNED));
        misused!(
            507_910,
            "registered already",
            aclrtHostRegisterV2(start as usize + 4096, 1, PINNED)
        );
        misused!(107_000, "not the start", aclrtFreeHost(start));

        ok!(aclrtMemcpyAsync(start, 1, buffer, 1, TO_HOST, stream));
        assert_eq!((ascend_sim::copied().to_host, ascend_sim::live().registered_ranges), (0, 1));
        ok!(aclrtSynchronizeStream(stream));
        assert_eq!(ascend_sim::copied().registered, 1);

        ok!(aclrtMemcpyAsync(buffer, 1, start, 1, TO_DEVICE, stream));
        misused!(0, "unregisters memory that a queued", aclrtHostUnregister(start));
        fails!(507_013, "freed before it ran", aclrtSynchronizeStream(stream));
        assert_eq!(pages.0[..2], [5, 0]);
    });
}

#[test]
fn registration_is_for_one_device_and_a_recent_kernel() {
    on_device(|| {
        let pages = Pages([0; 8192]);
        let start = pages.0.as_ptr();
        ok!(aclrtHostRegisterV2(start, 4096, PINNED));
        ok!(aclrtSetDevice(1));
        misused!(107_000, "another device", aclrtMemcpy(allocate(1), 1, start, 1, TO_DEVICE));
        misused!(507_911, "that device 1", aclrtHostUnregister(start));
        // SAFETY: it only makes `uname` say that the kernel is 2.6.
        unsafe { libc::personality(0x002_0000) };
        misused!(107_000, "before 5.19", aclrtHostRegisterV2(start as usize + 4096, 1, PINNED));
    });
}

#[test]
fn a_batch_goes_one_way_as_its_attributes_say() {
    on_device(|| {
        let (values, buffers, mut failed) = ([1_u8, 2], [allocate(2), allocate(2)], 0_usize);
        let (on_host, lengths, starts) = ([values.as_ptr() as usize; 2], [2_usize; 2], [0_usize]);
        let (to_device, to_host) = ([0, 1, 0, 0, 0, 0, 0, 0_u32], [0, 0, 0, 1, 0, 0, 0, 0_u32]);
        let mut batch = |to: [usize; 2], from: [usize; 2], count: usize, attribute: [u32; 8]| {
            let (to, from, len) = (to.as_ptr(), from.as_ptr(), lengths.as_ptr());
            let (attribute, starts, at) = (attribute.as_ptr(), starts.as_ptr(), &raw mut failed);
            let code = c!(aclrtMemcpyBatch(to, len, from, len, count, attribute, starts, 1, at));
            (code, failed)
        };
        assert_eq!(batch(buffers, on_host, 2, to_host), (107_000, 0));
        assert_misuse("another place");
        assert_eq!(batch(buffers, [on_host[0], buffers[0]], 2, to_device), (107_000, 1));
        assert_misuse("either from host to device");
        assert_eq!(batch([buffers[0], allocate(1)], on_host, 2, to_device), (107_000, usize::MAX));
        assert_misuse("overrun");
        assert_eq!(batch(buffers, on_host, 4097, to_device), (107_000, usize::MAX));
        assert_misuse("a batch of 4097");
        assert_eq!(batch(buffers, on_host, 2, to_device).0, 0);
        assert_eq!(buffers.map(|buffer| download::<u8>(buffer, 2)), [values; 2]);
    });
}

#[test]
fn a_strided_copy_moves_its_rows_and_nothing_between() {
    on_device(|| {
        let (from, to, on) = (upload(&[1_u8, 2, 3, 4, 5, 6]), upload(&[0_u8; 6]), new_stream());
        misused!(
            107_000,
            "below the width",
            aclrtMemcpy2dAsync(to, 1, from, 3, 2, 2, ON_DEVICE, on)
        );
        misused!(100_000, "of kind 4", aclrtMemcpy2dAsync(to, 4, from, 3, 2, 2, 4, on));
        let wide = 5_000_001;
        misused!(
            107_000,
            "width",
            aclrtMemcpy2dAsync(to, wide, from, wide, wide, 1, ON_DEVICE, on)
        );
        ok!(aclrtMemcpy2dAsync(to, 4, from + 1, 3, 2, 2, ON_DEVICE, on));
        ok!(aclrtSynchronizeStream(on));
        assert_eq!(download::<u8>(to, 6), [2, 3, 0, 0, 5, 6]);
    });
}
