//! Ray's ids.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{ErrorKind, Result};

/// The id of an object or a placement group.
pub(crate) type Id = Vec<u8>;

/// Names an actor across its restarts. It prints as Ray's own id.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ActorId(pub(crate) [u8; 16]);

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl ActorId {
    pub(crate) fn try_from_bytes(bytes: Vec<u8>) -> Result<Self> {
        let wrong =
            |bytes: Vec<u8>| ErrorKind::Other.because(format!("{} is no actor id", hex(&bytes)));
        bytes.try_into().map(Self).map_err(wrong)
    }

    /// The first result of the actor's creation task. Ray ends the actor once nobody refers to it.
    pub(crate) fn creation_result(&self) -> Id {
        [&[0xff; 8][..], &self.0, &1u32.to_le_bytes()].concat()
    }
}

impl fmt::Display for ActorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex(&self.0))
    }
}

impl fmt::Debug for ActorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ActorId({self})")
    }
}
