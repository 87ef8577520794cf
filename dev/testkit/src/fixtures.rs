use std::fs;

use tempfile::TempDir;

/// A made-up root with these files, given as `path` or `path=content`.
pub fn tree(files: impl IntoIterator<Item: AsRef<str>>) -> TempDir {
    let root = TempDir::new().unwrap();
    for file in files {
        let (path, content) = file.as_ref().split_once('=').unwrap_or((file.as_ref(), ""));
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    root
}

/// Asserts that `text` contains each of `parts`.
#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
