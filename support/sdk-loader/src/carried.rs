//! Bridges that were compiled ahead and travel inside a program, for machines with no compiler.
//!
//! Such a bridge can't know where its SDK will be. So it looks for that in a folder beside itself,
//! which is made as a link when the bridge is unpacked.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::OnceLock;

use crate::{Error, Result};

pub(crate) const SDK_LINK: &str = "sdk";

static CARRIED: OnceLock<&[Carried]> = OnceLock::new();

/// What [`Bridge::compile_to_carry`](crate::Bridge::compile_to_carry) has made.
#[derive(Clone, Copy, Debug)]
pub struct Carried {
    /// The bridge's name.
    pub name: &'static str,
    /// That of the SDK that it was compiled against.
    pub version: &'static str,
    /// The shared library.
    pub library: &'static [u8],
}

/// Has these used in place of a compiler. Only the first call counts.
pub fn carry(bridges: &'static [Carried]) {
    let _ = CARRIED.set(bridges);
}

pub(crate) fn find(name: &str, version: &str) -> Option<&'static Carried> {
    CARRIED.get()?.iter().find(|one| (one.name, one.version) == (name, version))
}

impl Carried {
    /// Writes it as `library`, whose folder is its own. The file appears last, and whole.
    pub(crate) fn unpack(&self, library: &Path, sdk_libraries: &Path) -> Result<()> {
        let [link, partial] = [SDK_LINK, "partial"].map(|name| library.with_file_name(name));
        let unpack = || {
            if !link.is_symlink() {
                symlink(sdk_libraries, &link)?;
            }
            fs::write(&partial, self.library)?;
            fs::rename(&partial, library)
        };
        unpack().map_err(Error::writing(library))
    }
}
