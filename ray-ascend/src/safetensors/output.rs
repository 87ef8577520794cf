//! Writes a user's file without harming any other data.
//!
//! The bytes go to a temporary file in the same folder. Once they are on disk, it gets the old
//! file's owner and permissions and is renamed over the path. So a reader sees the old file or the
//! new one, and whatever shared the old bytes through a symbolic or a hard link keeps them.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, XattrFlags};
use rustix::io::Errno;

/// As many links in a row as Linux follows.
const MOST_LINKS: usize = 40;
const ACL: &str = "system.posix_acl_access";
const LARGEST_ACL: usize = 1 << 16;

pub(super) fn write(
    path: &Path,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let fill = |file: &File| {
        let mut file = BufWriter::new(file);
        contents(&mut file)?;
        file.flush()
    };
    if let Some(descriptor) = descriptor_behind(path) {
        let appends = is_appending(&descriptor);
        return fill(
            &OpenOptions::new().write(true).append(appends).truncate(!appends).open(path)?,
        );
    }
    match fs::metadata(path) {
        Ok(old) if !old.is_file() => fill(&OpenOptions::new().write(true).open(path)?),
        Ok(old) => replace(path, 0o600, |file| fill(file).map(|()| copy_access(path, &old, file))),
        // A link to a place that we may not look into tells us nothing about who may read.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => replace(path, 0o600, fill),
        Err(_) => replace(path, 0o666, fill),
    }
}

/// The entry in `/proc/PID/fd` that `path` leads to, as `/dev/stdout` does.
///
/// Such a link stands for an open descriptor, so it must not be replaced even if that is a file's.
fn descriptor_behind(path: &Path) -> Option<PathBuf> {
    let next = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MOST_LINKS).find_map(|link| {
        let folder = folder_of(&link).canonicalize().unwrap_or_else(|_| folder_of(&link).into());
        let name = link.file_name()?;
        (folder.starts_with("/proc") && folder.ends_with("fd")).then(|| folder.join(name))
    })
}

/// Whether the descriptor was opened as by the shell's `>>`, so that its file's bytes must stay.
fn is_appending(descriptor: &Path) -> bool {
    let flags = || {
        let info = folder_of(descriptor).with_file_name("fdinfo").join(descriptor.file_name()?);
        let info = fs::read_to_string(info).ok()?;
        let octal = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        i32::from_str_radix(octal.trim(), 8).ok()
    };
    flags().is_some_and(|flags| flags & libc::O_APPEND != 0)
}

fn replace(path: &Path, mode: u32, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let folder = folder_of(path);
    let fill = |file: &File| fill(file).and_then(|()| file.sync_all());
    let mut builder = tempfile::Builder::new();
    // A file without a name vanishes even if we are killed. NFS and some others don't offer them.
    let nameless =
        OpenOptions::new().write(true).custom_flags(libc::O_TMPFILE).mode(mode).open(folder);
    let link_to = |file: &File| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let temporary = match nameless.ok().filter(|file| link_to(file).exists()) {
        Some(file) => {
            fill(&file)?;
            let give_name = |name: &Path| {
                Ok(rustix::fs::linkat(CWD, link_to(&file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
            };
            builder.make_in(folder, give_name)?.into_temp_path()
        }
        None => {
            let named = builder.permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
            fill(named.as_file())?;
            named.into_temp_path()
        }
    };
    Ok(temporary.persist(path)?)
}

/// Gives `new` the owner, group, access list and mode of the file at `path`. Where we may not, it
/// gets a narrower mode instead.
fn copy_access(path: &Path, old: &Metadata, new: &File) {
    let has_group = fchown(new, Some(old.uid()), Some(old.gid()))
        .or_else(|_| fchown(new, None, Some(old.gid())))
        .is_ok();
    let mut list = vec![0; LARGEST_ACL];
    let has_list = match rustix::fs::getxattr(path, ACL, &mut list[..]) {
        Ok(length) => {
            has_group
                && rustix::fs::fsetxattr(new, ACL, &list[..length], XattrFlags::empty()).is_ok()
        }
        // The folder may have handed down a list that the old file did not have.
        Err(_) => matches!(
            rustix::fs::fremovexattr(new, ACL),
            Ok(()) | Err(Errno::NODATA | Errno::NOTSUP)
        ),
    };
    let (mode, for_everyone) = (old.mode(), old.mode() & (old.mode() >> 3) & 0o7);
    let mode = match (has_list, has_group) {
        (true, true) => mode & 0o777,
        // Users have moved between "group" and "others", so both get only what both had.
        (true, false) => mode & 0o700 | for_everyone << 3 | for_everyone,
        (false, _) => mode & 0o700,
    };
    // FAT, SMB and object stores have no modes to set. Elsewhere a failure leaves the file private.
    _ = new.set_permissions(Permissions::from_mode(mode));
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
