//! `ray-ascend doctor`. The library's own tests cover the checks.

use serde_json::Value;

use crate::support::{assert_has, program, run};

#[test]
fn the_plain_report_gives_each_failure_its_fix() {
    let ran =
        run(program(&["doctor", "--timeout=120"]).env("ASCEND_RT_VISIBLE_DEVICES", "1,0"), "");
    assert_eq!(ran.code, 1);
    assert_has(
        &ran.out,
        &["FAIL  devices", "Fix: List the ids in ascending order", "checks failed"],
    );
}

#[test]
fn the_json_report_stands_alone_and_agrees_with_the_exit_code() {
    for (visible, code) in [("0,1", 0), ("1,0", 1)] {
        let mut doctor = program(&["doctor", "--json", "--timeout=120"]);
        doctor.env("RAY_ASCEND_SIM", "2").env("ASCEND_RT_VISIBLE_DEVICES", visible);
        let ran = run(&mut doctor, "");
        let report: Value = serde_json::from_str(&ran.out).expect(&ran.err);
        assert_eq!((ran.code, &report["healthy"]), (code, &(code == 0).into()), "{report:#}");
    }
}
