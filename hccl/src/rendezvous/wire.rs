//! The TCP rendezvous's messages. Numbers are little-endian `u32`s, and a round has one connection.

use std::io::{self, Read};

/// Starts every request and reply, and names the protocol's version.
const MAGIC: &[u8; 8] = b"HCCLRDV1";
pub(super) const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// What a rank sends to rank 0.
pub(super) struct Request<'a> {
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) message: &'a [u8],
}

/// What rank 0 answers: any number of `Waiting`, then one of the others.
pub(super) enum Reply {
    Waiting(Vec<usize>),
    GaveUp(Vec<usize>),
    Gathered(Vec<Vec<u8>>),
    Refused(String),
}

fn put(bytes: &mut Vec<u8>, number: usize) {
    bytes.extend((number as u32).to_le_bytes());
}

fn put_message(bytes: &mut Vec<u8>, message: &[u8]) {
    put(bytes, message.len());
    bytes.extend(message);
}

fn take(source: &mut impl Read, limit: usize) -> io::Result<usize> {
    let mut bytes = [0; 4];
    source.read_exact(&mut bytes)?;
    let number = u32::from_le_bytes(bytes) as usize;
    if number <= limit { Ok(number) } else { Err(io::ErrorKind::InvalidData.into()) }
}

fn take_message(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut message = vec![0; take(source, MAX_MESSAGE_BYTES)?];
    source.read_exact(&mut message).map(|()| message)
}

fn take_magic(source: &mut impl Read) -> io::Result<()> {
    let mut magic = [0; MAGIC.len()];
    source.read_exact(&mut magic)?;
    if magic == *MAGIC { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}

impl<'a> Request<'a> {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        put(&mut bytes, self.rank);
        put(&mut bytes, self.world_size);
        put_message(&mut bytes, self.message);
        bytes
    }

    /// Fails with `UnexpectedEof` while the request is incomplete.
    pub(super) fn decode(mut bytes: &'a [u8]) -> io::Result<Self> {
        take_magic(&mut bytes)?;
        let (rank, world_size) = (take(&mut bytes, usize::MAX)?, take(&mut bytes, usize::MAX)?);
        let length = take(&mut bytes, MAX_MESSAGE_BYTES)?;
        match bytes.len().cmp(&length) {
            std::cmp::Ordering::Less => Err(io::ErrorKind::UnexpectedEof.into()),
            std::cmp::Ordering::Equal => Ok(Self { rank, world_size, message: bytes }),
            std::cmp::Ordering::Greater => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

impl Reply {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        match self {
            Self::Waiting(ranks) | Self::GaveUp(ranks) => {
                put(&mut bytes, usize::from(matches!(self, Self::GaveUp(_))));
                put(&mut bytes, ranks.len());
                ranks.iter().for_each(|&rank| put(&mut bytes, rank));
            }
            Self::Gathered(messages) => {
                put(&mut bytes, 2);
                messages.iter().for_each(|message| put_message(&mut bytes, message));
            }
            Self::Refused(reason) => {
                put(&mut bytes, 3);
                put_message(&mut bytes, reason.as_bytes());
            }
        }
        bytes
    }

    pub(super) fn read(source: &mut impl Read, world_size: usize) -> io::Result<Self> {
        take_magic(source)?;
        match take(source, 3)? {
            2 => (0..world_size)
                .map(|_| take_message(source))
                .collect::<Result<_, _>>()
                .map(Self::Gathered),
            3 => Ok(Self::Refused(String::from_utf8_lossy(&take_message(source)?).into_owned())),
            kind => {
                let ranks = (0..take(source, world_size)?).map(|_| take(source, world_size));
                let reply = if kind == 0 { Self::Waiting } else { Self::GaveUp };
                ranks.collect::<Result<_, _>>().map(reply)
            }
        }
    }
}
