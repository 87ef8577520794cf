//! Reading an object a tensor at a time.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use ascend_tensor::{DType, Tensor};

use crate::format::packed::{Entry, Table};
use crate::format::{ALIGNMENT, malformed};
use crate::handle::{Packed, Place};
use crate::read::Opened;
use crate::remote::Source;
use crate::{Client, ErrorKind, Handle, Result, Tensors};

/// An object whose tensors' bytes can be got one at a time, by any threads.
///
/// One in this host's store stays in place while this lives. Of one on another host, only the bytes
/// that are asked for cross the link, and a get fails once it is gone.
#[derive(Debug)]
pub struct OpenObject<'a> {
    client: &'a Client,
    contents: Contents<'a>,
}

#[derive(Debug)]
enum Contents<'a> {
    Here(Tensors),
    Remote(Source<'a>, Arc<Table>),
}

/// Where an object's tensors lie in it. Objects that are made by the same call, with the same names,
/// dtypes and shapes, have the same.
#[derive(Clone, Debug)]
pub struct Arrangement(Arc<Table>);

impl Client {
    /// Prepares to get an object's tensors one at a time.
    pub fn open<'a>(&'a self, handle: &'a Handle) -> Result<OpenObject<'a>> {
        self.open_as(handle, None)
    }

    /// Like [`Client::open`], but it need not read the table of an object that the caller knows to
    /// have this arrangement.
    pub fn open_as<'a>(
        &'a self,
        handle: &'a Handle,
        known: Option<&Arrangement>,
    ) -> Result<OpenObject<'a>> {
        let contents = if let Place::Packed(packed @ Packed { segments: 2.., npu: None, .. }) =
            &handle.0
            && let Some(source) = Source::of(&self.connection, packed)
        {
            let table = match known {
                Some(Arrangement(table)) if starts_as(&source, table)? => Arc::clone(table),
                _ => Opened::new(&self.connection, packed, None)?.table.into(),
            };
            Contents::Remote(source, table)
        } else {
            Contents::Here(self.read(handle, None)?)
        };
        Ok(OpenObject { client: self, contents })
    }
}

/// This also shows that the object is still there, and that its host answers.
fn starts_as(source: &Source, table: &Table) -> Result<bool> {
    let mut header = table.header();
    source.fill(0, table.segments[0], 0, &mut header)?;
    Ok(header == table.header())
}

impl OpenObject<'_> {
    /// For [`Client::open_as`]. Only an object whose bytes have yet to come has one.
    pub fn arrangement(&self) -> Option<Arrangement> {
        let Contents::Remote(_, table) = &self.contents else { return None };
        Some(Arrangement(Arc::clone(table)))
    }

    /// Whether its bytes have yet to come from another host.
    pub fn is_remote(&self) -> bool {
        matches!(self.contents, Contents::Remote(..))
    }

    /// All the bytes of a tensor, as a read-only `uint8` tensor.
    ///
    /// The readers of a tensor that was [allocated apart](Client::allocate_apart) take it from each
    /// other, so that it leaves its sender's host about once.
    pub fn bytes(&self, name: &str) -> Result<Tensor> {
        let (holder, length) = match &self.contents {
            Contents::Here(Tensors { names, tensors, .. }) => {
                let tensor = &tensors[names.find(name)?];
                (tensor.clone(), tensor.byte_len())
            }
            Contents::Remote(source, table) => {
                let Entry { segment, length, .. } = table.entries[table.names.find(name)?];
                let stated = table.segments[segment];
                if length == 0 || length.next_multiple_of(ALIGNMENT) != stated {
                    return self.some_bytes(name, slice::from_ref(&(0..length)));
                }
                let got = source.shared_segment(segment, stated)?;
                if got.byte_len() != stated {
                    return Err(malformed("a segment is not of its stated size"));
                }
                (got, length)
            }
        };
        self.client.connection.counters().gets.add(length);
        Ok(holder.view(0, DType::U8, &[length])?)
    }

    /// Like [`bytes`](Self::bytes), but only those in `ranges` are sure to be the tensor's. The
    /// others may be zero.
    pub fn some_bytes(&self, name: &str, ranges: &[Range<usize>]) -> Result<Tensor> {
        let Contents::Remote(source, table) = &self.contents else {
            return self.bytes(name);
        };
        let Entry { segment, offset, length, .. } = table.entries[table.names.find(name)?];
        let mut tensor = Tensor::zeros(DType::U8, &[length])?;
        for range in ranges {
            let Some(bytes) = tensor.as_bytes_mut()?.get_mut(range.clone()) else {
                return Err(ErrorKind::InvalidInput.because(format!(
                    "tensor {name:?} has {length} bytes, and so lacks {range:?}. Check the range"
                )));
            };
            source.fill(segment, table.segments[segment], offset + range.start, bytes)?;
        }
        self.client.connection.counters().gets.add(ranges.iter().map(Range::len).sum());
        Ok(tensor.into_read_only())
    }
}
