//! Each fast route of one process is broken in turn, and the bytes still arrive.

use ascend_tensor::DType;
use ascend_tensor::trial::{FastRoute, Verdict};
use ray_ascend_weights::{Layout, Piece};

use crate::on_device::{alone, columns_go_there_and_back};
use crate::support::*;

const SHAPE: [usize; 2] = [256, 1024];

/// Between them, these take every route, in each direction.
fn publish_and_pull(name: &str) {
    let (store, checkpoint) = (store(256), matrices(20, SHAPE));
    let client = connect(store.address());
    let mut columns = Layout::new();
    for (name, _) in &checkpoint {
        columns.insert(name, [256, 900], [Piece::of(name, SHAPE).narrow(1, 99..999)]).unwrap();
    }
    for (version, dtype) in [(1, DType::F32), (2, DType::BF16), (3, DType::F32)] {
        let [trainer] = Trainer::all(&client, name, &checkpoint);
        let trainer = trainer.with(|options| options.cast(dtype));
        Trainer { device: Some(npu()), ..trainer }.publish(version, Values::new(version));
        for layout in [whole(&checkpoint), columns.clone()] {
            let mut reader = Reader::new(&client, name, layout, dtype).on(Some(npu()));
            reader.expect(version, Values::new(version));
        }
    }
    // Its first use tries the route, which would be among the bytes that this counts.
    FastRoute::StridedWithin.try_now(npu()).unwrap();
    columns_go_there_and_back(false);
}

#[test]
fn a_route_that_is_wrong_or_refused_is_turned_off_with_one_line() {
    use FastRoute::*;
    let strided = &[StridedWithHost, StridedWithin][..];
    for (setting, off, reason) in [
        ("", &[][..], ""),
        ("garbled-registered", &[Registration], "wrong bytes"),
        ("recorded-only", &[Registration], "CANN 9.2"),
        ("aclrtHostRegisterV2=507899", &[Registration], "507899"),
        ("garbled-batch", &[Batch], "wrong bytes"),
        ("aclrtMemcpyBatch=missing", &[Batch], "no function"),
        ("garbled-strided", strided, "wrong bytes"),
        ("aclrtMemcpy2dAsync=fail", strided, "507013"),
        ("no-strides-within", &[StridedWithin], "aclrtMemcpy2dAsync"),
        ("garbled-cast", &[Cast], "wrong bytes"),
        ("large-workspace", &[Cast], "workspace"),
    ] {
        let kind = if setting.contains('=') { "FAULTS" } else { "QUIRKS" };
        let variable = &*format!("RAY_ASCEND_SIM_{kind}").leak();
        alone(&format!("with {setting}"), [(variable, setting)], || {
            testkit::warnings();
            publish_and_pull(setting);
            let lines = testkit::warnings();
            assert_eq!(lines.len(), off.len(), "{lines:?}");
            for (line, route) in lines.iter().zip(off) {
                assert!(line.contains(&route.to_string()) && line.contains(reason), "{line}");
            }
            if off.is_empty() {
                assert_eq!(
                    FastRoute::LOCAL.map(|one| one.verdict(npu())),
                    [const { Some(Verdict::Works) }; 5]
                );
            }
        });
    }
}
