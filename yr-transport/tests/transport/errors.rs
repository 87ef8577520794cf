//! An error gives its facts as data, and not only in its message.

use ascend_tensor::{DType, Tensor};
use yr_transport::ErrorKind;

use crate::support::*;

#[test]
fn errors_carry_their_tensor_key_sizes_and_worker() {
    let worker = worker(16);
    let client = hasty(&worker);
    let owner = client.put([("bias", &pattern(1, DType::U8, &[MIB]))]).unwrap();
    let handle = owner.handle().clone();

    let mut short = Tensor::zeros(DType::U8, &[7]).unwrap();
    assert_eq!(client.get_into(&handle, [&mut short]).unwrap_err().tensor(), Some("bias"));

    let error = client.put(&patterns(2, 1, 17 * MIB)).unwrap_err();
    let shortfall = error.shortfall().unwrap();
    assert_eq!((shortfall.needed_bytes >> 20, shortfall.capacity_bytes >> 20), (17, 16));
    assert_eq!(error.advising("Wait.").shortfall(), Some(shortfall));

    owner.release().unwrap();
    let id = serde_json::to_value(&handle).unwrap()["id"].as_str().unwrap().to_owned();
    assert_eq!(client.get(&handle).unwrap_err().key(), Some(&*format!("ra-{id}-0")));

    let address = worker.address();
    drop(worker);
    let error = client.health_check().unwrap_err();
    assert_eq!((error.kind(), error.worker()), (ErrorKind::WorkerUnavailable, Some(address)));
    assert!(error.to_string().contains(&format!("code {}:", error.code().unwrap())));
}
