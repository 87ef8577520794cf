use std::{ptr, thread};

use ascend_tensor::{DType, Device, DeviceIndex, Error, PhysicalId, Tensor, VisibleDevices};

use crate::{filled, in_child, simulated};

#[test]
fn visible_lists_follow_canns_rules() {
    for (list, phrases) in [
        ("1,0", ["\"0\"", "ascending"]),
        ("1,1", ["\"1\"", "repeated"]),
        ("1, 2,3", ["\" 2\"", "digits"]),
        ("0,+1", ["\"+1\"", "digits"]),
        ("0,,1", ["\"\"", "digits"]),
        ("99999999999", ["\"99999999999\"", "not a device id"]),
        ("", ["empty", "Unset"]),
    ] {
        let error = list.parse::<VisibleDevices>().unwrap_err().to_string();
        assert!(phrases.iter().all(|phrase| error.contains(phrase)), "{error}");
    }
    let visible: VisibleDevices = "1,3,8".parse().unwrap();
    assert!(visible.check_installed(9).is_ok());
    assert!(visible.check_installed(8).unwrap_err().to_string().contains("entry \"8\""));
    assert_eq!(VisibleDevices::from_iter([3, 1, 3].map(PhysicalId)).to_string(), "1,3");
}

#[test]
fn a_physical_id_is_mapped_to_its_index() {
    in_child(
        "mapped",
        &[("RAY_ASCEND_SIM", "8"), ("ASCEND_RT_VISIBLE_DEVICES", "4,5,6,7")],
        || {
            let device = Device::open_physical(PhysicalId(5)).unwrap();
            assert_eq!((device.index(), device.physical_id()), (DeviceIndex(1), PhysicalId(5)));
            assert_eq!((Device::count().unwrap(), device.chip_name()), (4, "Ascend910B3"));
            assert_eq!(device, Device::open(DeviceIndex(1)).unwrap());
            assert!(
                Device::open(DeviceIndex(5)).unwrap_err().to_string().contains("open_physical")
            );
            assert!(
                Device::open_physical(PhysicalId(1)).unwrap_err().to_string().contains("hidden by")
            );
        },
    );
}

#[test]
fn a_list_that_cann_would_reject_or_cut_short_is_named() {
    for (list, phrase) in
        [("1,0", "ascending order"), ("1,3,8", "entry \"8\""), ("9", "entry \"9\"")]
    {
        in_child(list, &[("RAY_ASCEND_SIM", "8"), ("ASCEND_RT_VISIBLE_DEVICES", list)], || {
            let error = Device::count().unwrap_err().to_string();
            assert!(error.contains(phrase), "{error}");
        });
    }
}

#[test]
fn another_user_of_acl_keeps_its_context_and_memory() {
    in_child("guest", &[("RAY_ASCEND_SIM", "2")], || {
        let acl = &cann::Cann::get().unwrap().acl;
        let policy = ascend_acl_sys::aclrtMemMallocPolicy::ACL_MEM_MALLOC_HUGE_FIRST;
        let (mut before, mut after, mut memory) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to live values, and the memory has 64 bytes.
        unsafe {
            assert_eq!([acl.aclInit(ptr::null()), acl.aclrtSetDevice(1)], [Ok(0); 2]);
            assert_eq!(
                [acl.aclrtGetCurrentContext(&mut before), acl.aclrtMalloc(&mut memory, 64, policy)],
                [Ok(0); 2]
            );
            let ours = Device::open(DeviceIndex(0)).unwrap();
            assert_eq!(filled(ours, 3).to_bytes().unwrap(), [3; 256]);
            ours.release_cached_memory();
            assert_eq!(
                [acl.aclrtGetCurrentContext(&mut after), acl.aclrtMemset(memory, 64, 0, 64)],
                [Ok(0); 2]
            );
        }
        assert_eq!(before, after);
    });
}

#[test]
fn any_thread_may_use_any_device() {
    simulated(|first| {
        let second = Device::open(DeviceIndex(1)).unwrap();
        let here = thread::spawn(move || filled(first, 5)).join().unwrap();
        let there = thread::spawn(move || second.upload(&here).unwrap()).join().unwrap();
        assert_eq!(there.device(), Some(second));
        assert_eq!(
            thread::spawn(move || there.duplicate()?.to_bytes()).join().unwrap().unwrap(),
            [5; 256]
        );
    });
}

#[test]
fn every_dtype_and_shape_goes_there_and_back() {
    simulated(|device| {
        let layouts = DType::ALL
            .iter()
            .flat_map(|&dtype| [&[][..], &[0, 2], &[3, 5]].map(|shape| (dtype, shape)));
        let make = |(dtype, shape): (DType, &[usize])| {
            let bytes = Vec::from_iter((1..=dtype.byte_len(shape).unwrap()).map(|byte| byte as u8));
            Tensor::from_bytes(&bytes, dtype, shape).unwrap()
        };
        let sources = Vec::from_iter(layouts.map(make));
        let uploaded = device.upload_all(&sources).unwrap();
        assert_eq!(ascend_sim::live().device_buffers, 1);
        for (source, tensor) in sources.iter().zip(&uploaded) {
            let back = tensor.to_cpu().unwrap();
            assert_eq!((back.dtype(), back.shape()), (source.dtype(), source.shape()));
            assert_eq!(back.as_bytes().unwrap(), source.as_bytes().unwrap());
            assert!(tensor.is_writable() && tensor.as_ptr().addr() % 64 == 0);
            assert!(tensor.as_bytes().unwrap_err().to_string().contains("is on npu:0"));
        }
        let mut zeros = device.zeros(DType::U8, &[4, 2]).unwrap();
        zeros.slice_mut(1..2).unwrap().write_bytes(&[7, 8]).unwrap();
        assert_eq!(
            zeros.reshape(&[8]).unwrap().slice(1..5).unwrap().to_bytes().unwrap(),
            [0, 7, 8, 0]
        );
    });
}

#[test]
fn memory_is_reused_and_given_back_when_it_runs_short() {
    in_child("small", &[("RAY_ASCEND_SIM", "1"), ("RAY_ASCEND_SIM_MEMORY_MB", "8")], || {
        let device = Device::open(DeviceIndex(0)).unwrap();
        (0..100).for_each(|less| drop(device.empty(DType::U8, &[(5 << 20) - less]).unwrap()));
        let info = device.memory_info().unwrap();
        assert_eq!(
            (ascend_sim::calls("aclrtMalloc"), info.cached, info.total),
            (1, 5 << 20, 8 << 20)
        );

        let _large = device.empty(DType::U8, &[6 << 20]).unwrap();
        assert_eq!(device.memory_info().unwrap().cached, 0);
        let error = device.empty(DType::U8, &[3 << 20]).unwrap_err();
        assert!(
            matches!(error, Error::OutOfMemory { .. })
                && error.to_string().contains("of 8388608 bytes free"),
            "{error}"
        );
        assert!(device.empty_all([(DType::U8, [usize::MAX / 2]); 3]).is_err());
    });
}
