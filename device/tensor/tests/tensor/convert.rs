use ascend_tensor::{DType, Tensor, bf16, f16};

use crate::simulated;

fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product::<usize>() as i32).collect(), shape).unwrap()
}

#[test]
fn a_cast_rounds_to_even_wraps_integers_and_saturates_floats() {
    let floats =
        Tensor::from_slice(&[1.003_906_3f32, 1.011_718_8, -2.7, 7e4, 0.0, f32::NAN], &[2, 3])
            .unwrap();
    let brain = floats.cast(DType::BF16).unwrap();
    let bits: Vec<_> = brain.as_slice::<bf16>().unwrap().iter().map(|one| one.to_bits()).collect();
    assert_eq!(
        (brain.shape(), &bits[..]),
        (&[2, 3][..], &[0x3F80, 0x3F82, 0xC02D, 0x4789, 0, 0x7FC0][..])
    );
    assert_eq!(floats.cast(DType::F16).unwrap().as_slice::<f16>().unwrap()[3], f16::INFINITY);
    assert_eq!(floats.cast(DType::I8).unwrap().to_vec::<i8>().unwrap(), [1, 1, -2, 127, 0, 0]);
    let truths = floats.cast(DType::Bool).unwrap();
    assert_eq!(truths.cast(DType::U64).unwrap().to_vec::<u64>().unwrap(), [1, 1, 1, 1, 0, 1]);

    let large = Tensor::from_slice(&[i64::MAX - 1, -1, 256], &[3]).unwrap();
    assert_eq!(large.cast(DType::U8).unwrap().to_vec::<u8>().unwrap(), [254, 255, 0]);
    assert_eq!(large.cast(DType::U64).unwrap().to_vec::<u64>().unwrap()[0], i64::MAX as u64 - 1);
    let misaligned =
        Tensor::from_slice(&[9u8, 1, 0, 2, 0], &[5]).unwrap().view(1, DType::U16, &[2]).unwrap();
    assert_eq!(misaligned.cast(DType::F64).unwrap().to_vec::<f64>().unwrap(), [1.0, 2.0]);
    let refusal = large.cast(DType::Complex64).unwrap_err().to_string();
    assert!(refusal.contains("int64 is not cast to complex64"), "{refusal}");
}

#[test]
fn every_range_of_every_axis_is_narrowed() {
    for shape in [[2, 3, 4], [1, 1, 3], [3, 0, 2]] {
        let whole = counting(&shape);
        for (axis, length) in shape.into_iter().enumerate() {
            let step: usize = shape[axis + 1..].iter().product();
            for range in (0..=length).flat_map(|start| (start..=length).map(move |end| start..end))
            {
                let part = whole.narrow(axis, range.clone()).unwrap();
                let expected = (0..whole.len()).filter(|at| range.contains(&(at / step % length)));
                assert!(part.to_vec::<i32>().unwrap().into_iter().eq(expected.map(|at| at as i32)));
                assert!(part.shape()[axis] == range.len() && part.is_writable());
            }
        }
    }
    let refusal = |axis| counting(&[2, 3]).narrow(axis, ..4).unwrap_err().to_string();
    assert_eq!(refusal(1), "narrow: int32[2, 3] has no 0..4 on axis 1");
    assert_eq!(refusal(2), "narrow: int32[2, 3] has no axis 2");
}

#[test]
fn a_cast_or_narrowed_npu_tensor_stays_on_its_device() {
    simulated(|device| {
        let whole = device.upload(&counting(&[2, 3])).unwrap();
        let part = whole.narrow(1, 1..).unwrap().narrow(0, 1..).unwrap().cast(DType::F32).unwrap();
        assert_eq!((part.device(), part.to_vec::<f32>().unwrap()), (Some(device), vec![4.0, 5.0]));
    });
}

#[cfg(feature = "serde")]
#[test]
fn a_tensor_is_serialized_whole_or_left_out() {
    use ascend_tensor::out_of_band;

    let value = (7, vec![Tensor::from_slice(&[1u16, 2], &[2]).unwrap()]);
    let json = serde_json::to_string(&value).unwrap();
    assert_eq!(json, r#"[7,[{"dtype":"uint16","shape":[2],"data":[1,0,2,0]}]]"#);
    let read = |json: &str| serde_json::from_str::<(u8, Vec<Tensor>)>(json);
    assert_eq!(read(&json).unwrap().1[0].to_vec::<u16>().unwrap(), [1, 2]);
    assert!(read(&json.replace("[2]", "[3]")).unwrap_err().to_string().contains("takes 6 bytes"));

    let left_out = out_of_band::collect(|| {
        assert_eq!(serde_json::to_string(&value).unwrap(), r#"[7,[{"$tensor":0}]]"#)
    });
    out_of_band::provide(left_out, || {
        assert_eq!(read(r#"[7,[{"$tensor":0}]]"#).unwrap().1[0].as_ptr(), value.1[0].as_ptr());
        assert!(read(r#"[7,[{"$tensor":1}]]"#).is_err() && read("[7,[0]]").is_err());
    });
}

#[cfg(feature = "ndarray")]
#[test]
fn an_array_is_taken_over_or_borrowed_and_copied_only_if_it_is_strided() {
    let array = ndarray::array![[0, 1, 2], [3, 4, 5]];
    let transposed = Tensor::try_from(array.clone().reversed_axes()).unwrap();
    assert_eq!(
        (transposed.shape(), transposed.as_slice().unwrap()),
        (&[3, 2][..], &[0, 3, 1, 4, 2, 5][..])
    );

    let last_row = array.slice_move(ndarray::s![1.., ..]);
    let address = last_row.as_ptr();
    let mut tensor = Tensor::try_from(last_row).unwrap();
    tensor.as_array_mut().unwrap()[[0, 1]] = 9;
    let view = tensor.as_array::<i32>().unwrap();
    assert_eq!((view.as_ptr(), &view), (address, &ndarray::aview2(&[[3, 9, 5]]).into_dyn()));
    assert_eq!(Tensor::try_from(ndarray::Array2::<f32>::zeros((0, 2))).unwrap().shape(), [0, 2]);
}

#[cfg(feature = "candle")]
#[test]
fn a_tensor_goes_to_candle_and_back_with_any_strides() {
    let theirs =
        candle_core::Tensor::try_from(&counting(&[2, 3]).cast(DType::BF16).unwrap()).unwrap();
    let ours = Tensor::try_from(&theirs.t().unwrap().narrow(0, 1, 2).unwrap()).unwrap();
    let values = ours.cast(DType::I32).unwrap().to_vec::<i32>().unwrap();
    assert_eq!((ours.dtype(), ours.shape(), values), (DType::BF16, &[2, 2][..], vec![1, 4, 2, 5]));

    let scalar =
        candle_core::Tensor::try_from(&Tensor::from_slice(&[2.5f64], &[]).unwrap()).unwrap();
    assert_eq!(Tensor::try_from(&scalar).unwrap().to_vec::<f64>().unwrap(), [2.5]);
    let refusal = candle_core::Tensor::try_from(&Tensor::zeros(DType::Bool, &[1]).unwrap());
    assert!(refusal.unwrap_err().to_string().contains("bool is not converted"));
}
