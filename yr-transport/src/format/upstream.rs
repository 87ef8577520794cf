//! Python ray-ascend's layout: one value for each tensor.

use ascend_tensor::{DType, Tensor};

use super::cursor::{Cursor, malformed};
use super::{ALIGNMENT, pickle};
use crate::{ErrorKind, Result};

/// A value has two items: the pickle and the data.
const ITEMS: usize = 2;
const HEADER_BYTES: usize = 20;

/// All that comes before the data. We pad it to align the data, which Python's reader accepts
/// because it follows the offsets.
pub(crate) fn encode_head(name: &str, tensor: &Tensor) -> Result<Vec<u8>> {
    let mut out = vec![0; HEADER_BYTES];
    pickle::encode(tensor.dtype().name(), tensor.shape(), &mut out);
    let pickle_bytes = out.len() - HEADER_BYTES;
    let data_offset = (HEADER_BYTES + pickle_bytes).next_multiple_of(ALIGNMENT);
    out.resize(data_offset, 0);

    let fields = [ITEMS, HEADER_BYTES, pickle_bytes, data_offset, tensor.byte_len()];
    for (field, number) in out.chunks_exact_mut(4).zip(fields) {
        let number = u32::try_from(number).map_err(|_| {
            ErrorKind::InvalidInput.because(format!(
                "tensor {name:?} has 4 GiB or more, which upstream's layout can't hold. Use the \
                 packed format"
            ))
        })?;
        field.copy_from_slice(&number.to_le_bytes());
    }
    Ok(out)
}

/// The tensor in a value. Python doesn't align the data, so this copies it where it must.
pub(crate) fn decode(value: &Tensor, shape: &mut Vec<usize>) -> Result<Tensor> {
    let bytes = value.as_bytes()?;
    let mut header = Cursor(bytes);
    if header.u32()? != ITEMS {
        return Err(malformed("it is not in upstream's layout"));
    }
    let mut item = || {
        let (offset, length) = (header.u32()?, header.u32()?);
        let item = bytes.get(offset..).and_then(|rest| rest.get(..length));
        item.map(|item| (offset, item)).ok_or_else(|| malformed("it ends early"))
    };
    let ((_, meta), (offset, data)) = (item()?, item()?);

    let dtype: DType = pickle::decode(meta, shape)?.parse().map_err(malformed)?;
    if dtype.byte_len(shape).map_err(malformed)? != data.len() {
        return Err(malformed(format_args!("{} bytes are no {dtype}{shape:?}", data.len())));
    }
    let tensor = value.view(offset, dtype, shape)?;
    if data.as_ptr().addr().is_multiple_of(dtype.size()) {
        return Ok(tensor);
    }
    Ok(tensor.duplicate()?.into_read_only())
}
