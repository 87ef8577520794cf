//! The parsers, for this project's fuzzers and property tests. Each function takes any bytes, and
//! panics if what the parser accepts breaks a promise.

use ascend_tensor::Tensor;

use crate::format::packed::Table;
use crate::format::{ALIGNMENT, upstream};
use crate::read::read_inline;

/// Whether `bytes` are a packed object of one segment.
pub fn check_packed(bytes: &[u8]) -> bool {
    if let Ok(table) = Table::decode(bytes) {
        assert!(table.positions().is_sorted());
        let mut again = table.encode();
        again.resize(bytes.len(), 0);
        assert_eq!(Table::decode(&again).ok(), Some(table));
    }
    let Ok(tensors) = read_inline(&bytes.into(), None) else { return false };
    assert!(tensors.byte_len() <= bytes.len());
    for (name, tensor) in tensors.iter() {
        assert!(tensors.get(name).is_some());
        assert!(tensor.as_ptr().addr().is_multiple_of(ALIGNMENT));
    }
    true
}

/// Whether `bytes` are a value in upstream's layout.
pub fn check_upstream(bytes: &[u8]) -> bool {
    let decode = |bytes: Vec<u8>| upstream::decode(&Tensor::from_owner(bytes), &mut Vec::new());
    let contents =
        |tensor: &Tensor| (tensor.dtype(), tensor.shape().to_vec(), tensor.to_bytes().ok());
    let Ok(tensor) = decode(bytes.to_vec()) else { return false };
    assert!(tensor.is_empty() || tensor.as_ptr().addr().is_multiple_of(tensor.dtype().size()));

    let mut again = upstream::encode_head("", &tensor).unwrap_or_default();
    again.extend(tensor.to_bytes().unwrap_or_default());
    assert_eq!(decode(again).ok().as_ref().map(contents), Some(contents(&tensor)));
    true
}
