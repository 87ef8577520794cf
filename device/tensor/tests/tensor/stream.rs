use std::sync::Arc;
use std::time::Duration;
use std::{mem, ptr};

use ascend_acl_sys::aclrtMemcpyKind;
use ascend_tensor::{DType, Error, Stream, Tensor};
use testkit::{PanickingWaker, wait_until};

use crate::{filled, simulated};

#[test]
fn a_stream_holds_the_buffers_of_its_work() {
    simulated(|device| {
        let (stream, mut target) = (Stream::new(device).unwrap(), filled(device, 0));
        ascend_sim::inject("aclrtMemcpyAsync=stall").unwrap();
        mem::forget(stream.copy(&mut target, &filled(device, 1)).unwrap());
        drop(filled(device, 2));
        device.release_cached_memory();
        assert_eq!(ascend_sim::live().device_buffers, 2);

        ascend_sim::clear_faults();
        assert_eq!(target.to_bytes().unwrap(), [1; 256]);
        device.release_cached_memory();
        assert_eq!(ascend_sim::live().device_buffers, 1);
    });
}

#[test]
fn streams_wait_for_each_others_reads_and_writes() {
    simulated(|device| {
        let streams = [(); 3].map(|()| Stream::new(device).unwrap());
        let [one, two, mut middle, mut end] = [1, 2, 0, 0].map(|byte| filled(device, byte));
        ascend_sim::inject("aclrtMemcpyAsync@1=stall").unwrap();
        streams[0].copy(&mut middle, &one).unwrap();
        streams[1].copy(&mut end, &middle).unwrap();
        let last = streams[2].copy(&mut middle, &two).unwrap();
        assert!(!last.wait_timeout(Duration::from_millis(20)).unwrap());
        ascend_sim::clear_faults();
        assert_eq!(
            (middle.to_bytes().unwrap(), end.to_bytes().unwrap()),
            (vec![2; 256], vec![1; 256])
        );
    });
}

#[test]
fn the_host_waits_for_queued_copies_of_pinned_memory() {
    simulated(|device| {
        let (stream, mut on_device) = (Stream::new(device).unwrap(), filled(device, 0));
        let mut pinned = device.pinned(DType::U8, &[256]).unwrap();
        pinned.as_bytes_mut().unwrap().fill(1);
        stream.copy(&mut on_device, &pinned).unwrap();
        pinned.as_bytes_mut().unwrap().fill(2);
        stream.copy(&mut pinned, &on_device).unwrap();
        assert_eq!(pinned.as_bytes().unwrap(), [1; 256]);

        let mut pageable = Tensor::zeros(DType::U8, &[256]).unwrap();
        assert!(stream.copy(&mut pageable, &on_device).unwrap().is_done().unwrap());
        assert_eq!(pageable.as_bytes().unwrap(), [1; 256]);
    });
}

#[test]
fn a_dropped_stream_finishes_its_work_and_then_lets_go_of_foreign_memory() {
    simulated(|device| {
        let (memory, mut target) = (Arc::new(filled(device, 4)), filled(device, 0));
        // SAFETY: the owner is the tensor whose memory this is, and nothing writes to it.
        let foreign = unsafe {
            Tensor::from_raw_parts(
                memory.as_ptr().cast_mut(),
                DType::U8,
                &[256],
                Some(device),
                Arc::clone(&memory),
            )
        };
        ascend_sim::inject("aclrtMemcpyAsync=stall").unwrap();
        let event = Stream::new(device).unwrap().copy(&mut target, &foreign.unwrap()).unwrap();
        assert_eq!(Arc::strong_count(&memory), 2);
        ascend_sim::clear_faults();
        pollster::block_on(event).unwrap();
        assert_eq!(target.to_bytes().unwrap(), [4; 256]);
        let is_gone = |live: ascend_sim::Live| (live.streams, live.events) == (0, 0);
        wait_until("all is released", || {
            is_gone(ascend_sim::live()) && Arc::strong_count(&memory) == 1
        });
    });
}

#[test]
fn a_waker_that_panics_strands_no_other_task() {
    simulated(|device| {
        let (stream, mut target) = (Stream::new(device).unwrap(), filled(device, 0));
        let source = filled(device, 1);
        ascend_sim::inject("aclrtMemcpyAsync=stall").unwrap();
        let mut event = stream.copy(&mut target, &source).unwrap();
        let wakers = [(); 2].map(|()| PanickingWaker::given_to(&mut event));
        ascend_sim::clear_faults();
        wait_until("both are woken", || wakers.iter().all(|waker| waker.was_woken()));
        assert_eq!(target.to_bytes().unwrap(), [1; 256]);
    });
}

