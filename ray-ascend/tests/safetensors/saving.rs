//! A save changes what its own path names, and nothing else.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use ray_ascend::{Tensor, safetensors};
use rustix::fs::{CWD, Mode, XattrFlags};
use tempfile::TempDir;

const OLD: &[u8] = b"the old bytes";
const ACL: &str = "system.posix_acl_access";

/// A folder with the file `old`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.at("old"), OLD).unwrap();
        folder
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn link(&self, name: &str, target: impl AsRef<Path>) -> PathBuf {
        symlink(target, self.at(name)).unwrap();
        self.at(name)
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap().map(Result::unwrap);
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.file_name().into_string().unwrap()));
        names.sort();
        names
    }
}

fn save(path: impl AsRef<Path>) -> Result<(), safetensors::Error> {
    let tensor = Tensor::from_vec(vec![7u8; 100_000], &[100_000]).unwrap();
    safetensors::save(path, [("a", &tensor)], &BTreeMap::new())
}

/// What [`save`] writes.
fn new_bytes() -> Vec<u8> {
    let header = r#"{"a":{"dtype":"U8","shape":[100000],"data_offsets":[0,100000]}} "#;
    [&64u64.to_le_bytes(), header.as_bytes(), &[7; 100_000]].concat()
}

fn mode(path: &Path) -> u32 {
    path.symlink_metadata().unwrap().mode() & 0o7777
}

#[test]
fn a_link_of_any_kind_is_replaced_and_what_it_led_to_stays() {
    let folder = Folder::new();
    fs::hard_link(folder.at("old"), folder.at("hard")).unwrap();
    let middle = folder.link("middle", "old");
    for path in [
        folder.at("hard"),
        folder.link("direct", "old"),
        folder.link("indirect", "middle"),
        folder.link("dangling", "absent"),
        folder.link("circle", "circle"),
    ] {
        save(&path).unwrap();
        assert!(!path.is_symlink() && fs::read(&path).unwrap() == new_bytes(), "{path:?}");
        assert_eq!(fs::read(folder.at("old")).unwrap(), OLD);
    }
    assert!(middle.is_symlink());
    assert_eq!(
        folder.names(),
        ["circle", "dangling", "direct", "hard", "indirect", "middle", "old"]
    );
}

#[test]
fn a_folder_is_not_replaced_even_through_a_link() {
    let folder = Folder::new();
    let link = folder.link("link", ".");
    assert!(save(&link).unwrap_err().to_string().contains("directory"));
    assert!(link.is_symlink());
    assert_eq!(folder.names(), ["link", "old"]);
}

#[test]
fn the_mode_is_kept_and_a_new_file_gets_the_usual_one() {
    let folder = Folder::new();
    save(folder.at("new")).unwrap();
    assert_eq!(mode(&folder.at("new")), mode(&folder.at("old")));
    for (before, after) in [(0o600, 0o600), (0o444, 0o444), (0o664, 0o664), (0o4750, 0o750)] {
        fs::set_permissions(folder.at("old"), Permissions::from_mode(before)).unwrap();
        for path in [folder.link(&before.to_string(), "old"), folder.at("old")] {
            save(&path).unwrap();
            assert_eq!(mode(&path), after, "{path:?}");
        }
    }
}

#[test]
fn an_access_list_is_kept_and_none_is_gained_from_the_folder() {
    // Version 2, and then a tag, rights and an id for each of: the owner, one named user who may
    // read, the group with no rights, the mask, and others.
    let entries = [(1u16, 6u16), (2, 4), (4, 0), (0x10, 4), (0x20, 0)];
    let folder = Folder::new();
    let user = folder.at("old").metadata().unwrap().uid();
    let mut list = 2u32.to_le_bytes().to_vec();
    for (tag, rights) in entries {
        list.extend([tag, rights].map(u16::to_le_bytes).as_flattened());
        list.extend(if tag == 2 { user } else { u32::MAX }.to_le_bytes());
    }
    let list_after_save = || {
        save(folder.at("old")).unwrap();
        let mut found = [0; 100];
        let length = rustix::fs::getxattr(folder.at("old"), ACL, &mut found[..]).ok()?;
        Some(found[..length].to_vec())
    };
    let set = |path, name| rustix::fs::setxattr(path, name, &list, XattrFlags::empty()).unwrap();
    set(folder.at("."), "system.posix_acl_default");
    assert_eq!(list_after_save(), None);
    set(folder.at("old"), ACL);
    assert_eq!(list_after_save(), Some(list));
}

