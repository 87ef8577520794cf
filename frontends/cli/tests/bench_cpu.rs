//! `ray-ascend bench cpu`.

use std::process::Command;

use serde_json::Value;

#[test]
fn every_routine_is_timed_both_ways_and_gives_the_same_bytes() {
    let mut bench = Command::new(env!("CARGO_BIN_EXE_ray-ascend"));
    let output = bench.args(["bench", "cpu", "--size-mb", "1", "--json"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let lines = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let names: Vec<_> = rows.iter().map(|row| &row["routine"]).collect();
    assert_eq!(names, ["copy", "cast to bfloat16", "cast to float16", "delta scan"]);
    for row in rows {
        assert!(row["correct"] == true && row["vector_s"].is_f64() && row["portable_s"].is_f64());
    }
}
