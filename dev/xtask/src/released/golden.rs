//! What the release stored.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{files_in, run_tests};

const FOLDER: &str = "yr-transport/tests/golden";
/// Between them, these open every file of the folder and compare what it holds.
const TESTS: [&str; 4] = [
    "format::tests::the_golden_object_is_read_and_its_table_is_written_alike",
    "format::tests::the_golden_table_of_several_segments_is_read",
    "format::tests::the_golden_handles_are_read_and_written_alike",
    "format::tests::upstreams_values_are_read_and_its_pickles_written_alike",
];

pub(super) fn check(release: &Path) -> Result<()> {
    for released in files_in(&release.join(FOLDER))? {
        let today = released.strip_prefix(release)?;
        ensure!(
            fs::read(today).ok() == Some(fs::read(&released)?),
            "{} was changed or removed. Restore it, and give a new format a new file",
            today.display()
        );
    }
    run_tests("--lib", &TESTS, &[]).context("a golden file no longer opens")
}
