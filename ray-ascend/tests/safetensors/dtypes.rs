use std::collections::BTreeMap;
use std::fs;

use ray_ascend::{DType, Tensor, safetensors};
use serde_json::json;

use crate::{assert_refused, write_raw};

/// Written by Python's safetensors 0.8.0. It has a 2 x 3 tensor of every dtype that the package
/// takes, under torch's name for the dtype, and each tensor's bytes count up from 0.
const FROM_PYTHON: &[u8] = include_bytes!("every-dtype.safetensors");

#[test]
fn every_dtype_that_python_writes_loads_and_is_saved_to_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    fs::write(&path, FROM_PYTHON).unwrap();
    let contents = safetensors::load(&path).unwrap();

    let absent = DType::ALL.iter().filter(|dtype| !contents.tensors.contains_key(dtype.name()));
    assert_eq!(Vec::from_iter(absent), [&DType::Complex32, &DType::Complex128]);
    for (name, tensor) in &contents.tensors {
        assert_eq!((tensor.dtype().name(), tensor.shape()), (name.as_str(), &[2, 3][..]));
        assert_eq!(tensor.to_bytes().unwrap(), Vec::from_iter(0..6 * tensor.dtype().size() as u8));
    }
    safetensors::save(&path, &contents.tensors, &contents.metadata).unwrap();
    assert_eq!(fs::read(&path).unwrap(), FROM_PYTHON);
}

#[test]
fn a_tensor_that_we_cannot_hold_is_named_and_its_file_is_not_blamed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    for (dtype, shape, expected) in
        [("F6_E2M3", [1, 4], "F6_E2M3"), ("F4", [2, 3], "odd"), ("F3_NEW", [1, 8], "F3_NEW")]
    {
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [0, 3]});
        write_raw(&path, json!({"scale": entry}), &[0; 3]);
        let message = assert_refused(&path, &["\"scale\"", expected, "U8"]);
        assert!(!message.contains("not a safetensors file"), "{message}");
    }
}

#[test]
fn a_tensor_that_could_not_be_loaded_again_is_not_saved() {
    let folder = tempfile::tempdir().unwrap();
    for (dtype, shape, expected) in [
        (DType::Complex128, &[1][..], "View it as uint8"),
        (DType::F4E2M1FnX2, &[], "Reshape it to [1]"),
        (DType::U8, &[1; 65], "64 dimensions"),
    ] {
        let tensor = Tensor::zeros(dtype, shape).unwrap();
        let saved =
            safetensors::save(folder.path().join("file"), [("a", &tensor)], &BTreeMap::new());
        let message = saved.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
