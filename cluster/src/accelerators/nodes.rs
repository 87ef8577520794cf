//! Counting device nodes. In a container sysfs shows every card, and `/dev` only the granted ones.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{Accelerator, Error};

const HYGON: &str = "0x1d94";
const AMD: &str = "0x1002";

/// The devices whose nodes this process may open.
pub(super) struct Nodes {
    pub(super) npus: u32,
    pub(super) dcus: u32,
    pub(super) rocm_cards: u32,
    pub(super) notes: Vec<String>,
}

impl Nodes {
    pub(super) fn scan(root: &Path) -> Result<Self, Error> {
        let dev = root.join("dev");
        let unreadable = |path: &Path, cause| Error::Unreadable { path: path.to_owned(), cause };
        fs::read_dir(root).map_err(|cause| unreadable(root, cause))?;
        let list = |folder: &Path, prefix| match numbered(folder, prefix) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(|cause| unreadable(folder, cause)),
        };

        let mut notes = Vec::new();
        let npus = count_open(&list(&dev, "davinci")?, &mut notes);
        let render_nodes = list(&dev.join("dri"), "renderD")?;
        let mut cards = |kind: Accelerator, vendor| {
            let is_ours = |node: &&PathBuf| vendor_of(root, node).is_some_and(|id| id == vendor);
            let cards = Vec::from_iter(render_nodes.iter().filter(is_ours).cloned());
            let compute_node = dev.join("kfd");
            if cards.is_empty() {
                0
            } else if !compute_node.exists() {
                notes.push(format!(
                    "{kind}s are here, but none can compute without /dev/kfd. Load the driver, and \
                     give the container that device"
                ));
                0
            } else {
                count_open(&[compute_node], &mut notes) * count_open(&cards, &mut notes)
            }
        };
        let (dcus, rocm_cards) = (cards(Accelerator::Dcu, HYGON), cards(Accelerator::Rocm, AMD));
        Ok(Self { npus, dcus, rocm_cards, notes })
    }
}

/// The entries of `folder` whose name is `prefix` and a number.
fn numbered(folder: &Path, prefix: &str) -> io::Result<Vec<PathBuf>> {
    let mut nodes = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        let number = name.as_bytes().strip_prefix(prefix.as_bytes()).unwrap_or_default();
        // Docker makes a folder where it is told to mount a node that the host lacks.
        if !number.is_empty() && number.iter().all(u8::is_ascii_digit) && !entry.path().is_dir() {
            nodes.push(entry.path());
        }
    }
    nodes.sort();
    Ok(nodes)
}

fn vendor_of(root: &Path, render_node: &Path) -> Option<String> {
    let card = root.join("sys/class/drm").join(render_node.file_name()?);
    Some(fs::read_to_string(card.join("device/vendor")).ok()?.trim().to_ascii_lowercase())
}

fn count_open(nodes: &[PathBuf], notes: &mut Vec<String>) -> u32 {
    let (open, closed): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| may_open(node));
    if !closed.is_empty() {
        let names = Vec::from_iter(closed.iter().map(|node| node.display().to_string())).join(", ");
        notes.push(format!(
            "this process may not open {names}. Join the group that `ls -l` shows, or grant the \
             device to the container"
        ));
    }
    open.len() as u32
}

/// `access` asks the container's device rules too and, unlike `open`, never wakes the driver.
fn may_open(node: &Path) -> bool {
    rustix::fs::access(node, rustix::fs::Access::READ_OK).is_ok()
}
