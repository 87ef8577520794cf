//! Large input is checked, or refused in a few lines.

use std::io::{self, Read};
use std::process::Command;

use ray_ascend_cluster::kuberay;
use testkit::assert_has;

use crate::check::{FAULTY, MENDED};
use crate::{Cluster, TWO_NPUS, check, findings, refusal};

#[test]
fn a_flat_list_of_20_mb_is_refused_within_2_gib() {
    if testkit::role().is_some() {
        return println!("{}", refusal(format!("[{}]", "a,".repeat(10_000_000))));
    }
    let mut capped = Command::new("sh");
    capped.args(["-c", r#"ulimit -v 2097152; exec "$@""#, "sh"]);
    let child = testkit::test_as("large::a_flat_list_of_20_mb_is_refused_within_2_gib", "capped");
    let output = testkit::wrap(capped, &child).output().unwrap();
    assert_has(&String::from_utf8_lossy(&output.stdout), &["over 1000000 items. Split it"]);
}

#[test]
fn endless_input_and_endless_faults_are_refused() {
    let endless = b"#".chain(io::repeat(b' '));
    assert_has(&kuberay::check(endless).unwrap_err().to_string(), &["over 64 MiB"]);
    let numbers = format!("kind: RayJob\nargs: [{}]", "1,".repeat(200_001));
    assert_has(&refusal(numbers), &["over 200000 faults. Split it"]);
}

#[test]
fn many_objects_are_each_checked_and_mended() {
    let report = check([FAULTY; 300].join("---\n"));
    assert_eq!((report.objects, report.findings.len()), (900, 300 * findings(FAULTY).len()));
    assert!(report.mended == [MENDED; 300].join("---\n").as_bytes());
}

#[test]
fn a_message_quotes_little_of_a_long_value() {
    for length in [10_000, 200_000] {
        let long = "长".repeat(length);
        for group in [
            format!("rayStartParams: {{resources: {long}}}"),
            format!("rayStartParams: {{resources: '{{\"{long}\": 1}}'}}"),
            format!("rayStartParams: {{num-cpus: {long}}}"),
            format!("groupName: {long}, resources: {{NPU: '1'}}"),
        ] {
            let found =
                findings(Cluster { group: &group, limits: TWO_NPUS, ..Cluster::default() }.text());
            assert!(!found.is_empty() && found.iter().all(|(_, message)| message.len() < 1600));
        }
        assert!(refusal(format!("a: !{long}!b c")).len() < 1600);
    }
}
