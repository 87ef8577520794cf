//! The chip families, and the limits that differ between them.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Chip {
    Ascend910,
    A2,
    A3,
    Ascend310P,
    Ascend950,
}

impl Chip {
    /// The family of a name as `aclrtGetSocName` gives it.
    pub(crate) fn of(soc_name: &str) -> Option<Self> {
        match soc_name.strip_prefix("Ascend")?.as_bytes() {
            [b'9', b'1', b'0', b'_', b'9', b'3', ..] => Some(Self::A3),
            [b'9', b'1', b'0', b'_', b'9', b'5', ..] | [b'9', b'5', b'0', ..] => {
                Some(Self::Ascend950)
            }
            // A bare "910B" is a first-generation part.
            [b'9', b'1', b'0', b'B', b'1'..=b'9', ..] => Some(Self::A2),
            [b'9', b'1', b'0', ..] => Some(Self::Ascend910),
            [b'3', b'1', b'0', b'P', ..] => Some(Self::Ascend310P),
            _ => None,
        }
    }

    pub(crate) fn is_first_generation(self) -> bool {
        matches!(self, Self::Ascend910 | Self::Ascend310P)
    }

    pub(crate) fn stream_limit(self) -> u64 {
        match self {
            Self::Ascend910 => 2048,
            Self::Ascend310P => 1024,
            _ => 1984,
        }
    }

    pub(crate) fn event_limit(self) -> usize {
        match self {
            Self::Ascend910 => 65535,
            Self::Ascend310P => 1023,
            _ => 65536,
        }
    }

    /// The device memory that an allocation of `size` bytes uses up.
    pub(crate) fn footprint(self, size: usize) -> u64 {
        let padding = if self == Self::Ascend950 { 0 } else { 32 };
        (size as u64).div_ceil(32).saturating_mul(32).saturating_add(padding)
    }
}