#[test]
fn a_pipe_is_written_through_even_behind_a_link() {
    let folder = Folder::new();
    let pipe = folder.at("pipe");
    rustix::fs::mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    for path in [pipe.clone(), folder.link("link", "pipe")] {
        thread::scope(|scope| {
            let reader = scope.spawn(|| fs::read(&pipe).unwrap());
            save(path).unwrap();
            assert!(reader.join().unwrap() == new_bytes());
        });
    }
    assert!(folder.at("link").is_symlink() && pipe.metadata().unwrap().file_type().is_fifo());
}

#[test]
fn a_link_like_dev_stdout_writes_to_the_file_that_the_shell_opened() {
    for appends in [false, true] {
        let folder = Folder::new();
        let file = File::options().write(true).append(appends).open(folder.at("old")).unwrap();
        folder.link("fd", "/proc/self/fd");
        let stdout = folder.link("stdout", format!("fd/{}", file.as_raw_fd()));
        save(&stdout).unwrap();
        let expected = [if appends { OLD } else { &[] }, &new_bytes()].concat();
        assert!(stdout.is_symlink() && fs::read(folder.at("old")).unwrap() == expected);
    }
}

/// Runs `test` again behind `wrapper`, to save to `path`. Returns what it printed.
fn save_in_child(test: &str, wrapper: &[&str], path: &Path) -> String {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]);
    let child = testkit::test_as(&format!("saving::{test}"), path.to_str().unwrap());
    String::from_utf8(testkit::wrap(command, &child).output().unwrap().stdout).unwrap()
}

#[test]
fn a_failed_save_leaves_the_old_file_whole_and_nothing_else() {
    if let Some(path) = testkit::role() {
        println!("saving");
        return println!("{}", save(path).unwrap_err());
    }
    let folder = Folder::new();
    let link = folder.link("link", "old");
    // Past the size limit a write fails if SIGXFSZ is ignored, and else the process is killed.
    for (trap, expected) in [("trap '' XFSZ", "File too large"), ("ulimit -c 0", "saving")] {
        for path in [&link, &folder.at("old"), &folder.at("new")] {
            let script = format!(r#"{trap}; ulimit -f 8; exec "$@""#);
            let test = "a_failed_save_leaves_the_old_file_whole_and_nothing_else";
            let printed = save_in_child(test, &["sh", "-c", &script, "sh"], path);
            assert!(printed.contains(expected), "{printed}");
            assert!(link.is_symlink() && fs::read(&link).unwrap() == OLD);
            assert_eq!(folder.names(), ["link", "old"]);
        }
    }
}

#[test]
fn a_group_that_cannot_be_kept_hands_its_rights_to_no_other() {
    if let Some(path) = testkit::role() {
        return save(path).unwrap();
    }
    let folder = Folder::new();
    fs::set_permissions(folder.at("old"), Permissions::from_mode(0o664)).unwrap();
    // In a user namespace that maps no group, the old file's group cannot be given to a new one.
    let test = "a_group_that_cannot_be_kept_hands_its_rights_to_no_other";
    save_in_child(test, &["unshare", "--user"], &folder.at("old"));
    assert!(fs::read(folder.at("old")).unwrap() == new_bytes());
    assert_eq!(mode(&folder.at("old")), 0o644);
}
