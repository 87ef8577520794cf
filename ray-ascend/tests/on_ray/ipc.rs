//! Tensor refs between NPUs of one host.

use anyhow::Result;
use ray_ascend::tensor::trial::SAMPLE_BYTES;
use ray_ascend::{Group, Tensor, actor};

use crate::support::{bytes_through_host, misuse, ray, value};

fn bytes(seed: u8) -> Vec<u8> {
    (0..3 << 20).map(|at| (at % 251) as u8 ^ seed).collect()
}

struct Holder(Tensor);

#[actor]
impl Holder {
    fn new(seed: u8) -> Result<Self> {
        Ok(Self(ray_ascend::device()?.upload(&Tensor::from_owner(bytes(seed)))?))
    }

    fn give(&self) -> Tensor {
        self.0.clone()
    }

    fn take(&mut self, tensor: Tensor) {
        self.0 = tensor;
    }

    fn holds(&self, seed: u8) -> Result<bool> {
        Ok(!self.0.is_cpu() && self.0.to_bytes()? == bytes(seed))
    }
}

#[test]
fn a_ref_crosses_no_host_memory_beside_a_communicator() {
    let both @ [sender, reader] =
        &[1, 2].map(|seed| Holder::remote(seed).resource("NPU", 1).spawn(ray()).unwrap());
    let _group = Group::create(ray(), "holders", both).unwrap();
    let through_host =
        || both.each_ref().map(|one| value(bytes_through_host::remote().run_in(one)));
    let before = through_host();
    value(reader.take(sender.give()));
    assert_eq!(through_host(), before.map(|bytes| bytes + SAMPLE_BYTES as u64));
    assert!(value(reader.holds(1)));
    both.iter().for_each(|one| assert_eq!(value(misuse::remote().run_in(one)), [""; 0]));
}