#[test]
fn only_the_bytes_that_aborted_work_was_writing_are_undefined() {
    simulated(|device| {
        let (stream, source, mut target) =
            (Stream::new(device).unwrap(), filled(device, 1), filled(device, 0));
        ascend_sim::inject("aclrtMemcpyAsync=stall").unwrap();
        let event = stream
            .copy(&mut target.slice_mut(..128).unwrap(), &source.slice(..128).unwrap())
            .unwrap();
        stream.abort("a test");
        assert!(matches!(event.wait(), Err(Error::Aborted(reason)) if reason == "a test"));
        assert!(matches!(stream.copy(&mut target, &source), Err(Error::Aborted(_))));
        assert_eq!(
            (source.to_bytes().unwrap(), target.slice(128..).unwrap().to_bytes().unwrap()),
            (vec![1; 256], vec![0; 128])
        );

        target.slice_mut(32..96).unwrap().write_bytes(&[2; 64]).unwrap();
        assert_eq!(target.slice(32..96).unwrap().to_bytes().unwrap(), [2; 64]);
        for rest in [31..33, 95..97] {
            assert!(matches!(target.slice(rest).unwrap().to_bytes(), Err(Error::Undefined)));
        }
    });
}

#[test]
fn a_copy_of_undefined_bytes_leaves_its_target_as_it_was() {
    simulated(|device| {
        let (stream, mut on_device) = (Stream::new(device).unwrap(), filled(device, 0));
        let mut pinned = device.pinned(DType::U8, &[256]).unwrap();
        ascend_sim::inject("aclrtMemcpyAsync=stall").unwrap();
        stream.copy(&mut on_device, &filled(device, 1)).unwrap();
        stream.copy(&mut pinned, &on_device).unwrap();
        stream.abort("a test");
        assert!(matches!(pinned.copy_from(&on_device), Err(Error::Undefined)));
        assert!(matches!(pinned.as_bytes(), Err(Error::Undefined)));
        for mut target in [filled(device, 2), filled(device, 2).to_cpu().unwrap()] {
            for source in [&on_device, &pinned] {
                assert!(matches!(target.copy_from(source), Err(Error::Undefined)));
                assert_eq!(target.to_bytes().unwrap(), [2; 256]);
            }
        }
    });
}

#[test]
fn a_failed_blocking_copy_leaves_its_target_undefined() {
    simulated(|device| {
        let (source, mut target) = (filled(device, 1), filled(device, 0));
        let mut on_host = Tensor::zeros(DType::U8, &[256]).unwrap();
        ascend_sim::inject("aclrtMemcpy=507899").unwrap();
        assert!(target.write_bytes(&[1; 256]).is_err() && on_host.copy_from(&source).is_err());
        ascend_sim::clear_faults();
        for tensor in [&mut target, &mut on_host] {
            assert!(matches!(tensor.to_bytes(), Err(Error::Undefined)));
            tensor.copy_from(&source).unwrap();
            assert_eq!(tensor.to_bytes().unwrap(), [1; 256]);
        }
    });
}

#[test]
fn work_that_cannot_be_stopped_leaks_its_memory_and_says_so() {
    simulated(|device| {
        let (stream, mut source) = (Stream::new(device).unwrap(), filled(device, 1));
        let mut pinned = device.pinned(DType::U8, &[256]).unwrap();
        ascend_sim::inject("aclrtMemcpyAsync=stall,aclrtStreamAbort=507899").unwrap();
        stream.copy(&mut pinned, &source).unwrap();
        stream.abort("a test");
        assert!(matches!(pinned.as_bytes(), Err(Error::Undefined)));
        assert!(matches!(pinned.as_bytes_mut(), Err(Error::Leaked)));
        assert!(matches!(source.write_bytes(&[0; 256]), Err(Error::Leaked)));
        assert_eq!(source.to_bytes().unwrap(), [1; 256]);
        drop((stream, source, pinned));
        device.release_cached_memory();
        let live = ascend_sim::live();
        assert_eq!(
            (device.memory_info().unwrap().leaked, live.device_buffers, live.pinned_buffers),
            (512, 1, 1)
        );
    });
}

#[test]
fn foreign_streams_are_ordered_before_and_after() {
    simulated(|device| {
        let [stream, other] = [(); 2].map(|()| Stream::new(device).unwrap());
        let [source, middle, mut end, last] = [6, 0, 0, 0].map(|byte| filled(device, byte));
        let (acl, _context, mut foreign) =
            (&cann::Cann::get().unwrap().acl, device.bind().unwrap(), ptr::null_mut());
        // SAFETY: the stream and the tensors, of 256 bytes each, outlive the work.
        unsafe {
            assert_eq!(acl.aclrtCreateStream(&mut foreign), Ok(0));
            let copy = |to: &Tensor, from: &Tensor| {
                let kind = aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_DEVICE;
                assert_eq!(
                    acl.aclrtMemcpyAsync(
                        to.as_ptr().cast_mut().cast(),
                        256,
                        from.as_ptr().cast(),
                        256,
                        kind,
                        foreign
                    ),
                    Ok(0)
                );
            };
            copy(&middle, &source);
            other.wait_for_raw(foreign).unwrap();
            stream.wait_for(&other.last_event()).unwrap();
            stream.copy(&mut end, &middle).unwrap().hold_back_raw(foreign).unwrap();
            copy(&last, &end);
            assert_eq!(acl.aclrtSynchronizeStreamWithTimeout(foreign, -1), Ok(0));
        }
        assert_eq!(last.to_bytes().unwrap(), [6; 256]);
    });
}
