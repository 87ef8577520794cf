//! `ray-ascend bench plan`.

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;

const CONFIG: &str = r#"{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 8,
    "vocab_size": 128256}"#;

fn plan(words: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), CONFIG).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_ray-ascend"));
    command.current_dir(folder.path()).args(["bench", "plan"]).args(words.split(' '));
    command.output().unwrap()
}

fn figures(words: &str) -> impl Fn(&str, &str) -> Vec<f64> {
    let output = plan(&format!("--json {words}"));
    assert!(output.status.success(), "{output:?}");
    let forecast: Value = serde_json::from_slice(&output.stdout).unwrap();
    move |list, field| {
        forecast[list].as_array().unwrap().iter().map(|one| one[field].as_f64().unwrap()).collect()
    }
}

#[test]
fn the_workers_of_a_mixture_fetch_what_they_hold_in_large_requests() {
    let figures = figures("--layers 2 --trainers 32 --workers 16");
    let [held, moved, requests] =
        ["held_bytes", "moved_bytes", "requests"].map(|field| figures("workers", field));
    assert_eq!((held.len(), &moved), (16, &held));
    assert!(moved.iter().zip(requests).all(|(bytes, count)| bytes / count >= f64::from(4 << 20)));
    assert_eq!(figures("trainer_hosts", "moved_bytes"), figures("trainer_hosts", "held_bytes"));
}

#[test]
fn replicas_cost_the_trainers_and_a_shared_host_one_copy() {
    let figures = figures(". --trainers 8 --workers 16 --tp 4");
    let model = figures("trainer_hosts", "held_bytes");
    assert_eq!(figures("trainer_hosts", "moved_bytes"), model);
    assert_eq!(figures("worker_hosts", "moved_bytes"), [model[0]; 2]);
    let table = String::from_utf8(plan("config.json --trainers 3 --workers 2 --tp 2").stdout);
    assert!(table.unwrap().contains("at most 1.000 times what it holds"));
}

#[test]
fn what_cannot_be_planned_is_refused_with_its_cause() {
    let cases =
        [("--trainers 12", "multiple of 8"), ("absent", "cannot use absent"), (". --tp 3", "3")];
    for (words, cause) in cases {
        let output = plan(words);
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
