use ascend_tensor::DType;
use reshard::Dims;

/// Every box starts at a multiple of this many bytes: a cache line, and more than any dtype needs.
pub(crate) const ALIGNMENT: usize = 64;

/// Shares boxes out among buffers of a bounded size, and cuts those that don't fit.
#[derive(Clone, Debug)]
pub(crate) struct Packer {
    capacity: usize,
    buffer: usize,
    used: usize,
}

/// Some of a box, and the buffer that it goes in.
#[derive(Debug)]
pub(crate) struct Tile {
    /// The buffer's number. They are filled in turn.
    pub(crate) buffer: usize,
    /// Where the tile starts in the box.
    pub(crate) offset: Dims,
    /// Its length along each axis.
    pub(crate) extent: Dims,
    /// What it takes up, which is a multiple of [`ALIGNMENT`].
    pub(crate) bytes: usize,
}

impl Packer {
    /// For buffers of at most this many bytes, or of [`ALIGNMENT`] if that is more.
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity: (capacity - capacity % ALIGNMENT).max(ALIGNMENT), buffer: 0, used: 0 }
    }

    /// Goes on to the next buffer, unless this one is empty or has room for so many bytes.
    pub(crate) fn make_room(&mut self, bytes: usize) {
        if self.used > 0 && bytes > self.capacity - self.used {
            (self.buffer, self.used) = (self.buffer + 1, 0);
        }
    }

    /// Places a box that is not empty.
    pub(crate) fn place(&mut self, extent: &[usize], dtype: DType) -> Vec<Tile> {
        let room =
            if self.used < self.capacity { self.capacity - self.used } else { self.capacity };
        let tiles = reshard::tiles(extent, room / dtype.size(), self.capacity / dtype.size());
        let place = |(offset, extent): (Dims, Dims)| {
            let bytes =
                (extent.iter().product::<usize>() * dtype.size()).next_multiple_of(ALIGNMENT);
            self.make_room(bytes);
            self.used += bytes;
            Tile { buffer: self.buffer, offset, extent, bytes }
        };
        tiles.map(place).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_boxes_share_a_buffer_and_large_ones_are_cut_even_within_a_row() {
        let mut packer = Packer::new(300);
        let mut place = |extent: &[usize]| -> Vec<_> {
            let tiles = packer.place(extent, DType::F32).into_iter();
            tiles.map(|tile| (tile.buffer, tile.extent.to_vec(), tile.bytes)).collect()
        };
        assert_eq!(place(&[]), [(0, vec![], 64)]);
        assert_eq!(place(&[5, 20]), [(0, vec![2, 20], 192), (1, vec![3, 20], 256)]);
        assert_eq!(place(&[1, 70]), [(2, vec![1, 64], 256), (3, vec![1, 6], 64)]);
    }
}
