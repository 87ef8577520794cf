use std::sync::Arc;

use ascend_tensor::{DType, Error, Tensor, bf16};

fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product::<usize>() as i32).collect(), shape).unwrap()
}

#[test]
fn dtypes_go_by_torch_names() {
    for &dtype in DType::ALL {
        assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
        #[cfg(feature = "serde")]
        {
            let json = serde_json::to_string(&dtype).unwrap();
            assert_eq!(json, format!("\"{dtype}\""));
            assert_eq!(serde_json::from_str::<DType>(&json).unwrap(), dtype);
        }
    }
    assert_eq!("torch.bfloat16".parse::<DType>().unwrap(), DType::BF16);
    assert!(matches!("float".parse::<DType>(), Err(Error::UnknownDType(_))));
}

#[test]
fn scalars_and_empty_tensors_work() {
    let scalar = Tensor::from_slice(&[bf16::from_f32(1.5)], &[]).unwrap();
    assert_eq!((scalar.len(), scalar.as_bytes().unwrap()), (1, &[0xc0, 0x3f][..]));
    let empty = Tensor::from_owner([0u8; 3]).view(1, DType::F64, &[4, 0]).unwrap();
    assert!(empty.as_slice::<f64>().unwrap().is_empty());
    assert_eq!(empty.slice(1..3).unwrap().shape(), [2, 0]);
}

#[test]
fn impossible_sizes_are_errors() {
    let huge = Tensor::zeros(DType::F32, &[usize::MAX, 2, 0]);
    assert!(matches!(huge, Err(Error::TooLarge { .. })));
    assert!(matches!(Tensor::zeros(DType::U8, &[1 << 62]), Err(Error::OutOfMemory { .. })));
    let tensor = counting(&[4]);
    assert!(tensor.view(usize::MAX, DType::U8, &[2]).is_err());
    assert!(tensor.view(13, DType::I32, &[1]).is_err());
    assert!(tensor.slice(2..=4).is_err());
    assert!(tensor.reshape(&[5]).unwrap_err().to_string().contains("int32[5] takes 20 bytes"));
}

#[test]
fn typed_views_check_dtype_alignment_and_bools() {
    let tensor = Tensor::from_bytes(&[0, 1, 2, 0, 0], DType::U8, &[5]).unwrap();
    assert!(tensor.as_slice::<i8>().unwrap_err().to_string().contains("uint8, not int8"));
    let odd = tensor.view(1, DType::U16, &[2]).unwrap();
    assert!(odd.as_slice::<u16>().unwrap_err().to_string().contains("not aligned"));
    assert_eq!(odd.to_vec::<u16>().unwrap(), [0x0201, 0]);
    let bools = tensor.view(0, DType::Bool, &[3]).unwrap();
    assert!(bools.as_slice::<bool>().is_err());
    assert_eq!(bools.slice(..2).unwrap().to_vec::<bool>().unwrap(), [false, true]);
}

#[test]
fn shared_memory_is_frozen_until_the_others_are_dropped() {
    let mut tensor = counting(&[3, 2]);
    let row = tensor.slice(1..2).unwrap();
    assert!(matches!(tensor.as_bytes_mut(), Err(Error::Shared)));
    assert_eq!(row.as_slice::<i32>().unwrap(), [2, 3]);
    drop(row);
    tensor.slice_mut(2..).unwrap().as_slice_mut::<i32>().unwrap().fill(9);
    assert_eq!(tensor.as_slice::<i32>().unwrap(), [0, 1, 2, 3, 9, 9]);
}

#[test]
fn a_slice_that_escapes_its_borrow_aliases_nothing() {
    let mut tensor = counting(&[4]);
    let stolen = std::mem::replace(&mut *tensor.slice_mut(..2).unwrap(), counting(&[1]));
    assert_eq!(stolen.as_slice::<i32>().unwrap(), [0, 1]);
    assert_eq!(tensor.shape(), [1]);

    let kept = tensor.slice_mut(..).unwrap().clone();
    assert!(!tensor.is_writable() && !kept.is_writable());
}

#[test]
fn split_parts_are_writable_one_by_one() {
    let layout = [(0, DType::I32, [2]), (8, DType::I32, [2])];
    let mut parts = counting(&[4]).split(layout).unwrap();
    let first = parts[0].clone();
    assert!(!parts[0].is_writable());
    parts[1].copy_from(&first).unwrap();
    assert_eq!(parts[1].as_slice::<i32>().unwrap(), [0, 1]);

    let overlapping = [(0, DType::I32, [2]), (4, DType::I32, [2])];
    assert!(counting(&[4]).split(overlapping).is_err());
    let whole = counting(&[4]);
    assert!(matches!(whole.clone().split(layout), Err(Error::Shared)));
}

#[test]
fn views_keep_their_owner_alive_and_read_only() {
    let owner: Arc<[u8]> = Arc::new([1, 2, 3]);
    let mut view = Tensor::from_owner(Arc::clone(&owner)).slice(1..).unwrap();
    assert!(matches!(view.as_bytes_mut(), Err(Error::ReadOnly)));
    assert!(view.duplicate().unwrap().is_writable());
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(view);
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn views_and_parts_cost_no_allocation_each() {
    let buffer = Tensor::from_owner_mut(vec![0u8; 9216 * 4]);
    let layout = (0..9216).map(|index| (index * 4, DType::U8, [1, 1, 1, 1, 2, 2]));
    let viewing = allocation_counter::measure(|| {
        for (offset, dtype, shape) in layout.clone() {
            buffer.view(offset, dtype, &shape).unwrap();
        }
    });
    assert_eq!(viewing.count_total, 0);
    let splitting = allocation_counter::measure(|| drop(buffer.split(layout).unwrap()));
    assert!(splitting.count_total < 20, "{splitting:?}");
}
