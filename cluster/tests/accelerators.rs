//! Detection, on made-up device trees.

use std::fs;

use ray_ascend_cluster::accelerators::Inventory;
use tempfile::TempDir;
use testkit::{assert_has, tree};

const ASCEND_LIST: &str = "ASCEND_RT_VISIBLE_DEVICES";
const HIP_LIST: &str = "HIP_VISIBLE_DEVICES";
const ROCR_LIST: &str = "ROCR_VISIBLE_DEVICES";
const HYGON: &str = "0x1d94";

fn npus(numbers: impl IntoIterator<Item = u32>) -> TempDir {
    let others = ["dev/davinci_manager", "dev/devmm_svm", "dev/hisi_hdc"].map(String::from);
    tree(numbers.into_iter().map(|number| format!("dev/davinci{number}")).chain(others))
}

/// A container that was granted some of its host's eight cards, and the host's display adapter.
fn cards(vendor: &str, granted: u32) -> TempDir {
    let in_sysfs = (128..136).map(|n| format!("sys/class/drm/renderD{n}/device/vendor={vendor}\n"));
    let in_dev = (128..128 + granted).map(|n| format!("dev/dri/renderD{n}"));
    let others = [
        "dev/kfd",
        "dev/dri/card0",
        "dev/dri/renderD140",
        "sys/class/drm/renderD140/device/vendor=0x1a03\n",
        "sys/bus/pci/devices/0000:00:00.0/vendor=0x1d94\n",
    ];
    tree(in_sysfs.chain(in_dev).chain(others.map(String::from)))
}

/// The resources and notes, or the error, in a process that has only these visible lists.
fn detect(root: &TempDir, lists: &[(&str, &str)]) -> String {
    let mut child =
        testkit::test_as("an_empty_root_has_no_accelerator", root.path().to_str().unwrap());
    child.env_remove(ASCEND_LIST).env_remove(HIP_LIST).env_remove(ROCR_LIST);
    String::from_utf8(child.envs(lists.iter().copied()).output().unwrap().stderr).unwrap()
}

#[test]
fn an_empty_root_has_no_accelerator() {
    match testkit::role().map(Inventory::detect_in) {
        Some(Ok(node)) => eprint!("{}{}", node.resources_json(), node.notes().concat()),
        Some(Err(error)) => eprint!("error: {error}"),
        None => assert_eq!(detect(&TempDir::new().unwrap(), &[]), "{}"),
    }
}

#[test]
fn npus_are_counted_whatever_their_numbers() {
    let root = npus([2, 5, 11]);
    fs::create_dir(root.path().join("dev/davinci7")).unwrap();
    assert_eq!(detect(&root, &[]), r#"{"NPU": 3}"#);
}

#[test]
fn only_granted_cards_of_the_vendor_count() {
    assert_eq!(detect(&cards(HYGON, 2), &[]), r#"{"DCU": 2}"#);
    assert_eq!(detect(&cards("0x1002", 3), &[]), r#"{"GPU": 3}"#);
    assert_eq!(detect(&cards(HYGON, 0), &[]), "{}");
}

#[test]
fn cards_without_their_compute_node_are_explained() {
    let root = cards(HYGON, 2);
    fs::remove_file(root.path().join("dev/kfd")).unwrap();
    assert_has(&detect(&root, &[]), &["{}", "Hygon DCU", "/dev/kfd"]);
}

#[test]
fn a_node_that_cannot_be_opened_is_named_and_not_counted() {
    let root = npus([0]);
    std::os::unix::fs::symlink("gone", root.path().join("dev/davinci1")).unwrap();
    assert_has(&detect(&root, &[]), &[r#"{"NPU": 1}"#, "may not open", "davinci1"]);
}

#[test]
fn visible_lists_narrow_the_count() {
    assert_eq!(detect(&npus(0..8), &[(ASCEND_LIST, "4,5,6,7")]), r#"{"NPU": 4}"#);
    assert_eq!(detect(&npus([]), &[(ASCEND_LIST, "")]), "{}");
    let dcus = cards(HYGON, 4);
    assert_eq!(detect(&dcus, &[(HIP_LIST, "3,0")]), r#"{"DCU": 2}"#);
    assert_eq!(detect(&dcus, &[(ROCR_LIST, "1,2,3")]), r#"{"DCU": 3}"#);
    assert_eq!(detect(&dcus, &[(HIP_LIST, "-1")]), "{}");
}

#[test]
fn a_bad_visible_list_is_an_error_that_names_the_entry() {
    let (npus, dcus) = (npus(0..8), cards(HYGON, 4));
    for (root, variable, list, expected) in [
        (&npus, ASCEND_LIST, "1,0", "ascending"),
        (&npus, ASCEND_LIST, "1,3,8", r#"entry "8""#),
        (&npus, ASCEND_LIST, "0, 1", r#"entry " 1""#),
        (&npus, ASCEND_LIST, "2,2", r#"entry "2""#),
        (&npus, ASCEND_LIST, "", "empty"),
        (&dcus, HIP_LIST, "0,4", r#"entry "4""#),
        (&dcus, HIP_LIST, "1,1", r#"entry "1""#),
    ] {
        assert_has(&detect(root, &[(variable, list)]), &["error: ", variable, expected]);
    }
}

#[test]
fn a_missing_root_is_an_error() {
    let root = TempDir::new().unwrap();
    let error = Inventory::detect_in(root.path().join("typo")).unwrap_err();
    assert_has(&error.to_string(), &["typo"]);
}
