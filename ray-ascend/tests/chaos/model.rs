//! The weights: how they are sharded, and the bytes of each version.

use std::sync::LazyLock;

use ray_ascend::DType;
use ray_ascend::weights::{Layout, Piece};

pub(crate) const DTYPE: DType = DType::BF16;
const MATRICES: usize = 4;
const SIDE: usize = 1024;
/// A version changes one row in this many, which is few enough for deltas.
const PERIOD: usize = 8;

/// One of `ranks` shares of the rows (axis 0) or of the columns (axis 1) of every matrix.
pub(crate) fn layout(axis: usize, rank: usize, ranks: usize) -> Layout {
    let (mut layout, share) = (Layout::new(), SIDE / ranks);
    let mut shape = [SIDE; 2];
    shape[axis] = share;
    for name in (0..MATRICES).map(|number| number.to_string()) {
        let piece = Piece::of(&name, [SIDE, SIDE]).narrow(axis, rank * share..(rank + 1) * share);
        layout.insert(name, shape, [piece]).unwrap();
    }
    layout
}

/// Each row is cut from the same noise, at a place that depends on the row and on when it last
/// changed. So bytes from another version or another place don't pass.
pub(crate) fn bytes(piece: &Piece, version: u64) -> Vec<u8> {
    const PLACES: usize = 1 << 20;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; PLACES + SIDE * DTYPE.size()];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        noise
    });
    let first = piece.name().parse::<usize>().unwrap() * SIDE + piece.offset()[0];
    let (left, width) = (piece.offset()[1] * DTYPE.size(), piece.extent()[1] * DTYPE.size());
    let rows = (first..first + piece.extent()[0]).map(|row| {
        let changes = (version + (row % PERIOD) as u64) / PERIOD as u64;
        let place = fastrand::Rng::with_seed(changes << 32 | row as u64).usize(..PLACES);
        &NOISE[place + left..][..width]
    });
    rows.collect::<Vec<_>>().concat()
}
