//! Detection, on made-up device trees.

use std::fs;

use tempfile::TempDir;

use crate::support::{Ran, assert_has, program, run, tree};

const ASCEND_LIST: &str = "ASCEND_RT_VISIBLE_DEVICES";
const HIP_LIST: &str = "HIP_VISIBLE_DEVICES";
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

fn text(root: &TempDir) -> String {
    run(program(&["resources", "--sysroot"]).arg(root.path()), "").out
}

fn json(root: &TempDir, variables: &[(&str, &str)]) -> Ran {
    let mut command = program(&["resources", "--json", "--sysroot"]);
    run(command.arg(root.path()).envs(variables.iter().copied()), "")
}

#[test]
fn npus_are_counted_whatever_their_numbers() {
    let root = npus([2, 5, 11]);
    fs::create_dir(root.path().join("dev/davinci7")).unwrap();
    assert_eq!(json(&root, &[]).out, "{\"NPU\": 3}\n");
    let train = [r#"backend="hccl""#, r#"use_gpu=False, resources_per_worker={"NPU": 1}"#];
    assert_has(&text(&root), &train);
}

#[test]
fn only_granted_cards_of_the_vendor_count() {
    assert_eq!(json(&cards(HYGON, 2), &[]).out, "{\"DCU\": 2}\n");
    assert_eq!(json(&cards("0x1002", 3), &[]).out, "{\"GPU\": 3}\n");
    assert_eq!(json(&cards(HYGON, 0), &[]).out, "{}\n");
    assert_has(&text(&cards(HYGON, 2)), &[r#"backend="nccl""#, "use_gpu=True"]);
}

#[test]
fn cards_without_their_compute_node_are_explained() {
    let root = cards(HYGON, 2);
    fs::remove_file(root.path().join("dev/kfd")).unwrap();
    let ran = json(&root, &[]);
    assert_eq!((ran.code, ran.out.as_str()), (0, "{}\n"));
    assert_has(&ran.err, &["Hygon DCU", "/dev/kfd"]);
}

#[test]
fn a_node_that_cannot_be_opened_is_named_and_not_counted() {
    let root = npus([0]);
    std::os::unix::fs::symlink("gone", root.path().join("dev/davinci1")).unwrap();
    let ran = json(&root, &[]);
    assert_eq!(ran.out, "{\"NPU\": 1}\n");
    assert_has(&ran.err, &["may not open", "davinci1"]);
}

#[test]
fn visible_lists_narrow_the_count() {
    assert_eq!(json(&npus(0..8), &[(ASCEND_LIST, "4,5,6,7")]).out, "{\"NPU\": 4}\n");
    assert_eq!(json(&npus([]), &[(ASCEND_LIST, "")]).out, "{}\n");
    let dcus = cards(HYGON, 4);
    assert_eq!(json(&dcus, &[(HIP_LIST, "3,0")]).out, "{\"DCU\": 2}\n");
    assert_eq!(json(&dcus, &[("ROCR_VISIBLE_DEVICES", "1,2,3")]).out, "{\"DCU\": 3}\n");
    assert_eq!(json(&dcus, &[(HIP_LIST, "-1")]).out, "{}\n");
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
        let ran = json(root, &[(variable, list)]);
        assert_eq!((ran.code, ran.out.as_str()), (1, ""), "{list}");
        assert_has(&ran.err, &[variable, expected]);
    }
}

#[test]
fn a_missing_root_is_an_error_and_an_empty_one_is_not() {
    let root = TempDir::new().unwrap();
    assert_has(&text(&root), &["CPU transport works"]);
    let ran = run(program(&["resources", "--sysroot"]).arg(root.path().join("typo")), "");
    assert_eq!(ran.code, 1);
    assert_has(&ran.err, &["typo"]);
}
