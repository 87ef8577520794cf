//! `ray-ascend bench collective`, on the simulator.

use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn bench(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ray-ascend"));
    command.args(["bench", "collective", "-n", "2", "-w", "1"]).args(arguments.split(' '));
    command.env("RAY_ASCEND_SIM", "8");
    command
}

fn rows(output: &Output) -> Vec<Value> {
    let lines = std::str::from_utf8(&output.stdout).unwrap().lines();
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn every_collective_is_timed_and_checked() {
    let ops = "all-reduce broadcast reduce all-gather all-gather-v reduce-scatter reduce-scatter-v \
         scatter gather all-to-all all-to-all-v send-recv";
    let variants = ["-d fp32", "-d int8 -o max", "-d bfp16 -o min", "-d fp16 -o prod", "-d int32"];
    for (op, variant) in ops.split(' ').zip(variants.iter().cycle()) {
        let output =
            bench(&format!("--op {op} {variant} --ranks 5 -r 3 -b 20 -e 20K -f 1024 --json"))
                .output()
                .unwrap();
        assert!(output.status.success(), "{op}: {output:?}");
        let rows = rows(&output);
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["bytes"])), [20, 20480]);
        for row in rows {
            assert!(
                row["op"] == op && row["correct"] == true && row["device"] == "simulator",
                "{row}"
            );
            assert!(row["median_s"].as_f64().unwrap() > 0.0);
        }
    }
}

#[test]
fn the_table_has_the_columns_of_hccl_test() {
    let output = bench("-p 2 -b 1K -e 2K -i 1K -c 0").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let table = Vec::from_iter(
        text.lines().skip(1).map(|line| Vec::from_iter(line.split('|').map(str::trim))),
    );
    assert_eq!(
        table[0],
        ["data_size(Bytes):", "aveg_time(us):", "alg_bandwidth(GB/s):", "check_result:"]
    );
    assert_eq!([table[1][0], table[2][0], table[2][3]], ["1024", "2048", "NULL"]);
    assert!(String::from_utf8(output.stderr).unwrap().contains("simulator"));
}

#[test]
fn ranks_may_be_processes_and_wrong_bytes_on_one_fail_all() {
    // HCCL moves both dtypes as 16-bit words, but each rank expects its own encoding.
    for (dtypes, code) in [(["bf16", "bf16"], 0), (["bf16", "uint16"], 1)] {
        let start = |rank: usize| {
            let mut command =
                bench(&format!("--from-env --op broadcast -d {} -b 1K --json", dtypes[rank]));
            command.envs([
                ("MASTER_ADDR", "127.0.3.1"),
                ("MASTER_PORT", "29500"),
                ("WORLD_SIZE", "2"),
            ]);
            command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
            command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
        };
        let [first, second] = [0, 1].map(start).map(|child| child.wait_with_output().unwrap());
        assert_eq!([first.status.code(), second.status.code()], [Some(code); 2]);
        assert_eq!(rows(&first)[0]["correct"], code == 0);
        assert!(second.stdout.is_empty());
    }
}

#[test]
fn bad_requests_are_explained() {
    for (arguments, code, phrase) in [
        ("-b 3X", 2, "such as 4096"),
        ("-p 0", 2, "--ranks"),
        ("-p 9", 1, "this process sees 8"),
        ("-p 2 -b 2K -e 1K", 1, "above --maxbytes"),
        ("-p 2 -d fp64", 1, "cannot take the sum of float64"),
        ("-p 2 --op broadcast -r 2", 1, "root 2 is not in the group"),
        ("-p 2 -b 900G", 1, "out of memory"),
    ] {
        let output = bench(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{arguments}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(phrase), "{output:?}");
    }
}
